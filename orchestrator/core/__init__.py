"""Every rule of a run: synchronous, with no I/O, no clock and no user code."""
