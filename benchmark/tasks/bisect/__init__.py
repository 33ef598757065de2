"""`opperf bisect`."""
