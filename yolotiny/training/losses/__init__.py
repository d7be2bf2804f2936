"""A loss against true boxes for each kind of head. `train` and pruning share them."""
