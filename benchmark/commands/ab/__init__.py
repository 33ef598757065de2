"""`opperf ab`."""
