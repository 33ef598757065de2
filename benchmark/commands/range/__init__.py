"""`opperf range`."""
