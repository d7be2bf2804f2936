"""Bytes to tensors and graphs, and back: one module for each file format. Nothing here knows of networks."""
