"""Turn a phase into a VERL job: data, reward, saving. Only this package imports VERL."""
