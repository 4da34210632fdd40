"""The run folder: where each thing lives, and its typed state."""
