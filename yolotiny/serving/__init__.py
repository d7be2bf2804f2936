"""The HTTP service, which one process or Ray Serve can run."""
