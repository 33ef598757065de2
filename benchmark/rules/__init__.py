"""What opperf knows about operators: their default cases, valid values, other names and faster rewrites.

Nothing here imports torch. The catalogue's own rules are declared in `nd_operations`.
"""
