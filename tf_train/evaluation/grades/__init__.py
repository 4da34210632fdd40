"""Grades on outcomes: by the rules as they arrive, and later by the judge and the reward model."""
