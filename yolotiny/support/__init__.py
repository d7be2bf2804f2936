"""Files, text, pictures and optional frameworks. Nothing here knows of models."""
