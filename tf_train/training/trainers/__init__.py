"""What runs in a trainer's processes, from `entry` on. Only this package imports VERL."""
