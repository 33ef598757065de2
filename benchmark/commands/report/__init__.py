"""`opperf report`."""
