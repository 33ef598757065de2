"""Counts the instructions of a call: by callgrind in a worker that runs under it, and else by the hardware."""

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

_ENOUGH = 2**17  # instructions in a sample; what happens once in a loop is then lost in it
_MOST_TURNS = 64
_WARMING_TURNS = 12  # Python specialises code after eight runs
_LARGE = 2**23  # instructions in a turn, beside which no warming up shows
_SAMPLES = 2


class _Callgrind:
    def __init__(self, folder: str) -> None:
        if not torch_private.valgrind_is_supported():
            raise Unsupported("this torch was built without its hooks for valgrind (USE_VALGRIND)")
        self._folder, self._toggle = folder, torch_private.valgrind_toggle
        request = subprocess.Popen(callgrind.switching_on(folder, os.getpid()))
        while request.poll() is None:
            pass
        if request.returncode:
            raise Unsupported("vgdb, which comes with valgrind, could not reach the worker")

    def clock(self) -> float:
        """A loop reads its clock just before and just after its calls."""
        self._toggle()
        return 0

    def reading(self, elapsed: float) -> int | bytes:
        self._toggle()
        torch_private.valgrind_toggle_and_dump()
        return callgrind.take_dump(self._folder, os.getpid())


class _Hardware:
    def __init__(self) -> None:
        if (descriptor := perf_events.open_counter()) is None:
            raise Unsupported("this machine has neither valgrind nor a counter of instructions")
        self.clock = partial(perf_events.read, descriptor)

    def reading(self, elapsed: float) -> int | bytes:
        return int(elapsed)


@cache
def _counter() -> _Callgrind | _Hardware:
    folder = os.environ.get(callgrind.FOLDER_VARIABLE)
    return _Callgrind(folder) if folder else _Hardware()


def count(workload: Workload) -> InstructionCounts:
    """In a steady loop. Every choice in here follows from counts, so that it repeats."""
    with without_collection(), workload.mode():
        sample, loops = _sample(workload, turns := 1)
        samples, first = [sample], max(sample if isinstance(sample, int) else callgrind.total_instructions(sample), 1)
        if first < _LARGE:
            for burst in workload.bursts(min(_WARMING_TURNS, _LARGE // first) * workload.turns):
                workload.loop(burst, int, None)
            turns = min(2 ** (_ENOUGH // first).bit_length(), _MOST_TURNS)
            taken = [_sample(workload, turns) for _ in range(_SAMPLES)]
            samples, loops = [sample for sample, _ in taken], taken[0][1]
        empty = _counter().reading(sum(workload.loop((), _counter().clock, None) for _ in range(loops)))
    return InstructionCounts(turns * workload.turns, samples, empty)


def _sample(workload: Workload, turns: int) -> tuple[int | bytes, int]:
    """With the number of loops that it took."""
    counter, workload.position = _counter(), 0
    elapsed = [workload.loop(burst, counter.clock, None) for burst in workload.bursts(turns * workload.turns)]
    return counter.reading(sum(elapsed)), len(elapsed)
