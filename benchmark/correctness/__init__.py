"""Whether a candidate gives the right answer: the harness that runs it beside a reference, and its trials."""
