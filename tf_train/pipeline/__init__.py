"""The order of the stages. Only this package sees the whole config, and the command line and Python both call it."""
