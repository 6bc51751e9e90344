"""Tracing a stage into ONNX. Export builds on it, and training checks custom stages with it."""
