"""The part of `model` that runs in a worker."""
