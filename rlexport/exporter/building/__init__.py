"""From a description to ONNX graphs."""
