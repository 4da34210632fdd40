"""Score continuations and generate, at any checkpoint. Nothing here imports Ray or VERL."""
