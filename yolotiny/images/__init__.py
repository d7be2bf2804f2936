"""Finding, decoding and drawing images."""
