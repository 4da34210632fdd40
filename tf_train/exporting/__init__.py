"""One checkpoint as a plain model folder, with a card."""
