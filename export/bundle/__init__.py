"""Writing a bundle, and verifying it against its checkpoint."""
