"""The plugin that lets VERL's own trainers run on a machine with no GPU."""
