"""The reference workload: a fixed piece of Python whose time tells how fast the machine is running just now.

It does not use torch, so a torch upgrade leaves it alone. Changing it needs a new REFERENCE_VERSION.
"""

from __future__ import annotations

import itertools
import os
from time import perf_counter_ns

from benchmark.process.affinity import CAN_PIN, pinned

_STAY_NS = 10**7  # on a core; the one just left needs a while to fall idle
_STEPS = (*range(64),) * 10
_LONG_NUMBER = 7**20_000


def _once() -> int:
    state = 0
    start = perf_counter_ns()
    for step in _STEPS:
        state = (state * 3 + step) & 63  # small integers only, so nothing is allocated
    return perf_counter_ns() - start


def reference_us() -> float:
    """The faster of two runs: the first pays for the cache lines that the operator took."""
    return min(_once(), _once()) / 1000


def _chain() -> int:
    start = perf_counter_ns()
    hash(_LONG_NUMBER)
    return perf_counter_ns() - start


def cycles_us() -> float:
    """The time of a fixed number of the core's cycles, which tells its clock.

    Each step of the hash waits for the one before, so a neighbour on the core's other thread hardly slows it.
    """
    return min(_chain(), _chain()) / 1000


def wait_for_full_speed(limit_us: float, patience: float) -> float:
    """Waits at most `patience` seconds for a time within the limit. Cores change speed each by itself, so it tries
    them in turn."""
    found, end = reference_us(), perf_counter_ns() + patience * 1e9
    if found <= limit_us or not patience:
        return found
    for core in itertools.cycle(sorted(os.sched_getaffinity(0)) if CAN_PIN else [None]):
        with pinned(core):
            stay = min(perf_counter_ns() + _STAY_NS, end)
            while (found := reference_us()) > limit_us and perf_counter_ns() < stay:
                pass
        if found <= limit_us or perf_counter_ns() >= end:
            break
    return found
