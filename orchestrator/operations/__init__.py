"""What one can do with a log: find, explain, replay, verify, export, erase and answer."""
