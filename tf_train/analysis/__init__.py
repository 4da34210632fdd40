"""Pure functions from outcomes to tables."""
