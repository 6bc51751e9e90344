"""The HTTP server: the Open Inference Protocol, and plain JSON rows."""
