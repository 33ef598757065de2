"""Pure functions from timing samples to numbers: statistics, best times, ratios, limits and verdicts.

Nothing here runs a call or talks to a worker. `benchmark.measure` defines the terms pass, round, slice and visit.
"""
