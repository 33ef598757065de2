"""`opperf minimize`."""
