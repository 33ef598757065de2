"""A against B: how paired samples become a verdict, for every command that gives one.

`judging` turns one measurement of two sides into a `Comparison`. `stages` decides how much to measure: it screens many
cases and confirms the suspects. `quick` is its short form, for calls in the caller's own process. The other modules
each hold one rule that `judging` applies.
"""
