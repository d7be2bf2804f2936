"""The list of layers, and the walk that computes, writes or analyses it."""
