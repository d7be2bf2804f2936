"""Channel pruning: choose channels, refit the layers, distil, and validate the result."""
