"""Puts new values into the very memory that a pass is timed on, and watches how its call reacts.

A call that keeps its answers looks quick, since the timer repeats the same inputs. It gives itself away here: either
its outputs stay the same on new values, or its first call on them takes much longer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmark.base.vocabulary import Agreement
from benchmark.calls.worker import outputs
from benchmark.calls.worker.mutation import MutationWatch
from benchmark.correctness.worker.distance import is_equal
from benchmark.correctness.worker.expected import Expected
from benchmark.measure.worker.subjects.base import Change, Subject
from benchmark.process.messages import Reaction
from benchmark.process.worker import host

_MOST_GROWN_BYTES = 2**27  # the heap is not grown for results that are larger
_COMPARED_ELEMENTS = 4096  # of each output; a whole large one would take longer to compare than to time


class _TimedCall(NamedTuple):
    """One call's time, and copies of its results."""

    time_us: float
    waited_us: float  # for a core, during the call or just around it
    results: list[Tensor]


def change_values(subjects: Sequence[Subject], variant: int, fixed: Sequence[int]) -> list[Reaction | None]:
    """Call each side before and after its inputs get new values, and return how it reacts. None: it cannot be told.

    Sides in one process share their inputs, so all take each step before any takes the next. Afterwards the old
    values are put back, except where a change is meant to last.
    """
    changes_by_side = [subject.changes(variant, fixed) for subject in subjects]
    distinct = list({change.memory.data_ptr(): change for changes in changes_by_side for change in changes}.values())
    if not distinct:
        return [None] * len(subjects)
    old_values = [change.memory.clone() for change in distinct]
    for subject in subjects:
        if subject.workload.rotates_inputs:  # so that its next call is on values that it has just seen
            subject.workload.call()
    calls_before = [_time_call(subject) for subject in subjects]
    _grow_heap([tensor for call in calls_before for tensor in call.results])
    _write_values(subjects, [(change.memory, change.values) for change in distinct])
    try:
        return [
            _observe_reaction(subject, changes, before)
            for subject, changes, before in zip(subjects, changes_by_side, calls_before, strict=True)
        ]
    finally:
        pairs = zip(distinct, old_values, strict=True)
        _write_values(subjects, [(change.memory, old) for change, old in pairs if not change.is_lasting])


def _grow_heap(results: Sequence[Tensor]) -> None:
    """Touch and free enough memory for the next results.

    The results that are kept have taken their place, and page faults would pass for work on new values.
    """
    if sum(tensor.nbytes for tensor in results) < _MOST_GROWN_BYTES:
        _ = [torch.zeros_like(tensor) for tensor in results for _ in range(3)]


def _write_values(subjects: Sequence[Subject], pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy the values of each pair into its memory, and let the sides know."""
    if not pairs:
        return
    for memory, values in pairs:
        memory.copy_(values)  # which torch counts as a new version, as an honest cache expects
    for subject in subjects:
        subject.use_changed_values()


def _time_call(subject: Subject) -> _TimedCall:
    waited_ns = host.waiting_ns()
    result, time_us = subject.workload.timed_call()
    waited_us = (host.waiting_ns() - waited_ns) / 1000
    return _TimedCall(time_us, waited_us, [tensor.clone() for tensor in outputs.plain(result)])


def _observe_reaction(subject: Subject, changes: Sequence[Change], before: _TimedCall) -> Reaction | None:
    """Call a side on the new values, and compare that with its call before. None if it refuses them."""
    watch = MutationWatch([change.memory for change in changes])
    try:
        after = _time_call(subject)
    except Exception:
        if all(change.is_lasting for change in changes):
            raise
        return None  # perturbed values may lie outside the operator's domain
    is_comparable = bool(after.results) and subject.facts.agreement != Agreement.SHAPE
    is_identical = (
        is_comparable
        and len(after.results) == len(before.results)
        and all(map(is_equal, after.results, before.results))
    )
    is_different = is_comparable and not is_identical and _differs_beyond_rounding(after.results, before.results)
    names = tuple(dict.fromkeys(change.name for change in changes))
    overwritten = tuple(dict.fromkeys(changes[number].name for number in watch.mutated()))
    new_us = after.time_us - after.waited_us if after.waited_us < after.time_us else after.time_us
    return Reaction(names, before.time_us, new_us, is_identical, is_different, overwritten)


def _differs_beyond_rounding(new: list[Tensor], old: list[Tensor]) -> bool:
    """Return whether the outputs have really changed. The start of each is enough to tell."""
    new_starts = [tensor.reshape(-1)[:_COMPARED_ELEMENTS] for tensor in new]
    old_starts = [tensor.reshape(-1)[:_COMPARED_ELEMENTS] for tensor in old]
    return Expected(old_starts).difference(new_starts).problem is not None
