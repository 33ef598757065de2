"""How calls are timed: the scheduler, its rounds and slices, and what is measured beside the time."""
