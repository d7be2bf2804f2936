"""ONNX graphs: reading, restoring and building them."""
