"""From a checkpoint to a proven bundle."""
