"""Check whether weights are sound, by the statistics that training left in them."""
