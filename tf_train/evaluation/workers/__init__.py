"""The workers: how many there are, and which takes which work."""
