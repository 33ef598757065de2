"""`opperf compare`."""
