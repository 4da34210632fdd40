"""Figures for a paper, in colours that colour-blind readers can tell apart."""
