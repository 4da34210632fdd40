"""The typed schema, and its checks."""
