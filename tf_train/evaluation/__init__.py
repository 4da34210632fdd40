"""Plan the missing work and run it on Ray workers."""
