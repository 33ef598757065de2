"""Counts the instructions of a call: by callgrind in a worker that runs under it, and else by the hardware.

The timed loop reads its clock just before and just after its calls. So a counter only has to stand in for that clock,
and the very loop that is timed is also the one that is counted.
"""

from __future__ import annotations

import os
import subprocess
from functools import cache, partial

from benchmark.base.errors import Unsupported
from benchmark.base.garbage import without_collection
from benchmark.base.worker import torch_private
from benchmark.measure import perf_events
from benchmark.measure.worker.timer import Workload
from benchmark.process import callgrind
from benchmark.process.messages import InstructionCounts

_ENOUGH_INSTRUCTIONS = 2**17  # in a sample; what happens once in a loop is then lost in it
_MOST_ROTATIONS = 64  # in a sample, however few instructions they have
_WARMING_ROTATIONS = 12  # Python specialises code after eight runs
_MANY_INSTRUCTIONS = 2**23  # in one rotation; beside so many, no warming up shows
_SAMPLES = 2  # of which the parent takes the least


class _Callgrind:
    """Counts with valgrind's callgrind, under which this worker runs."""

    def __init__(self, folder: str) -> None:
        if not torch_private.valgrind_is_supported():
            raise Unsupported("this torch was built without USE_VALGRIND, so valgrind cannot count its calls")
        self._folder = folder
        self._toggle = torch_private.valgrind_toggle
        request = subprocess.Popen(callgrind.switching_on(folder, os.getpid()))
        while request.poll() is None:
            pass
        if request.returncode:
            raise Unsupported("counting could not be switched on, since valgrind's vgdb could not reach the worker")

    def clock(self) -> float:
        """Switch counting on or off, as the loop reads its clock before and after its calls."""
        self._toggle()
        return 0

    def reading(self, elapsed: float) -> int | bytes:
        """Return callgrind's dump of all that it has counted since the last one. `elapsed` is not needed."""
        self._toggle()
        torch_private.valgrind_toggle_and_dump()
        return callgrind.take_dump(self._folder, os.getpid())


class _Hardware:
    """Counts with the CPU's own counter, which the loop reads as its clock."""

    def __init__(self) -> None:
        if (descriptor := perf_events.open_counter()) is None:
            raise Unsupported("this machine has no hardware counter of instructions; install valgrind to count them")
        self.clock = partial(perf_events.read, descriptor)

    def reading(self, elapsed: float) -> int | bytes:
        """Return the instructions between the clock's readings, which is what the loops gave as `elapsed`."""
        return int(elapsed)


@cache
def _counter() -> _Callgrind | _Hardware:
    """Return this worker's counter, which is made on first use."""
    folder = os.environ.get(callgrind.FOLDER_VARIABLE)
    return _Callgrind(folder) if folder else _Hardware()


def count(workload: Workload) -> InstructionCounts:
    """Count the instructions of the workload's calls in a steady loop, and of the same loops without calls.

    Every choice in here follows from counts and none from times, so that the result repeats exactly.
    """
    with without_collection(), workload.mode():
        rotations = 1
        sample, loops = _sample(workload, rotations)
        samples = [sample]
        first_count = max(sample if isinstance(sample, int) else callgrind.total_instructions(sample), 1)
        if first_count < _MANY_INSTRUCTIONS:
            warming = min(_WARMING_ROTATIONS, _MANY_INSTRUCTIONS // first_count)
            for burst in workload.bursts(warming * workload.rotation_calls):
                workload.loop(burst, int, None)  # `int` is a clock that counts nothing
            rotations = min(2 ** (_ENOUGH_INSTRUCTIONS // first_count).bit_length(), _MOST_ROTATIONS)
            taken = [_sample(workload, rotations) for _ in range(_SAMPLES)]
            samples = [sample for sample, _ in taken]
            loops = taken[0][1]
        empty = _counter().reading(sum(workload.loop((), _counter().clock, None) for _ in range(loops)))
    return InstructionCounts(rotations * workload.rotation_calls, samples, empty)


def _sample(workload: Workload, rotations: int) -> tuple[int | bytes, int]:
    """Count so many rotations, and return the counter's reading with the number of loops that they took."""
    counter = _counter()
    workload.position = 0
    elapsed = [
        workload.loop(burst, counter.clock, None) for burst in workload.bursts(rotations * workload.rotation_calls)
    ]
    return counter.reading(sum(elapsed)), len(elapsed)
