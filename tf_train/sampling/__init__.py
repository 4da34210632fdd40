"""Temporal Sampling at inference time."""
