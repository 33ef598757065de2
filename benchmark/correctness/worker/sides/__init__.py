"""The two sides of a trial, as they run in their workers. A worker holds only one, so a candidate meets no answer.

`serving.py` takes the requests. `instances.py` builds a side, `runner.py` calls it, and `reference.py` and
`candidate.py` hold what each of the two roles does beside that.
"""
