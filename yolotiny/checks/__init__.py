"""Judge a bundle: verify, evaluate, diagnose, optimize and time it."""
