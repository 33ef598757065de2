"""Replays the cases of a model as one step, so that each call meets what it meets in the model.

There a call reads weights of its own, which the rest of the step has pushed out of the caches, and an activation that
the call before has just written. Other operators have run since its last call, and its result outlives the next call.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import torch

from benchmark.core.messages import Replayed, Timing
from benchmark.worker import host
from benchmark.worker.calls.inputs import memory_of
from benchmark.worker.reference import cycles_us, reference_us
from benchmark.worker.subjects.base import Subject
from benchmark.worker.timer import waiting_from_now

_WARMING_STEPS = 2
_LEAST_STEPS = 3
_GOLDEN_RATIO = 0.618034  # its multiples spread the cases that have one count evenly over the step
_LEAST_READ_BYTES = 2**14  # reading a smaller activation would disturb the caches more than it warms them
_LEAST_FAULTING_US = 50  # page faults are not counted for a quicker call, which the system call would slow


class _Case:
    def __init__(self, subject: Subject) -> None:
        self.workload = subject.workload
        dense = [tensor for tensor in subject.activations() if tensor.layout == torch.strided]
        self.activations = [
            memory_of(tensor).view(torch.uint8) for tensor in dense if tensor.nbytes >= _LEAST_READ_BYTES
        ]
        self.times_us: list[float] = []
        self.page_faults = 0
        self.may_fault = True

    def call(self) -> object:
        """Time one call, and return its result."""
        for memory in self.activations:
            memory.amax()
        faults = host.page_faults() if self.may_fault else 0
        result, time_us = self.workload.next_call()
        self.page_faults += host.page_faults() - faults if self.may_fault else 0
        self.times_us.append(time_us)
        return result

    def forget_warming(self) -> None:
        self.may_fault = max(self.times_us) >= _LEAST_FAULTING_US
        self.times_us, self.page_faults = [], 0


def replay(subjects: Sequence[tuple[Subject, int]], seconds: float) -> list[Replayed]:
    """Replay whole steps for about `seconds`. Each subject comes with its number of calls in a step."""
    cases = [_Case(subject) for subject, _ in subjects]
    places = sorted(
        ((call + number * _GOLDEN_RATIO % 1) / count, number)
        for number, (_, count) in enumerate(subjects)
        for call in range(count)
    )
    step = [cases[number] for _, number in places]
    with cases[0].workload.mode():
        for _ in range(_WARMING_STEPS):
            _run(step)
        for case in cases:
            case.forget_warming()
        references_us, waiting, end = [reference_us()], waiting_from_now(), time.perf_counter() + seconds
        while len(references_us) <= _LEAST_STEPS or time.perf_counter() < end:
            _run(step)
            references_us.append(reference_us())
    shared = Timing(0, statistics.median(references_us), 0, waiting(), cycles_us())
    return [
        Replayed(case.times_us, shared._replace(time_us=sum(case.times_us), page_faults=case.page_faults))
        for case in cases
    ]


def _run(step: Sequence[_Case]) -> None:
    result = None
    for case in step:
        result = case.call()
    del result
