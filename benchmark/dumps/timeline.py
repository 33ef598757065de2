"""Adds up attributed events: by operator, by operator and shapes, or by what ran under each operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmark.base.errors import UsageError
from benchmark.base.units import plural
from benchmark.dumps import gaps, roles
from benchmark.dumps.attribution import Attribution
from benchmark.dumps.events import Column, Events, Numbering
from benchmark.dumps.summary import COMMUNICATION, UNATTRIBUTED, Summary, shape_label

Detail = Callable[[int], Any]  # from a number in `Events.inputs`

NO_SHAPES = "the profile has no input shapes; record it with record_shapes=True"
# Events are added up this many at a time, which bounds the memory for sorting them.
_BLOCK = 1 << 18


def summarise(events: Events, found: Attribution, format: str, by: str | None, detail: Detail | None = None) -> Summary:
    """`detail` tells calls apart by more than their shapes."""
    summary = Summary(format, by, gaps.notes_on(events, found), events.warnings)
    if not len(found.spans):
        if not len(found.kernels):
            raise UsageError("; ".join(["the profile holds no operators and no kernels", *events.warnings]))
        summary.warnings.append(
            f"the profile holds {plural(len(found.kernels), 'kernel')} and no operators; record it with "
            "ProfilerActivity.CPU as well" + ("" if by == "kernel" else ", or list the kernels with --by kernel")
        )
    if by != "kernel":
        _add_calls(summary, events, found, detail or (lambda number: shape_label(events.describe(number).dims)))
    elif len(found.kernels):
        _add_kernels(summary, events, found)
    else:
        _add_parts(summary, events, found)
        summary.notes.append("The profile has no device kernels, so the rows give the own time of nested operators.")
    return summary


def _groups(keys: list[Column], *amounts: Column) -> Iterator[tuple[int, ...]]:
    """Combinations of the keys (none below -1), each followed by exact sums. One may come several times, in parts."""
    for at in range(0, len(keys[0]), _BLOCK):
        yield from _groups_of_block(*([column[at : at + _BLOCK] for column in part] for part in (keys, amounts)))


def _groups_of_block(keys: list[Column], amounts: list[Column]) -> Iterator[tuple[int, ...]]:
    sizes = [int(key.max()) + 2 for key in keys]
    distinct, group = np.unique(np.ravel_multi_index([key + np.int64(1) for key in keys], sizes), return_inverse=True)
    sums = np.zeros((len(amounts), len(distinct)), np.int64)
    for total, amount in zip(sums, amounts, strict=True):
        np.add.at(total, group, amount.astype(np.int64, copy=False))
    yield from zip(*((key - 1).tolist() for key in np.unravel_index(distinct, sizes)), *sums.tolist(), strict=True)


def _shapes(events: Events, found: Attribution, detail: Detail) -> tuple[Column, list[str]]:
    """The shapes of each span's forward call, as an index into their labels, or -1."""
    if len(found.spans) and not (events.inputs[found.spans] >= 0).any():
        raise UsageError(NO_SHAPES)
    signature = np.where(found.forward >= 0, events.inputs[found.forward], -1)
    distinct, place = np.unique(signature, return_inverse=True)
    labels: Numbering[str] = Numbering()
    numbers = [labels[detail(number)] if number >= 0 else -1 for number in distinct.tolist()]
    return np.array(numbers, np.int32)[place], list(labels)


def _add_calls(summary: Summary, events: Events, found: Attribution, detail: Detail) -> None:
    shape, labels = _shapes(events, found, detail) if summary.by else (np.full(len(found.spans), -1, np.int8), [])
    owned = (found.kernel_span >= 0) & ~found.collective
    device = np.zeros(len(found.spans), np.int64)
    np.add.at(device, found.kernel_span[owned], events.length(found.kernels[owned]))
    groups = _groups([found.op, shape, found.backward], found.calls, found.time, device)
    for op, label, backward, calls, cpu_ns, device_ns in groups:
        summary.add(
            found.ops[op],
            labels[label] if label >= 0 else None,
            bool(backward),
            calls=calls,
            cpu_us=cpu_ns / 1000,
            device_us=device_ns / 1000 if len(found.kernels) else None,
        )
    sent = found.kernels[found.collective]
    passes = np.append(found.backward, False)[found.kernel_span[found.collective]]
    for backward, calls, device_ns in _groups([passes], np.ones(len(sent)), events.length(sent)):
        summary.add(COMMUNICATION, None, bool(backward), calls=calls, device_us=device_ns / 1000)
    if len(stray := found.kernels[~owned & ~found.collective]):
        summary.add(UNATTRIBUTED, None, False, calls=len(stray), device_us=int(events.length(stray).sum()) / 1000)


def _add_kernels(summary: Summary, events: Events, found: Attribution) -> None:
    op, rows = np.append(found.op, -1)[found.kernel_span], [*found.ops, COMMUNICATION, UNATTRIBUTED]
    op[found.collective] = len(found.ops)
    backward = np.append(found.backward, False)[found.kernel_span]
    groups = _groups([op, events.name[found.kernels], backward], np.ones(len(op)), events.length(found.kernels))
    for number, name, is_backward, calls, time in groups:
        summary.add(rows[number], events.names[name], bool(is_backward), calls=calls, device_us=time / 1000)


def _add_parts(summary: Summary, events: Events, found: Attribution) -> None:
    work = np.flatnonzero((found.outermost >= 0) & (found.role != roles.LAUNCH))
    top = found.outermost[work]
    work = work[np.lexsort((events.external[work], -events.end[work], events.start[work], work != top, top))]
    span = np.searchsorted(found.spans, found.outermost[work])
    own = _own_times(events.start[work], events.end[work], work == found.outermost[work])
    _take_out_lifted(events, found, work, span, own)
    groups = _groups([found.op[span], events.name[work], found.backward[span]], np.ones(len(work)), own)
    for op, name, backward, calls, time in groups:
        summary.add(found.ops[op], events.names[name], bool(backward), calls=calls, cpu_us=time / 1000)


def _take_out_lifted(events: Events, found: Attribution, work: Column, span: Column, own: Column) -> None:
    """Takes the time of each span that was lifted out of another from the innermost event that held it."""
    for lifted, holders in found.lifted:
        places = np.searchsorted(found.spans, holders)
        firsts, lasts = np.searchsorted(span, places), np.searchsorted(span, places, side="right")
        for event, first, last in zip(lifted.tolist(), firsts.tolist(), lasts.tolist(), strict=True):
            some = work[first:last]
            holds = np.flatnonzero(
                (events.start[some] <= events.start[event]) & (events.end[some] >= events.end[event])
            )
            place = first + holds.max(initial=0)
            own[place] = max(own[place] - (events.end[event] - events.start[event]), 0)


def _own_times(start: Column, end: Column, is_top: Column) -> Column:
    """Each event's time outside its children. A child is cut to fit its parent, so that no time is negative."""
    own = np.zeros(len(start), np.int64)
    begins, ends, tops, times = (column.data for column in (start, end, is_top, own))
    stack: list[tuple[int, int]] = []  # an open event and its end
    free_from = 0
    for index, (begin, finish, top) in enumerate(zip(begins, ends, tops, strict=True)):
        if top:
            stack, free_from = [], begin
        while len(stack) > 1 and begin + finish >= 2 * stack[-1][1]:
            free_from = max(free_from, stack.pop()[1])
        free_from = begin = max(begin, free_from)
        finish = max(min(finish, stack[-1][1]), begin) if stack else finish
        times[index] = finish - begin
        if stack:
            times[stack[-1][0]] -= finish - begin
        stack.append((index, finish))
    return own
