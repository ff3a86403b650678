"""Puts the agents of other frameworks behind a gate. Each module needs its own extra."""
