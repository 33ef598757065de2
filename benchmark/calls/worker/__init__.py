"""Turns a `Call` into something that runs. `prepared` puts the steps together:

resolve     fills in the dtypes and ranges of values that the call leaves open
set_up      makes its lets and modules, outside the timing
inputs      builds its tensors, from the numbers of `values`
program     compiles the rest into a Python loop, from the names that `operators` and `members` allow
"""
