"""The stored format: its records, and loading and verifying a bundle."""
