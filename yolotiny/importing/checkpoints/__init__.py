"""Recover which stored tensor is which of a network's: by name, by order, by length or by its graph."""
