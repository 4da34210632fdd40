"""The group `abilities`: what chat models can do and fine-tuning breaks, each checked by a rule."""
