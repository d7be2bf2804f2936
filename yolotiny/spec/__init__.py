"""How to feed a model file and how to read it. Nothing here knows of a network."""
