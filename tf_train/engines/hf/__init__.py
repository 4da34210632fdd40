"""The engine that runs anywhere: transformers and PEFT."""
