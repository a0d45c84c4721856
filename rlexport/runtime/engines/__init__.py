"""The engines, each of which runs a policy's ONNX graphs on a device."""
