"""What a command leaves out: first the command line counts, then the run, then the defaults.

`settle` decides that before any stage starts, `remember` is the one writer of a run's settings, and `trust` keeps a
stored address or function from being used until this user has named it.
"""
