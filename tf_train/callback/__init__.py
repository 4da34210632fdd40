"""`ForgettingCallback`: a sweep inside the process of transformers' Trainer, or of one of TRL's."""
