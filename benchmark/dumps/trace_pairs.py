"""Joins the events that a trace writes in halves: a begin and its end, and the two ends of an arrow."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np

from benchmark.base.units import plural
from benchmark.dumps.events import Events
from benchmark.dumps.nesting import outermost_of
from benchmark.dumps.records import DROPPED, KERNEL

# Until it is joined, a half has one of these for its end.
BEGIN, END, ARRIVAL = (np.iinfo(np.int64).min + number for number in (1, 2, 3))

_Half = tuple[int, int, bool, int]  # event, time, whether it is a begin, name (-1 for none)


def pair_up(events: Events) -> None:
    """Give each begin event the time of its end event, and drop the ends. Warn of halves that are left over."""
    halves = np.flatnonzero((events.end == BEGIN) | (events.end == END))
    if not len(halves):
        return
    begins = halves[events.end[halves] == BEGIN]
    ends = halves[events.end[halves] == END]
    named = np.array([number if name else -1 for number, name in enumerate(events.names)])
    paired = 0
    for members in events.by_thread(halves):
        columns = members, events.start[members], events.end[members] == BEGIN, named[events.name[members]]
        written: list[_Half] = list(zip(*(column.tolist() for column in columns), strict=True))
        # Only the order in the file can decide between equal times, so it counts for as long as it makes sense.
        pairs = _pairs(written)
        if 2 * len(pairs) < len(written):
            pairs = _pairs(_by_time(written))
        opened, closed = np.array(pairs, np.int64).reshape(-1, 2).T
        events.end[opened] = events.start[closed]
        paired += 2 * len(pairs)
    unused = np.concatenate((ends, begins[events.end[begins] == BEGIN]))
    events.source[unused], events.end[unused] = DROPPED, events.start[unused]
    if alone := len(halves) - paired:
        events.warnings.append(f"{plural(alone, 'begin or end event')} had no other half and went uncounted")


def _pairs(halves: Iterable[_Half]) -> list[tuple[int, int]]:
    """Return (begin, end) pairs of events.

    An end closes the latest open begin of its name, or of any if it has none.
    """
    pairs = []
    stack: list[_Half] = []
    open_by_name: dict[int, list[_Half]] = {}
    closed: set[int] = set()
    for half in halves:
        event, time, is_begin, name = half
        if is_begin:
            stack.append(half)
            open_by_name.setdefault(name, []).append(half)
            continue
        candidates = stack if name < 0 else open_by_name.get(name, [])
        while candidates and candidates[-1][0] in closed:
            candidates.pop()
        if candidates and candidates[-1][1] <= time:
            closed.add(candidates[-1][0])
            pairs.append((candidates.pop()[0], event))
    return pairs


def _by_time(halves: list[_Half]) -> Iterable[_Half]:
    """Yield the halves by time. At equal times come the ends of what is open, then begins, then the ends of those."""
    depth: dict[int, int] = {}
    for _, group in itertools.groupby(sorted(halves, key=lambda half: half[1:3]), key=lambda half: half[1]):
        late = []
        for half in group:
            is_begin, name = half[2:]
            if not is_begin and depth.get(name, 0) <= 0:
                late.append(half)
                continue
            for key in {name, -1}:
                depth[key] = depth.get(key, 0) + (1 if is_begin else -1)
            yield half
        for half in late:
            for key in {half[3], -1}:
                depth[key] = max(depth.get(key, 0) - 1, 0)
            yield half


def keep_outermost_as_kernels(events: Events, on_device: list[bool]) -> None:
    """Make kernels of the outermost events on the marked threads, and drop the others.

    The older autograd profiler timed every operator on the device too, nested ones included.
    """
    is_span = (events.source != DROPPED) & (events.end != ARRIVAL)
    spans = np.flatnonzero(np.array(on_device)[events.thread] & is_span)
    events.source[spans] = DROPPED
    events.source[outermost_of(events, spans)] = KERNEL


def follow_arrows(events: Events) -> None:
    """Give each kernel that has no ids those of the arrow which arrives at its start, and drop the arrivals."""
    arrivals = np.flatnonzero(events.end == ARRIVAL)
    if not len(arrivals):
        return
    events.source[arrivals] = DROPPED
    events.end[arrivals] = events.start[arrivals]
    kernels = np.flatnonzero((events.source == KERNEL) & (events.correlation == 0) & (events.external == 0))

    def places(which: np.ndarray) -> Iterable[tuple[int, int]]:
        return zip(events.thread[which].tolist(), events.start[which].tolist(), strict=True)

    for ids in (events.correlation, events.external):
        carrying = arrivals[ids[arrivals] != 0]
        arrived = dict(zip(places(carrying), ids[carrying].tolist(), strict=True))
        ids[kernels] = [arrived.get(place, 0) for place in places(kernels)]
