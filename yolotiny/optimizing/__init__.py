"""Making a model faster: quantization and channel pruning."""
