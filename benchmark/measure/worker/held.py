"""Passes that outlive their subjects, so that they can be visited again and again."""

from __future__ import annotations

import torch

from benchmark.calls.worker.outputs import tensors_in
from benchmark.measure.worker.limits.accesses import parts_of
from benchmark.measure.worker.subjects.base import Subject
from benchmark.measure.worker.timer import Workload
from benchmark.process.worker import host, process_state

_MOST_BYTES = 2**28
_MOST_SHARE = 1 / 16  # of the free memory


class HeldPasses:
    def __init__(self) -> None:
        self._passes: list[tuple[Workload, Subject]] = []
        self._storages: set[int] = set()  # many cases share their inputs
        self._room = min(_MOST_BYTES, host.available_bytes() * _MOST_SHARE)

    def add(self, subject: Subject, made_bytes: int) -> int | None:
        """Its number, or None if there is no room for it."""
        tensors = [one for one in tensors_in(subject.workload.frames) if not (one.is_nested or one.is_mkldnn)]
        storages: list[torch.UntypedStorage] = [part.untyped_storage() for one in tensors for part in parts_of(one)]
        new = {one.data_ptr(): one.nbytes() for one in storages if one.data_ptr() not in self._storages}
        if (size := sum(new.values()) + made_bytes) > self._room:
            return None
        self._room -= size
        self._storages.update(new)
        self._passes.append((subject.workload, subject))
        return len(self._passes) - 1

    def resume(self, number: int) -> Workload:
        """Other cases have run since."""
        workload, subject = self._passes[number]
        process_state.apply(subject.settings, subject.seed)
        return workload
