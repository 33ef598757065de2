"""`opperf run`."""
