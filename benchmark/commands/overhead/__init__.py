"""`opperf overhead`."""
