"""The work that a call does, and the most that the machine can do."""
