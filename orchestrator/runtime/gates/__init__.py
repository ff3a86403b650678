"""Gates: runs for agents that work in other programs."""
