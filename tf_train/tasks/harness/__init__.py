"""lm-eval's tasks: their definitions, data, prompts and metrics."""
