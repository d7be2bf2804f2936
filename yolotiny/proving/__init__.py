"""Checks, and the one driver that runs them on model files."""
