"""Results that other tools wrote, as outcomes. No model is needed."""
