"""`opperf doctor`."""
