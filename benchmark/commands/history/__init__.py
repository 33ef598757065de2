"""`opperf history`."""
