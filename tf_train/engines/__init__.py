"""Switch checkpoint, score continuations, generate. Nothing here imports Ray or VERL."""
