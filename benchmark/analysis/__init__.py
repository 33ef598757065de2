"""Pure functions from samples to numbers: statistics, best times, ratios, limits and verdicts."""
