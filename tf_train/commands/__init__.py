"""One module a command: take the config, call the library, print."""
