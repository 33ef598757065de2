"""Finds how many cores other work leaves free.

That matters because two OpenMP threads that share one core can make a 40 µs call take 24 ms.
"""

from __future__ import annotations

import os

from benchmark.base.units import plural

# How long the load is watched. The kernel counts in hundredths of a second. The second try lets brief work end.
_WATCH_SECONDS = (0.1, 0.5)
_TOLERATED_LOAD = 0.3  # as a share of one core; daemons and opperf's idle processes take a little


class BusyMachineWarning(UserWarning):
    """Other work changed how, or whether, something was timed."""


def fewer_threads_warning(threads: int, usual: int) -> str:
    """Return the warning that the default number of threads has been lowered."""
    return (
        f"Other work is using some of the cores, so calls run on {plural(threads, 'thread')} and not on {usual}."
        " Stop that work to use them all."
    )


def free_cores(wanted: int) -> int:
    """Return how many cores are idle, up to `wanted`. Call it while opperf's own processes rest."""
    import psutil

    for seconds in _WATCH_SECONDS:
        loads = psutil.cpu_percent(seconds, percpu=True)
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
        free = int(sum(1 - load / 100 for core, load in enumerate(loads) if core in usable) + _TOLERATED_LOAD)
        if free >= min(wanted, len(usable)):
            return wanted
    return free
