"""Batch inference on Ray Data, and serving on Ray Serve."""
