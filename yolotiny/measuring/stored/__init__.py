"""Detections that were stored in files, by a device or by a model that cannot be imported."""
