"""Backends that run stages: ONNX Runtime, OpenVINO, TensorRT, and the CUDA executor."""
