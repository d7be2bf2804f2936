"""Files, text, images and optional frameworks. Nothing here knows of models."""
