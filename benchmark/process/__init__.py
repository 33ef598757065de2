"""Worker processes, seen from the parent: the pool, the fork server, and what they exchange."""
