"""The part of `doctor` that runs in a worker."""
