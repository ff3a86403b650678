"""Every command's arguments, flags and help. A docstring's first sentence must fit a line of `--help`."""
