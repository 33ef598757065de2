"""`opperf advise`."""
