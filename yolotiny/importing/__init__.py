"""From what a file holds to a Model: lifting graphs, recovering names and finding settings."""
