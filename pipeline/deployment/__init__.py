"""Model files in the forms that other programs run: ONNX and Darknet."""
