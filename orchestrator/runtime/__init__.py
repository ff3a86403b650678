"""Everything that waits: models, tools, the host's services, and who drives which run."""
