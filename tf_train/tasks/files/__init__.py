"""Users' own files: their rows, and what their columns mean."""
