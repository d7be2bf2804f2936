"""The folder that `predict --out` fills: its formats, and the record of which files are ours."""
