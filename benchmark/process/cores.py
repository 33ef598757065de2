"""How many cores other work leaves free. Two OpenMP threads that share one make a 40 µs call take 24 ms."""

from __future__ import annotations

import os

from benchmark.base.units import plural

_LOOKS = (0.1, 0.5)  # seconds; the kernel counts in hundredths. A moment's work is given time to end.
_NEARLY = 0.3  # of a core; daemons and our own idle processes take a little


class BusyMachineWarning(UserWarning):
    """Other work changed how, or whether, something was timed."""


def fewer_threads(threads: int, usual: int) -> str:
    return f"Other work holds some of the cores, so calls run on {plural(threads, 'thread')} and not on {usual}."


def free_cores(wanted: int) -> int:
    """At most `wanted`. Call it while this program's own processes rest."""
    import psutil

    for seconds in _LOOKS:
        loads = psutil.cpu_percent(seconds, percpu=True)
        ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
        free = int(sum(1 - load / 100 for core, load in enumerate(loads) if core in ours) + _NEARLY)
        if free >= min(wanted, len(ours)):
            return wanted
    return free
