"""The outcome store."""
