"""Finds how many consecutive calls a slice needs, if it is to hold a cost that only some calls pay.

A function may flush a buffer on every 500th call, or collect garbage at random. The quickest short slice would miss
that, and the mean of a long one would also hold the machine's own disturbances. So the calls are first timed one by
one, and only a call that has such a cost gets long slices.

A regular cost shows when the times are folded by its period: the same place is slow in every lap, which no disturbance
of the machine is. Any slice of that many calls holds the cost exactly once. A cost at random shows as spikes that weigh
much in both halves of the series. A slice then needs many of them.
"""

from __future__ import annotations

import heapq
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmark.analysis.noise import CONTENDED
from benchmark.process.messages import SingleTimes

_SCANNED_CALLS = 4000  # four periods of a cost that recurs every thousand calls
SCANNING_SECONDS = 2.0
_LONGER_SCAN = 4  # times as long, once a heavy call has been seen, until it is seen to recur
_LEAST_SCANNED_CALLS = 12
_FIRST_SCANNED_CALLS = 16  # each further request doubles the series

_LEAST_LAPS = 3
_LEAST_REGULAR_SHARE = 0.03  # of the usual call's time; a smaller cost is within any interval
_SHORT_PERIODS = range(2, 9)
_SLOW_IN_MANY_LAPS, _MANY_LAPS = 1.25, 12  # a place that is this much slower in so many laps is the call's own doing
_SLOW_IN_FEW_LAPS = 2.2  # more than a slow spell, which could meet the same place a few times
_SLOWEST_CALLS = 6  # the distances between them, and their divisors, are the candidates for a long period
_SPIKE = 4  # times the median
_LEAST_RANDOM_SHARE = 0.1  # of the total; interrupts take less
_SPIKES_IN_A_SLICE = 100  # their number then varies by a tenth
_LONGEST_SLICE_US = 1e6


class Scan(NamedTuple):
    stretch: int = 1  # the calls that a slice must be a multiple of
    mean_us: float = 0.0


def scan(time_singly: Callable[[int], SingleTimes], call_us: float, seconds: float = SCANNING_SECONDS) -> Scan:
    """Time a long series of single calls of about `call_us` each, and find its stretch."""
    most_us = seconds * 1e6
    if call_us * _LEAST_SCANNED_CALLS > most_us:
        return Scan()
    times_us: list[float] = []
    waited_us = 0.0
    for factor in (1, _LONGER_SCAN):
        while len(times_us) < factor * _SCANNED_CALLS and (left_us := factor * most_us - sum(times_us)) > 0:
            fitting = math.ceil(left_us / max(statistics.fmean(times_us or [call_us]), 1e-3))
            doubled = max(len(times_us), _FIRST_SCANNED_CALLS)
            more_us, waiting = time_singly(min(doubled, factor * _SCANNED_CALLS - len(times_us), fitting))
            times_us, waited_us = times_us + more_us, waited_us + waiting * sum(more_us)
        stretch = find_stretch(times_us, is_undisturbed=waited_us <= CONTENDED / 4 * sum(times_us))
        if stretch > 1 or not _has_heavy_call(times_us):
            break
    return Scan(stretch, statistics.fmean(times_us))


def find_stretch(times_us: Sequence[float], is_undisturbed: bool = True) -> int:
    """Return the number of calls that a slice must be a multiple of, or 1 if all calls cost about the same.

    Spikes at random count only if the series `is_undisturbed` by other work, which would look the same.
    """
    period, regular_us = _regular_cost(times_us)
    if is_undisturbed and (spikes := _random_spikes(times_us)) and sum(spikes) / len(times_us) > 2 * regular_us:
        gap = len(times_us) / len(spikes)
        return round(max(min(_SPIKES_IN_A_SLICE * gap, _LONGEST_SLICE_US / statistics.fmean(times_us)), 2 * gap))
    return period


def _has_heavy_call(times_us: Sequence[float]) -> bool:
    """Return whether one call weighs so much in the series that it is worth seeing if it recurs."""
    usual_us, slowest_us = statistics.median(times_us), max(times_us)
    return slowest_us > _SPIKE * usual_us and slowest_us - usual_us > _LEAST_REGULAR_SHARE * sum(times_us)


def _regular_cost(times_us: Sequence[float]) -> tuple[int, float]:
    """Return the shortest period that explains the most, and what its slow places add to the mean call."""
    slowest = heapq.nlargest(_SLOWEST_CALLS, range(len(times_us)), key=times_us.__getitem__)
    distances = {abs(first - second) for first, second in itertools.combinations(slowest, 2)}
    periods = {*_SHORT_PERIODS, *distances, *itertools.starmap(math.gcd, itertools.combinations(distances, 2))}
    costs = {period: _folded_cost_us(times_us, period) for period in periods if period * _LEAST_LAPS <= len(times_us)}
    most_us = max(costs.values(), default=0)
    if most_us <= _LEAST_REGULAR_SHARE * statistics.median_low(times_us):
        return 1, 0.0
    return min((period, cost_us) for period, cost_us in costs.items() if cost_us > 0.9 * most_us)


def _folded_cost_us(times_us: Sequence[float], period: int) -> float:
    least_by_place = [min(times_us[place::period]) for place in range(period)]
    factor = (
        _SLOW_IN_MANY_LAPS if len(times_us) >= _MANY_LAPS * period and period in _SHORT_PERIODS else _SLOW_IN_FEW_LAPS
    )
    usual_us = statistics.median_low(least_by_place)
    return sum(time_us - usual_us for time_us in least_by_place if time_us > factor * usual_us) / period


def _random_spikes(times_us: Sequence[float]) -> list[float]:
    """Return what each spike adds, or nothing unless they weigh much in both halves even without the largest."""
    usual_us, middle = statistics.median(times_us), len(times_us) // 2
    spikes = []
    for half in (times_us[:middle], times_us[middle:]):
        added = sorted(time_us - usual_us for time_us in half if time_us > _SPIKE * usual_us)
        if len(added) < 2 or sum(added[:-1]) < _LEAST_RANDOM_SHARE * (sum(half) - added[-1]):
            return []
        spikes += added
    return spikes
