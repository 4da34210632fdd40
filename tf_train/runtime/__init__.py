"""Where work runs, and how it stops: the machine, Ray, helper processes and locks."""
