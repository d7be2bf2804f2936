"""Labelled pictures, in the four forms that people keep them in."""
