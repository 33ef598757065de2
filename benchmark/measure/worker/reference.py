"""The reference workload: a fixed piece of Python whose time tells how fast the machine is running just now.

A core slows down when its clock drops, and when a neighbour uses its other hardware thread. `reference_us` feels both,
as an operator does. `cycles_us` feels only the clock, so the two together tell the causes apart.

It does not use torch, so a torch upgrade leaves it alone. Changing it needs a new REFERENCE_VERSION.
"""

from __future__ import annotations

import itertools
import os
from time import perf_counter_ns

from benchmark.process.affinity import CAN_PIN, pinned

_STAY_NS = 10**7  # on a core; the one just left needs a while to fall idle
_STEPS = (*range(64),) * 10  # about 20 µs of work
_LONG_NUMBER = 7**20_000  # its hash takes a few microseconds


def _run_reference_ns() -> int:
    """Run the reference workload once, and return its time in nanoseconds."""
    state = 0
    start = perf_counter_ns()
    for step in _STEPS:
        state = (state * 3 + step) & 63  # small integers only, so nothing is allocated
    return perf_counter_ns() - start


def reference_us() -> float:
    """Return the reference workload's time now, in microseconds.

    It is the faster of two runs: the first pays for the cache lines that the operator took.
    """
    return min(_run_reference_ns(), _run_reference_ns()) / 1000


def _run_hash_ns() -> int:
    """Hash a long number once, and return the time in nanoseconds."""
    start = perf_counter_ns()
    hash(_LONG_NUMBER)
    return perf_counter_ns() - start


def cycles_us() -> float:
    """Return the time of a fixed number of the core's cycles, which tells its clock.

    Each step of the hash waits for the one before, so a neighbour on the core's other thread hardly slows it.
    """
    return min(_run_hash_ns(), _run_hash_ns()) / 1000


def wait_for_full_speed(limit_us: float, patience: float) -> float:
    """Wait up to `patience` seconds until the reference workload takes at most `limit_us`. Return its last time.

    Each core changes speed by itself, so the thread moves from one core to the next while it waits.
    """
    time_us = reference_us()
    end = perf_counter_ns() + patience * 1e9
    if time_us <= limit_us or not patience:
        return time_us
    for core in itertools.cycle(sorted(os.sched_getaffinity(0)) if CAN_PIN else [None]):
        with pinned(core):
            stay = min(perf_counter_ns() + _STAY_NS, end)
            while (time_us := reference_us()) > limit_us and perf_counter_ns() < stay:
                pass
        if time_us <= limit_us or perf_counter_ns() >= end:
            break
    return time_us
