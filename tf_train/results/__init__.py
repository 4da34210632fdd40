"""The outcome store, and importers."""
