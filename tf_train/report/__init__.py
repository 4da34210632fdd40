"""Tables, figures and the terminal summary."""
