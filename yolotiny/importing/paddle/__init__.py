"""Read a Paddle graph, and the settings that lie beside it."""
