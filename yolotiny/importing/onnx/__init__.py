"""Read a network, its heads and its family's habits from an ONNX graph."""
