"""From stored results to verdicts and tables: `series.py`, then `change.py`, then `advice.py`."""
