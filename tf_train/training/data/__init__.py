"""From a data set to the tokens of every step, before any trainer starts."""
