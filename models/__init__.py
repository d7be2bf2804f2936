"""Data only: architectures, what is known of published weights, label lists and the demo."""
