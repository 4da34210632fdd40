"""Checkpoints: find, order, validate and fingerprint them."""
