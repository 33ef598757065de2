"""Checks whether a candidate gives the same answers as a reference.

- A *match* (`matches.py`) is a reference with one candidate: two calls, two models, or a problem and its solution.
- A *trial* is one set of inputs for both. `variations.py` lists those that are worth trying.
- A *scenario* (`messages.py`) says how both are called on them: with gradients, in eval mode, and so on.
- The *harness* (`harness.py`) runs a trial, with each side in a worker of its own.
- The *judge* (`worker/judge.py`) decides whether rounding can explain how the answers differ.
"""
