"""Replays the cases of a model as one step, so that each call meets what it meets in the model.

There a call reads weights of its own, which the rest of the step has pushed out of the caches, and an activation that
the call before has just written. Other operators have run since its last call, and its result outlives the next call.

Which calls take page faults depends on every small allocation of the model's process, so a replay cannot lead the heap
the same way. It keeps the heap's pages, and has each call take as many page faults as it took in the model.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from benchmark.calls.worker.inputs import memory_of
from benchmark.measure.worker.reference import cycles_us, reference_us
from benchmark.measure.worker.subjects.base import Subject
from benchmark.measure.worker.timer import waiting_from_now
from benchmark.process.messages import Replayed, Timing
from benchmark.process.worker import heap, host

_WARMING_STEPS = 2  # untimed; they also show how many steps fit the time
_LEAST_STEPS = 3  # that count, however long each takes
_LEAST_READ_BYTES = 2**14  # reading a smaller activation would disturb the caches more than it warms them
_LEAST_CHARGED_FAULTS = 16  # fewer cost less than mapping them would
_LEAST_FAULTING_US = 50  # page faults are not counted for a faster call, which the system call would slow


class _Call(NamedTuple):
    """One timed call."""

    time_us: float
    page_faults: int


class _Step(NamedTuple):
    """One timed step: its calls in their order, and the core's speed around it."""

    calls: list[_Call]
    reference_us: float  # the slower of those before and after it


class _Case:
    """One case's open pass, with what it takes to call it as its model would."""

    def __init__(self, subject: Subject) -> None:
        self.workload = subject.workload
        large = [
            tensor
            for tensor in subject.activations()
            if tensor.layout == torch.strided and tensor.nbytes >= _LEAST_READ_BYTES
        ]
        self._activations = [memory_of(tensor).view(torch.uint8) for tensor in large]
        self._page_faults = subject.case.page_faults if heap.HEAP.is_steered and subject.direction == "forward" else 0
        self._may_fault = True  # its last call was slow enough for its page faults to be worth counting

    def call(self) -> tuple[object, _Call]:
        """Bring the activations into the cache, time one call, and charge it the page faults that it lacks.

        Return the call's result too, for the caller to keep alive.
        """
        for memory in self._activations:
            memory.amax()
        faults = host.page_faults() if self._may_fault else 0
        result, time_us = self.workload.next_call()
        faults = host.page_faults() - faults if self._may_fault else 0
        if (missing := self._page_faults - faults) >= _LEAST_CHARGED_FAULTS:
            time_us, faults = time_us + heap.take_page_faults(missing), self._page_faults
        self._may_fault = time_us >= _LEAST_FAULTING_US
        return result, _Call(time_us, faults)


def replay(
    subjects: Sequence[Subject], order: Sequence[int], seconds: float, limit_us: float, patience: float
) -> list[Replayed]:
    """Replay whole steps, and return each subject's times. `order` has a step's calls, by their subjects' numbers.

    Only steps beside which the reference workload took at most `limit_us` count, once they have lasted `seconds`. After
    `patience` further seconds, those that came nearest to that count.
    """
    cases = [_Case(subject) for subject in subjects]
    with cases[0].workload.mode():
        start = time.perf_counter()
        for _ in range(_WARMING_STEPS):
            _run_step(cases, order)
        wanted = max(math.ceil(seconds * _WARMING_STEPS / (time.perf_counter() - start)), _LEAST_STEPS)
        steps: list[_Step] = []
        waiting = waiting_from_now()
        end = time.perf_counter() + seconds + patience
        at_full_speed = 0
        while len(steps) < wanted or (at_full_speed < wanted and time.perf_counter() < end):
            steps.append(_run_step(cases, order))
            at_full_speed += steps[-1].reference_us <= limit_us
    steps = sorted(steps, key=lambda step: step.reference_us)[:wanted]
    shared = Timing(0, statistics.median(step.reference_us for step in steps), 0, waiting(), cycles_us())
    calls: list[list[_Call]] = [[] for _ in cases]
    for step in steps:
        for number, call in zip(order, step.calls, strict=True):
            calls[number].append(call)
    return [_sum_up(calls_of_case, shared) for calls_of_case in calls]


def _run_step(cases: Sequence[_Case], order: Sequence[int]) -> _Step:
    """Make and time the calls of one step, between two readings of the reference workload."""
    calls = []
    result = None  # each call's result lives until the next call has returned, as in the model
    before_us = reference_us()
    for number in order:
        result, call = cases[number].call()
        calls.append(call)
    del result
    return _Step(calls, max(before_us, reference_us()))


def _sum_up(calls: Sequence[_Call], shared: Timing) -> Replayed:
    """Return one case's calls as a reply. `shared` has the machine's state, which is the same for all cases."""
    times_us = [call.time_us for call in calls]
    page_faults = sum(call.page_faults for call in calls)
    return Replayed(times_us, shared._replace(time_us=sum(times_us), page_faults=page_faults))
