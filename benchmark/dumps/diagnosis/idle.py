"""Says why a device was idle, by looking at what the host did during each gap between kernels.

    host    [ mm ][ item ..................][ Python ....... ][ relu ]
    device     [ gemm ............ ][copy]                        [ relu ]
                                          |-|----------------|----|
                                        sync     python      launch, here blamed on the sync

A gap whose next kernel had been launched before it began is the device's own (`queued`), and so is a long delay
after a launch. The rest is cut up among these causes. Each takes what the earlier ones have left:

1. `profiler`: the profiler itself was working.
2. `data_loading`: the host was fetching a batch.
3. `sync`: it was blocked in a call that waits for the device, such as `item`.
4. `python`: it launched nothing for far longer than it usually takes between two launches.
5. `launch`: it was running operators, but more slowly than the device ran their kernels.

A wait costs more than the idle time inside it. A host that was blocked for 5 ms would otherwise be 5 ms ahead of the
device, so the next 5 ms of gaps would not occur. Their `launch` time is therefore blamed on that wait too.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from benchmark.base.vocabulary import IdleCause
from benchmark.dumps import categories, records, roles
from benchmark.dumps.attribution import Attribution, profiler_work
from benchmark.dumps.events import Column, Events
from benchmark.dumps.intervals import Intervals, innermost
from benchmark.dumps.steps import is_step_label, labels_in

# An idle device starts a kernel within about 10 µs of its launch. One that takes longer than this was held up there.
LONGEST_LATENCY_NS = 100_000

_WAITS = re.compile(r"\w+Synchronize\w*|(?:cuda|cu|hip)(?:Memcpy(?!\w*Async)\w*|Free|FreeHost|HostFree)")
_READS_A_VALUE = re.compile(r"aten::(?:item|_local_scalar_dense|is_nonzero)")
# Reading a CPU tensor's value takes about 1 µs. One that takes this long has waited, even if the trace shows no call.
_LEAST_WAIT_NS = 50_000
_LOADS_DATA = re.compile(
    r"enumerate\(Data(?:Loader|Pipe)\)#.*|.*dataloader_next"
    r"|\W*(?:data[_ ]?load(?:er|ing)?|load[_ ]?(?:data|batch)|(?:get|next|fetch)[_ ]?batch)\W*",
    re.IGNORECASE,
)
# A pause between launching operators is other Python if it is this many times as long as the median one...
_LONG_PAUSE = 10
# ...but never below the first of these, which a module's call can take, and always above the second.
_LONG_PAUSE_RANGE_NS = (100_000, 500_000)


class Blame(NamedTuple):
    """Pieces of idle time that have one cause. Each column has an item a piece."""

    cause: IdleCause
    time: Intervals
    culprit: Column  # the host event that is to blame, or -1
    thread: Column  # where to look for a line of source if there is no such event
    next_launch: Column  # that of the kernel which ends the gap, or -1

    def within(self, time: Intervals) -> Blame:
        """Return the pieces, or their parts, that lie in this time."""
        kept = self.time.overlapping_pairs(time)[0]
        columns = self.culprit[kept], self.thread[kept], self.next_launch[kept]
        return Blame(self.cause, self.time.intersection(time), *columns)


class Gaps(NamedTuple):
    """The times at which a device was idle. Each column has an item a gap."""

    time: Intervals
    next_kernel: Column  # index into `Attribution.kernels`, or -1 after the last kernel of a step


def explain(events: Events, attribution: Attribution, kernels: Column, gaps: Gaps, main_thread: int) -> list[Blame]:
    """Divide a device's gaps among their causes. `kernels` are its own, in order, as in `Gaps.next_kernel`."""
    launcher = np.where(gaps.next_kernel >= 0, attribution.launcher[gaps.next_kernel], -1)
    is_unknown = (launcher < 0) & (gaps.next_kernel >= 0)
    is_queued = (launcher >= 0) & _was_queued(events, attribution, kernels, gaps, launcher)
    # Each gap is the host's up to this moment, and the device's own from there on.
    handover = np.where(
        launcher >= 0, np.minimum(events.end[launcher] + LONGEST_LATENCY_NS, gaps.time.end), gaps.time.end
    )
    handover = np.where(is_queued | is_unknown, gaps.time.start, handover)
    hosts, devices = Intervals(gaps.time.start, handover), Intervals(handover, gaps.time.end)

    thread = np.where(launcher >= 0, events.thread[launcher], main_thread)
    issuer = np.where(gaps.next_kernel >= 0, attribution.issuer[gaps.next_kernel], -1)
    blames = [
        Blame(cause, devices.select(which), issuer[which], thread[which], launcher[which])
        for cause, which in ((IdleCause.QUEUED, ~is_unknown & (devices.lengths > 0)), (IdleCause.UNKNOWN, is_unknown))
    ]
    if (is_hosts := hosts.lengths > 0).any():
        host = _Host(events, attribution, kernels, main_thread)
        blames += host.explain(hosts.select(is_hosts), launcher[is_hosts], thread[is_hosts])
    return [blame for blame in blames if len(blame.culprit)]


def _was_queued(events: Events, attribution: Attribution, kernels: Column, gaps: Gaps, launcher: Column) -> Column:
    """Mark the gaps whose next kernel was launched before they began, or is in a graph that was already running."""
    launched = kernels[attribution.launcher[kernels] >= 0]
    if not len(launched):
        return np.zeros(len(launcher), bool)
    launchers, firsts = np.unique(attribution.launcher[launched], return_index=True)
    first_kernel = attribution.kernels[launched[firsts]][np.searchsorted(launchers, launcher)]
    is_running = events.named(records.launches_graph, launcher) & (events.start[first_kernel] < gaps.time.start)
    return (events.end[launcher] <= gaps.time.start) | is_running


class _Host:
    """What the threads that feed one device were doing."""

    def __init__(self, events: Events, attribution: Attribution, kernels: Column, main_thread: int) -> None:
        self._events, self._attribution = events, attribution
        kernels = kernels[attribution.launcher[kernels] >= 0]
        self._launchers = attribution.launcher[kernels]
        self._is_feeding = np.zeros(len(events.processes), bool)
        self._is_feeding[events.thread[self._launchers]] = self._is_feeding[main_thread] = True
        is_pageable = events.named(lambda name: "Pageable" in name, attribution.kernels[kernels])
        self._waits = self._find_waits(self._launchers[is_pageable])

    def _feeding(self, which: Column) -> Column:
        return which[self._is_feeding[self._events.thread[which]]]

    def _find_waits(self, blocking_copies: Column) -> Column:
        """Return the calls in which the host waited for the device, in order, without those inside another."""
        events, role = self._events, self._attribution.role
        calls = events.having_name(_WAITS.fullmatch, np.flatnonzero(role == roles.LAUNCH))
        reads = events.having_name(_READS_A_VALUE.fullmatch, np.flatnonzero(role == roles.OPERATOR))
        reads = reads[events.length(reads) >= _LEAST_WAIT_NS]
        waits = events.in_time_order(self._feeding(np.concatenate((calls, blocking_copies, reads))))
        reach = np.maximum.accumulate(events.end[waits])
        return waits[np.append(True, events.start[waits[1:]] >= reach[:-1])[: len(waits)]]

    def explain(self, idle: Intervals, launcher: Column, thread: Column) -> list[Blame]:
        """Divide the gaps that the host caused. `launcher` and `thread` belong to the kernel after each."""
        events = self._events
        blames: list[Blame] = []
        remaining = idle

        def gap_of(pieces: Intervals) -> Column:
            return np.searchsorted(idle.start, pieces.start, side="right") - 1

        def blame(cause: IdleCause, during: Intervals, culprits: Column | None = None) -> None:
            """Take the remaining time that lies in `during`, which has one interval for each of the `culprits`."""
            nonlocal remaining
            pieces = remaining.intersection(during)
            which = remaining.overlapping_pairs(during)[1]
            culprit = np.full(len(which), -1) if culprits is None else culprits[which]
            gaps = gap_of(pieces)
            blames.append(Blame(cause, pieces, culprit, thread[gaps], launcher[gaps]))
            remaining = remaining.without(during)

        blame(IdleCause.PROFILER, Intervals.of(events, profiler_work(events)))
        for loading_thread, loading in self._data_loading().items():
            # A thread that prefetches does not hold up another's launches.
            blame(IdleCause.DATA_LOADING, loading.intersection(idle.select(thread == loading_thread)))
        blame(IdleCause.SYNC, Intervals(events.start[self._waits], events.end[self._waits]), self._waits)
        blame(IdleCause.PYTHON, self._long_pauses(idle))
        blame(IdleCause.SYNC, self._lost_lead(idle), self._waits)
        gaps = gap_of(remaining)
        return [*blames, Blame(IdleCause.LAUNCH, remaining, launcher[gaps], thread[gaps], launcher[gaps])]

    def _data_loading(self) -> dict[int, Intervals]:
        """Return the time that each thread spent on fetching batches."""
        events = self._events
        labels = events.having_name(_LOADS_DATA.fullmatch, labels_in(events))
        frames = events.having_name(categories.is_loader_frame, np.flatnonzero(events.source == records.FRAME))
        groups = events.by_thread(self._feeding(np.concatenate((labels, frames))))
        return {int(events.thread[group[0]]): Intervals.of(events, group) for group in groups if len(group)}

    def _long_pauses(self, idle: Intervals) -> Intervals:
        """Return the long stretches in which no thread was inside an operator that launches a kernel."""
        events = self._events
        spans = self._attribution.outermost[self._launchers]
        spans = spans[spans >= 0]
        # A compiled region is Python that launches, and a stall in there is no operator's.
        spans = spans[~events.named(roles.is_region, spans)]
        launching = Intervals.of(events, np.concatenate((np.unique(spans), self._launchers, self._waits)))
        pauses = Intervals.between(min(idle.start[0], launching.start.min(initial=idle.start[0])), idle.end[-1])
        pauses = pauses.without(launching)
        usual = np.median(pauses.lengths) if len(pauses.start) else 0
        return pauses.select(pauses.lengths >= np.clip(_LONG_PAUSE * usual, *_LONG_PAUSE_RANGE_NS))

    def _lost_lead(self, idle: Intervals) -> Intervals:
        """Return, for each wait, the time after it until the device has idled for as long as the host was blocked."""
        start, end = self._events.start[self._waits], self._events.end[self._waits]
        next_start = np.append(start[1:], max(idle.end[-1], end.max(initial=0)))[: len(start)]
        blocked = (end - start) - idle.total_within(start, end)
        idle_until_next = idle.total_within(end, next_start)
        leads, lead = [], 0
        for gained, spent in zip(blocked.tolist(), idle_until_next.tolist(), strict=True):
            leads.append(lead + gained)
            lead = max(lead + gained - spent, 0)
        used_up = idle.time_when(idle.total_before(end) + np.array(leads, np.int64))
        return Intervals(end, np.clip(used_up, end, next_start))


class Culprits(NamedTuple):
    """Who caused some pieces of idle time. Each list has an item a piece."""

    ops: list[str | None]  # an operator, or else a label or a call of the runtime
    lines: list[str | None]  # the innermost Python function outside torch, as `train.py(12): step`


def name_culprits(events: Events, attribution: Attribution, blame: Blame) -> Culprits:
    """Return the operator and the line of source behind each piece of idle time."""
    culprit = blame.culprit
    is_known = culprit >= 0
    thread = np.where(is_known, events.thread[culprit], blame.thread)
    start = np.where(is_known, events.start[culprit], blame.time.start)
    end = np.where(is_known, events.end[culprit], blame.time.end)

    frames = np.flatnonzero(events.source == records.FRAME)
    frame = innermost(events, frames[~events.named(categories.is_loader_frame, frames)], thread, start, end)
    op = attribution.op_of(culprit)
    if blame.cause in (IdleCause.PYTHON, IdleCause.DATA_LOADING):
        labels = labels_in(events)
        candidates = labels[~events.named(is_step_label, labels)]
        if blame.cause == IdleCause.PYTHON:
            runtime_calls = np.flatnonzero(attribution.role == roles.LAUNCH)
            candidates = np.unique(np.concatenate((candidates, attribution.spans, runtime_calls)))
        culprit = innermost(events, candidates, thread, start, end)
        op = np.where(attribution.role[culprit] == roles.LAUNCH, -1, attribution.op_of(culprit))
    # Each piece is named after the first of these that it has: an operator, another event, or the next operator.
    names = [*attribution.ops, *events.names, *(f"before {name}" for name in attribution.ops), None]
    next_op = attribution.op_of(blame.next_launch)
    has_next = (next_op >= 0) & (frame < 0) & (blame.cause == IdleCause.PYTHON)
    numbers = [op, len(attribution.ops) + events.name[culprit], len(attribution.ops) + len(events.names) + next_op]
    named = np.select([op >= 0, culprit >= 0, has_next], numbers, -1)
    lines = [*events.names, None]
    return Culprits(
        [names[number] for number in named.tolist()],
        [lines[number] for number in np.where(frame >= 0, events.name[frame], -1).tolist()],
    )
