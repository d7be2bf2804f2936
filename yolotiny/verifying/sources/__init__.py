"""Hold an imported model to its source: the user's own graph, run by its own runtime to its real outputs."""
