"""Read checkpoints with NumPy alone, name their tensors, and bind them to a network."""
