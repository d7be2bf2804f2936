"""What `freeze`, `verify` and `export` check. Each `*_checks.py` has one subject, and `checks.py` runs them."""
