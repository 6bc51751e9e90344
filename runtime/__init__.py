"""All that is done with a bundle. Nothing here imports torch, transformers or onnx."""
