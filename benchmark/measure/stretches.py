"""Finds a pass's *stretch*: how many consecutive calls a slice needs, to hold a cost that only some calls pay.

A function may flush a buffer on every 500th call, or collect garbage at random. The fastest short slice would miss
that, and the mean of a long one would also hold the machine's own disturbances. So the calls are first timed one by
one, and only a call that has such a cost gets long slices.

A regular cost shows when the times are folded by its period: the same place is slow in every cycle, which no
disturbance of the machine is. Any slice of that many calls holds the cost exactly once. With a period of 4:

    10  10  90  10
    10  70  90  10      the 70 is a disturbance
    10  10  90  10
    --------------
    10  10  90  10      the least of each place: the stretch is 4, and a call costs 30 on average

A cost at random shows as spikes that weigh much in both halves of the series. A slice then needs many of them.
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

# The series of single calls
_SCANNED_CALLS = 4000  # four periods of a cost that recurs every thousand calls
SCANNING_SECONDS = 2.0  # for slower calls, the series ends after this long
_LONGER_SCAN = 4  # times as long, once a heavy call has been seen, until it is seen to recur
_LEAST_SCANNED_CALLS = 12  # a call that is too slow for this many is not scanned
_FIRST_SCANNED_CALLS = 16  # each further request doubles the series

# Regular costs
_LEAST_CYCLES = 3  # a period must fit the series this often
_LEAST_REGULAR_SHARE = 0.03  # of the usual call's time; a smaller cost is within any interval
_SHORT_PERIODS = range(2, 9)  # these are always tried
_SLOWEST_CALLS = 6  # the distances between them, and their divisors, are the candidates for a long period
_MANY_CYCLES = 12  # no disturbance meets the same place of a short period this often
_SLOW_IN_MANY_CYCLES = 1.25  # so a place that is this much slower in all of them is the call's own doing
_SLOW_IN_FEW_CYCLES = 2.2  # more than a slow period of the machine, which could meet the same place a few times

# Costs at random
_SPIKE_FACTOR = 4  # a spike is a call of this many times the median
_LEAST_RANDOM_SHARE = 0.1  # of the total time; interrupts take less
_SPIKES_PER_SLICE = 100  # their number then varies by a tenth
_LONGEST_SLICE_US = 1e6  # unless that would hold fewer than two spikes


class Scan(NamedTuple):
    """What a series of single calls has shown."""

    stretch: int = 1  # the calls that a slice must be a multiple of
    mean_us: float = 0.0  # of a call, with the rare costs


def scan(time_singly: Callable[[int], SingleTimes], call_us: float, seconds: float = SCANNING_SECONDS) -> Scan:
    """Time a long series of single calls of about `call_us` each, and find its stretch.

    `time_singly(calls)` times that many more calls, one by one.
    """
    usual_most_us = seconds * 1e6
    if call_us * _LEAST_SCANNED_CALLS > usual_most_us:
        return Scan()
    times_us: list[float] = []
    waited_us = 0.0
    for factor in (1, _LONGER_SCAN):
        most_calls, most_us = factor * _SCANNED_CALLS, factor * usual_most_us
        while len(times_us) < most_calls and (left_us := most_us - sum(times_us)) > 0:
            fitting = math.ceil(left_us / max(statistics.fmean(times_us or [call_us]), 1e-3))
            doubling = max(len(times_us), _FIRST_SCANNED_CALLS)
            more_us, waiting = time_singly(min(doubling, most_calls - len(times_us), fitting))
            times_us += more_us
            waited_us += waiting * sum(more_us)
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
        calls_per_spike = len(times_us) / len(spikes)
        affordable = _LONGEST_SLICE_US / statistics.fmean(times_us)
        return round(max(min(_SPIKES_PER_SLICE * calls_per_spike, affordable), 2 * calls_per_spike))
    return period


def _has_heavy_call(times_us: Sequence[float]) -> bool:
    """Return whether one call weighs so much in the series that it is worth seeing if it recurs."""
    usual_us, slowest_us = statistics.median(times_us), max(times_us)
    return slowest_us > _SPIKE_FACTOR * usual_us and slowest_us - usual_us > _LEAST_REGULAR_SHARE * sum(times_us)


def _regular_cost(times_us: Sequence[float]) -> tuple[int, float]:
    """Return the shortest period that explains the most, and what its slow places add to the mean call."""
    slowest = heapq.nlargest(_SLOWEST_CALLS, range(len(times_us)), key=times_us.__getitem__)
    distances = {abs(first - second) for first, second in itertools.combinations(slowest, 2)}
    divisors = {math.gcd(first, second) for first, second in itertools.combinations(distances, 2)}
    periods = [period for period in {*_SHORT_PERIODS, *distances, *divisors} if period * _LEAST_CYCLES <= len(times_us)]
    costs_us = {period: _folded_cost_us(times_us, period) for period in periods}
    most_us = max(costs_us.values(), default=0)
    if most_us <= _LEAST_REGULAR_SHARE * statistics.median_low(times_us):
        return 1, 0.0
    return min((period, cost_us) for period, cost_us in costs_us.items() if cost_us > 0.9 * most_us)


def _folded_cost_us(times_us: Sequence[float], period: int) -> float:
    """Return what the places that are slow in every cycle of this period add to the mean call."""
    least_by_place = [min(times_us[place::period]) for place in range(period)]
    has_many_cycles = len(times_us) >= _MANY_CYCLES * period and period in _SHORT_PERIODS
    factor = _SLOW_IN_MANY_CYCLES if has_many_cycles else _SLOW_IN_FEW_CYCLES
    usual_us = statistics.median_low(least_by_place)
    return sum(time_us - usual_us for time_us in least_by_place if time_us > factor * usual_us) / period


def _random_spikes(times_us: Sequence[float]) -> list[float]:
    """Return what each spike adds, or nothing unless they weigh much in both halves even without the largest."""
    usual_us = statistics.median(times_us)
    middle = len(times_us) // 2
    spikes = []
    for half in (times_us[:middle], times_us[middle:]):
        added = sorted(time_us - usual_us for time_us in half if time_us > _SPIKE_FACTOR * usual_us)
        if len(added) < 2 or sum(added[:-1]) < _LEAST_RANDOM_SHARE * (sum(half) - added[-1]):
            return []
        spikes += added
    return spikes
