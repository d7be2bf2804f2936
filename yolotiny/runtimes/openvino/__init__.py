"""The OpenVINO adapter, and the graph rewrites that make it faster."""
