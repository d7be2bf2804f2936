"""Data only: architectures, model cards, label lists and the demo."""
