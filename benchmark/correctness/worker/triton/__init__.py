"""Triton kernels without a GPU. Only `interpreting` may be imported before Triton is."""
