"""The writers of model files, in one table."""
