"""Checks Triton kernels without a GPU, in Triton's interpreter.

Only `interpreting` may be imported before Triton is, since the other modules import it.
"""
