"""Read a network, its heads and its family from an ONNX graph."""
