"""The network as data: layers, the cfg parser, and the walks over them."""
