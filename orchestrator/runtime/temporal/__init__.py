"""A fleet: Temporal says which worker drives a run, and the log stays the truth."""
