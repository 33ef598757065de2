"""Passes that a worker keeps after their round, so that they can be visited again (see `measure.visits`)."""

from __future__ import annotations

from benchmark.calls.worker.outputs import tensors_in
from benchmark.measure.worker.limits.accesses import parts_of
from benchmark.measure.worker.subjects.base import Subject
from benchmark.measure.worker.timer import Workload
from benchmark.process.worker import host, process_state

_MOST_BYTES = 2**28  # that one worker holds for visits
_MOST_SHARE = 1 / 16  # of the free memory, where that is less


class HeldPasses:
    """The passes that one worker holds, by number, within a limit on their memory."""

    def __init__(self) -> None:
        self._passes: list[tuple[Workload, Subject]] = []
        self._storages: set[int] = set()  # many cases share their inputs
        self._room = min(_MOST_BYTES, host.available_bytes() * _MOST_SHARE)

    def add(self, subject: Subject, made_bytes: int) -> int | None:
        """Hold the subject's open pass and return its number, or None if there is no room for it.

        `made_bytes` is roughly what it holds beyond its inputs.
        """
        new_bytes = {}  # by the address of each storage that is not held yet
        for tensor in tensors_in(subject.workload.frames):
            if tensor.is_nested or tensor.is_mkldnn:
                continue
            for part in parts_of(tensor):
                storage = part.untyped_storage()
                if storage.data_ptr() not in self._storages:
                    new_bytes[storage.data_ptr()] = storage.nbytes()
        if (size := sum(new_bytes.values()) + made_bytes) > self._room:
            return None
        self._room -= size
        self._storages.update(new_bytes)
        self._passes.append((subject.workload, subject))
        return len(self._passes) - 1

    def resume(self, number: int) -> Workload:
        """Return a held pass, with its settings applied to the process again, since other cases have run."""
        workload, subject = self._passes[number]
        process_state.apply(subject.settings, subject.seed)
        return workload
