"""Turn each phase of a study into a VERL job, and keep what it saves."""
