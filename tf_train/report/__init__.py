"""Tables, findings, figures, the page and the terminal summary."""
