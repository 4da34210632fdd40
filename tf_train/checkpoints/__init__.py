"""Find, validate, fingerprint and convert a model's weights and its checkpoints."""
