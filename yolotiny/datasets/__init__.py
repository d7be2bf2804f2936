"""Labelled images, as people's tools write them: one module for each format, and their table in `formats`."""
