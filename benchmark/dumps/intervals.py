"""Sets of time, and the search for the event that surrounds a moment. Both work on whole columns at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from benchmark.dumps.events import Column, Events

_FOREVER = np.iinfo(np.int64).max // 2


class Intervals(NamedTuple):
    """A set of time in ns, as intervals that are in order and do not overlap."""

    start: Column
    end: Column

    @classmethod
    def covering(cls, start: Column, end: Column) -> Intervals:
        """Return the union of intervals that may overlap, and come in any order."""
        order = np.argsort(start, kind="stable")
        order = order[end[order] > start[order]]
        start, reach = start[order], np.maximum.accumulate(end[order])
        is_first = np.append(True, start[1:] > reach[:-1])[: len(start)]
        return cls(start[is_first], reach[np.roll(is_first, -1)])

    @classmethod
    def of(cls, events: Events, which: Column) -> Intervals:
        """Return the time during which any of these events ran."""
        return cls.covering(events.start[which], events.end[which])

    @classmethod
    def between(cls, start: int, end: int) -> Intervals:
        return cls.covering(np.array([start], np.int64), np.array([end], np.int64))

    @property
    def lengths(self) -> Column:
        return self.end - self.start

    @property
    def total(self) -> int:
        return int(self.lengths.sum())

    def select(self, which: Column) -> Intervals:
        return Intervals(self.start[which], self.end[which])

    def intersection(self, other: Intervals) -> Intervals:
        own, others = self.overlapping_pairs(other)
        return Intervals(np.maximum(self.start[own], other.start[others]), np.minimum(self.end[own], other.end[others]))

    def without(self, other: Intervals) -> Intervals:
        return self.intersection(Intervals(np.append(-_FOREVER, other.end), np.append(other.start, _FOREVER)))

    def overlapping_pairs(self, other: Intervals) -> tuple[Column, Column]:
        """Return the positions, in this set and in the other, of every two intervals that share some time."""
        first = np.searchsorted(other.end, self.start, side="right")
        counts = np.maximum(np.searchsorted(other.start, self.end) - first, 0)
        own = np.repeat(np.arange(len(counts)), counts)
        others = np.arange(len(own)) - np.repeat(np.cumsum(counts) - counts - first, counts)
        shares = np.minimum(self.end[own], other.end[others]) > np.maximum(self.start[own], other.start[others])
        return own[shares], others[shares]

    def total_before(self, times: Column) -> Column:
        """Return how much of the set lies before each of the times."""
        if not len(self.start):
            return np.zeros(len(times), np.int64)
        begun = np.searchsorted(self.start, times)
        unfinished = np.where(begun > 0, np.maximum(self.end[begun - 1] - times, 0), 0)
        return np.append(0, np.cumsum(self.lengths))[begun] - unfinished

    def total_within(self, start: Column, end: Column) -> Column:
        return self.total_before(end) - self.total_before(start)

    def time_when(self, totals: Column) -> Column:
        """Return the first moment before which so much of the set lies. It undoes `total_before`."""
        passed = np.cumsum(self.lengths)
        place = np.minimum(np.searchsorted(passed, totals), len(passed) - 1)
        return self.end[place] - np.maximum(passed[place] - totals, 0)


def innermost(events: Events, candidates: Column, threads: Column, start: Column, end: Column) -> Column:
    """Return the innermost candidate that covers half or more of each stretch of time on its thread, or -1.

    The candidates of a thread must nest, as calls do.
    """
    result = np.full(len(start), -1)
    if not len(candidates) or not len(start):
        return result
    by_thread = np.argsort(threads, kind="stable")
    sorted_threads = threads[by_thread]
    for on_thread in events.by_thread(candidates):
        thread = events.thread[on_thread[0]]
        asked = by_thread[np.searchsorted(sorted_threads, thread) : np.searchsorted(sorted_threads, thread, "right")]
        if len(asked):
            ordered = events.in_time_order(on_thread)
            place = _innermost_places(events.start[ordered], events.end[ordered], start[asked], end[asked])
            result[asked] = np.where(place >= 0, ordered[place], -1)
    return result


def surrounding(events: Events, candidates: Column, inner: Column) -> Column:
    """Return the innermost candidate around each inner event, on the same thread, or -1."""
    return innermost(events, candidates, events.thread[inner], events.start[inner], events.end[inner])


def _innermost_places(starts: Column, ends: Column, start: Column, end: Column) -> Column:
    """Begin at the last call that starts before each stretch's middle, and climb to its callers until one covers it."""
    parent = _parents(ends)
    place = np.searchsorted(starts, start + (end - start) // 2, side="right") - 1
    climbing = np.flatnonzero(place >= 0)
    while len(climbing):
        at = place[climbing]
        shared = np.minimum(ends[at], end[climbing]) - np.maximum(starts[at], start[climbing])
        climbing = climbing[2 * shared < end[climbing] - start[climbing]]
        place[climbing] = parent[place[climbing]]
        climbing = climbing[place[climbing] >= 0]
    return place


def _parents(ends: Column) -> Column:
    """Return the position of each call's caller, or -1: the nearest earlier call that does not end before it."""
    parent = np.arange(len(ends)) - 1
    searching = np.arange(1, len(ends))
    while len(searching):
        searching = searching[ends[parent[searching]] < ends[searching]]
        parent[searching] = parent[parent[searching]]
        searching = searching[parent[searching] >= 0]
    return parent
