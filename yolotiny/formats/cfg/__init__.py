"""Darknet's cfg, in which the built-in networks are written too."""
