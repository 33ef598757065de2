"""Measuring on a Dask cluster.

A batch of jobs is one Dask task. Dask chooses its worker, and runs it again elsewhere if that worker is lost. opperf
only says which workers may take it: those that can run it, and of these just one for each machine or GPU.
"""
