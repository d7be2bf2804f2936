"""Read video from files, URLs and cameras, and write it."""
