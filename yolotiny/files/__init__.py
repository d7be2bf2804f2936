"""Reading and writing files and text safely. Nothing here knows of models."""
