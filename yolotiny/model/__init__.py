"""What a model is: its network, its weights and its settings, and the one walk over its layers."""
