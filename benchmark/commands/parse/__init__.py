"""`opperf parse`."""
