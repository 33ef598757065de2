"""`opperf model`."""
