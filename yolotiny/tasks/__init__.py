"""One file for each job. Only these string the other packages' steps together."""
