"""`opperf run`, which times calls or the catalogue."""
