"""`tf-train doctor`: the quick checks, then a tiny model through the real commands."""
