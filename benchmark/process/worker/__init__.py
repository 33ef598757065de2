"""A worker's own process: its devices, its heap, torch's state, and the user's code."""
