"""A bundle: its manifest, its reference outputs, and the writers of its model files."""
