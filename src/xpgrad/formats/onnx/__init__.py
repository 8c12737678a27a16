"""Writing a captured graph as an ONNX model."""
