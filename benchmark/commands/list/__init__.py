"""`opperf list`."""
