"""The CUDA executor, and the TensorRT, ONNX Runtime and kernel stages that it runs."""
