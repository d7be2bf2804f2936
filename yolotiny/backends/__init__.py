"""One adapter for each runtime, and the choice among them."""
