"""`opperf list`: what the catalogue holds, and what it lacks."""
