"""Each kind of case as a worker holds it for timing."""
