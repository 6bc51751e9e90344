"""From a stage module to an ONNX graph, and the rewrites of that graph."""
