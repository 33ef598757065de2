"""Adds up attributed events: by operator, by operator and shapes, or by what ran under each operator."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmark.analysis import noise
from benchmark.analysis.stats import NORMAL_QUANTILE, tidy_interval
from benchmark.base.errors import UsageError
from benchmark.base.units import plural
from benchmark.dumps import kernel_kinds, roles, trace_notes
from benchmark.dumps.attribution import Attribution
from benchmark.dumps.events import Column, Events, Numbering
from benchmark.dumps.repeats import numbered, relative_errors
from benchmark.dumps.roofline import CountedCalls
from benchmark.dumps.steps import PHASES, phases_of
from benchmark.dumps.summary import COMMUNICATION, UNATTRIBUTED, Summary, graph_row, shape_label

Detail = Callable[[int], Any]  # from a number in `Events.inputs`

NO_SHAPES = "the profile has no input shapes; record it with record_shapes=True"

_EMPTY = "the profile holds no operators and no kernels (a profiler's schedule needs repeat=1 to keep its last cycle)"


def summarise(
    events: Events,
    attribution: Attribution,
    format: str,
    by: str | None,
    work: CountedCalls | None = None,
    detail: Detail | None = None,
    phase: Column | None = None,
) -> Summary:
    """Return a trace's totals. With `work` the passes get rates; `detail` tells calls apart by more than shapes.

    `phase` is each span's index into PHASES, for a caller that knows more than the trace's labels say.
    """
    summary = Summary(format, by, [*events.notes, *trace_notes.notes_on(events, attribution)], events.warnings)
    if not len(attribution.spans):
        if not len(attribution.kernels):
            raise UsageError("; ".join([_EMPTY, *events.warnings]))
        summary.warnings.append(
            f"the profile holds {plural(len(attribution.kernels), 'kernel')} and no operators; record it with "
            "ProfilerActivity.CPU as well" + ("" if by == "kernel" else ", or list the kernels with --by kernel")
        )
    adder = _Adder(summary, events, attribution, work, phases_of(events, attribution) if phase is None else phase)
    if by != "kernel":
        adder.add_calls(detail or (lambda number: shape_label(events.describe(number).dims)))
        adder.add_kernels(np.flatnonzero(~adder.is_owned), by_name=False)
    elif len(attribution.kernels):
        adder.add_kernels(np.arange(len(attribution.kernels)), by_name=True)
    else:
        adder.add_nested_operators()
        summary.notes.append("The profile has no device kernels, so the rows give the own time of nested operators.")
    return summary


class _Adder:
    """Adds the spans and kernels of one trace to its summary."""

    def __init__(
        self, summary: Summary, events: Events, attribution: Attribution, work: CountedCalls | None, phase: Column
    ) -> None:
        self._summary, self._events, self._attribution, self._work = summary, events, attribution, work
        self._phase = phase
        # The other kernels get rows that are no operator's.
        self.is_owned = (attribution.kernel_span >= 0) & ~attribution.collective & ~attribution.uncaptured

    def add_calls(self, detail: Detail) -> None:
        """Add every span, with the kernels that it launched."""
        events, attribution = self._events, self._attribution
        shape, labels = self._shapes(detail) if self._summary.by else (np.full(len(attribution.spans), -1), [])
        group, keys = numbered(attribution.op, shape, attribution.backward, self._phase)
        count = len(keys[0])
        owned = np.flatnonzero(self.is_owned)
        kernel_group = group[attribution.kernel_span[owned]]
        calls = np.bincount(group, attribution.calls, count)
        cpu_ns = np.bincount(group, attribution.time, count)
        device_ns = np.bincount(kernel_group, events.length(attribution.kernels[owned]), count)
        ran = ~events.is_copied(attribution.spans)
        spans = attribution.spans[ran]
        cpu_errors = relative_errors(attribution.time[ran], group[ran], count, events.name[spans], events.inputs[spans])
        device_errors = self._kernel_errors(owned, kernel_group, count)
        rates = self._work.rates_by_group(group, count) if self._work else [{}] * count
        for number, (op, label, backward, phase) in enumerate(zip(*(key.tolist() for key in keys), strict=True)):
            cell = self._summary.add(
                attribution.ops[op],
                labels[label] if label >= 0 else None,
                bool(backward),
                _phase_name(phase),
                calls=int(calls[number]),
                cpu_us=float(cpu_ns[number]) / 1000,
                device_us=float(device_ns[number]) / 1000 if len(attribution.kernels) else None,
            )
            cell |= rates[number]
            _add_interval(cell, "cpu", cpu_errors[number])
            _add_interval(cell, "device", device_errors[number])

    def _shapes(self, detail: Detail) -> tuple[Column, list[Any]]:
        """Return the shapes of each span's forward call, as an index into the labels that are returned too, or -1."""
        events, attribution = self._events, self._attribution
        if len(attribution.spans) and not (events.inputs[attribution.spans] >= 0).any():
            raise UsageError(NO_SHAPES)
        signature = np.where(attribution.forward >= 0, events.inputs[attribution.forward], -1)
        distinct, place = np.unique(signature, return_inverse=True)
        labels: Numbering[Any] = Numbering()
        numbers = [labels[detail(number)] if number >= 0 else -1 for number in distinct.tolist()]
        return np.array(numbers, np.int32)[place], list(labels)

    def _kernel_errors(self, which: Column, group: Column, count: int) -> Column:
        """Return the relative error of each group's device time. Kernels are alike if their names and arguments are."""
        events, kernels = self._events, self._attribution.kernels[which]
        arguments = np.full(len(which), -1)
        if self._work:
            arguments = np.append(self._work.signature, -1)[self._work.call_of_kernel[which]]
        return relative_errors(events.length(kernels), group, count, events.name[kernels], arguments)

    def add_kernels(self, which: Column, by_name: bool) -> None:
        """Add these kernels as calls of their own. `which` indexes the attribution's kernels."""
        events, attribution = self._events, self._attribution
        kernels, span = attribution.kernels[which], attribution.kernel_span[which]
        row_names = Numbering[str]((op, number) for number, op in enumerate(attribution.ops))
        row = np.append(attribution.op, row_names[UNATTRIBUTED])[span]
        replayed = np.flatnonzero(attribution.uncaptured[which])
        names, own_name = np.unique(events.name[kernels[replayed]], return_inverse=True)
        kinds = [kernel_kinds.kind_of(events.names[name]) for name in names.tolist()]
        row[replayed] = np.array([row_names[graph_row(kind)] for kind in kinds], np.int64)[own_name]
        row[attribution.collective[which]] = row_names[COMMUNICATION]

        name = events.name[kernels] if by_name else np.full(len(which), -1)
        group, keys = numbered(
            row, name, np.append(attribution.backward, False)[span], np.append(self._phase, -1)[span]
        )
        calls, times = np.bincount(group).tolist(), np.bincount(group, events.length(kernels)).tolist()
        errors = self._kernel_errors(which, group, len(calls))
        ops = list(row_names)
        for number, (op, kernel, backward, phase) in enumerate(zip(*(key.tolist() for key in keys), strict=True)):
            detail = events.names[kernel] if by_name else None
            amounts = {"calls": calls[number], "device_us": times[number] / 1000}
            cell = self._summary.add(ops[op], detail, bool(backward), _phase_name(phase), **amounts)
            _add_interval(cell, "device", errors[number])

    def add_nested_operators(self) -> None:
        """Add the time that each operator spent outside the operators which it called, under its outermost one."""
        events, attribution = self._events, self._attribution
        calls = np.flatnonzero((attribution.outermost >= 0) & (attribution.role != roles.LAUNCH))
        top = attribution.outermost[calls]
        calls = calls[np.lexsort((events.external[calls], -events.end[calls], events.start[calls], calls != top, top))]
        span = np.searchsorted(attribution.spans, attribution.outermost[calls])
        own = _own_times(events.start[calls], events.end[calls], calls == attribution.outermost[calls])
        self._take_out_lifted(calls, span, own)
        group, keys = numbered(attribution.op[span], events.name[calls], attribution.backward[span], self._phase[span])
        columns = *keys, np.bincount(group), np.bincount(group, own)
        for op, name, backward, phase, count, time in zip(*(column.tolist() for column in columns), strict=True):
            row = attribution.ops[op], events.names[name], bool(backward), _phase_name(phase)
            self._summary.add(*row, calls=count, cpu_us=time / 1000)

    def _take_out_lifted(self, calls: Column, span: Column, own: Column) -> None:
        """Take the time of each span that was lifted out of another from the innermost event that held it."""
        events = self._events
        for lifted, holders in self._attribution.lifted:
            places = np.searchsorted(self._attribution.spans, holders)
            firsts, lasts = np.searchsorted(span, places), np.searchsorted(span, places, side="right")
            for event, first, last in zip(lifted.tolist(), firsts.tolist(), lasts.tolist(), strict=True):
                inside = calls[first:last]
                holds = (events.start[inside] <= events.start[event]) & (events.end[inside] >= events.end[event])
                place = first + np.flatnonzero(holds).max(initial=0)
                own[place] = max(own[place] - (events.end[event] - events.start[event]), 0)


def _phase_name(phase: int) -> str | None:
    return PHASES[phase] if phase >= 0 else None


def _add_interval(cell: dict[str, Any], clock: str, error: float) -> None:
    """Give a pass the interval that should hold the mean time of a call in 19 of 20 such traces."""
    if cell[f"{clock}_us"] and cell["calls"] and not math.isnan(error):
        mean = cell[f"{clock}_us"] / cell["calls"]
        factor = math.exp(NORMAL_QUANTILE * math.hypot(error, noise.BETWEEN_TRACES[clock]))
        cell[f"mean_{clock}_interval_us"] = tidy_interval((mean / factor, mean * factor))


def _own_times(start: Column, end: Column, is_top: Column) -> Column:
    """Return each event's time outside its children. A child is cut to fit its parent, so that no time is negative."""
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
