"""Reading the log: replay, search, what-if, verification, export and erasure."""
