"""Run a bundle: the Predictor, one adapter for each backend, sources and outputs."""
