"""The part of `verify` that runs in a worker."""
