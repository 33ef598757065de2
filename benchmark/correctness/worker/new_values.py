"""Puts new values into the very memory that a pass is timed on, and watches how its call reacts."""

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

_MOST_GROWN_BYTES = 2**27


class _Called(NamedTuple):
    time_us: float
    waited_us: float  # for a core, during the call or just around it
    results: list[Tensor]


def change_values(subjects: Sequence[Subject], variant: int, fixed: Sequence[int]) -> list[Reaction | None]:
    """Sides in one process share their inputs, so all take each step before any takes the next."""
    changes = [subject.changes(variant, fixed) for subject in subjects]
    every = list({change.memory.data_ptr(): change for found in changes for change in found}.values())
    if not every:
        return [None] * len(subjects)
    saved = [change.memory.clone() for change in every]
    for subject in subjects:
        if subject.workload.rotates_inputs:  # so that its next call is on values that it has just seen
            subject.workload.call()
    before = [_call(subject) for subject in subjects]
    _grow_heap([tensor for called in before for tensor in called.results])
    _write(subjects, [(change.memory, change.values) for change in every])
    try:
        return [_reaction(*each) for each in zip(subjects, changes, before, strict=True)]
    finally:
        _write(subjects, [(one.memory, old) for one, old in zip(every, saved, strict=True) if not one.is_lasting])


def _grow_heap(results: Sequence[Tensor]) -> None:
    """The results that are kept have taken the next ones' place, and page faults would pass for work on new values."""
    if sum(tensor.nbytes for tensor in results) < _MOST_GROWN_BYTES:
        _ = [torch.zeros_like(tensor) for tensor in results for _ in range(3)]


def _write(subjects: Sequence[Subject], pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    for memory, values in pairs:
        memory.copy_(values)  # which torch counts as a new version, as an honest cache expects
    for subject in subjects if pairs else ():
        subject.use_changed_values()


def _call(subject: Subject) -> _Called:
    waited_ns = host.waiting_ns()
    result, time_us = subject.workload.timed_call()
    waited_us = (host.waiting_ns() - waited_ns) / 1000
    return _Called(time_us, waited_us, [tensor.clone() for tensor in outputs.plain(result)])


def _reaction(subject: Subject, changes: Sequence[Change], before: _Called) -> Reaction | None:
    watch = MutationWatch([change.memory for change in changes])
    try:
        after = _call(subject)
    except Exception:
        if all(change.is_lasting for change in changes):
            raise
        return None  # nudged values may lie outside the operator's domain
    is_comparable = bool(after.results) and subject.facts.agreement != Agreement.SHAPE
    is_identical = is_comparable and len(after.results) == len(before.results)
    is_identical = is_identical and all(map(is_equal, after.results, before.results))
    is_different = is_comparable and not is_identical and _differs(after.results, before.results)
    names = tuple(dict.fromkeys(change.name for change in changes))
    overwritten = tuple(dict.fromkeys(changes[number].name for number in watch.mutated()))
    new_us = after.time_us - after.waited_us if after.waited_us < after.time_us else after.time_us
    return Reaction(names, before.time_us, new_us, is_identical, is_different, overwritten)


def _differs(new: list[Tensor], old: list[Tensor]) -> bool:
    """The start of each output is enough to tell, and a whole large one would take longer than the timing."""
    ours, theirs = ([tensor.reshape(-1)[:4096] for tensor in tensors] for tensors in (new, old))
    return Expected(theirs).difference(ours).problem is not None
