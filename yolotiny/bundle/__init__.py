"""A bundle: its manifest, its reference outputs, and the names of its files."""
