"""The HTML reports of `eval` and `compare`."""
