"""Finds the steps in one series of logarithms.

The model is a series that is level between steps, with noise and now and then a bad night:

    1.00 1.01 1.40 0.99 1.00 | 1.20 1.21 1.19 1.20      one bad night, and one step

A penalised least-squares search proposes cuts generously. Then the weakest cut is removed, again and again, until every
step that is left is larger than the threshold, stands clear of the noise, and lies between levels that last.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmark.analysis.stats import LogRatio

LEAST_STANDARD_ERRORS = 4  # of a change that noise does not explain
_PENALTY = 6  # variances for each cut; it is low, so that every real step is proposed
_MOST_STREAK_CHANCE = 0.007  # a level that is likelier than this to be a lucky streak is none
_MEDIAN_ERROR = 1.2  # the standard error of a median, over that of a mean
_LEAST_RUNS_AT_AN_END = 2  # of the first or last level; fewer are bad nights
_LEAST_RUNS_BETWEEN = 3  # of any other level
# For normal noise, the standard deviation over the median absolute difference between neighbours.
_DIFFERENCE_TO_DEVIATION = 1 / (0.6745 * math.sqrt(2))


class Level(NamedTuple):
    """The stretch `values[start:stop]` of a series, with its median."""

    start: int
    stop: int
    value: float

    @property
    def length(self) -> int:
        return self.stop - self.start


class Sensitivity(NamedTuple):
    """How small a step may be, and how steady a series may be taken to be."""

    least_change: float  # a logarithm
    least_noise: float  # a standard deviation
    is_exact: bool = False  # the values are counts

    def least_runs(self, is_at_an_end: bool) -> int:
        """Return how many runs make a level. Counts need one fewer than times."""
        least = _LEAST_RUNS_AT_AN_END if is_at_an_end else _LEAST_RUNS_BETWEEN
        return least - 1 if self.is_exact else least


def noise_of(values: Sequence[float]) -> float:
    """Estimate the noise's standard deviation from neighbours, so that neither a step nor a bad night adds much."""
    differences = [abs(after - before) for before, after in itertools.pairwise(values)]
    return statistics.median(differences) * _DIFFERENCE_TO_DEVIATION if len(differences) > 3 else 0.0


def running_median(values: Sequence[float], reach: int) -> list[float]:
    """Return the median of each value and `reach` neighbours on each side. Near an end, both sides have fewer."""
    reaches = (min(reach, place, len(values) - 1 - place) for place in range(len(values)))
    return [statistics.median(values[place - near : place + near + 1]) for place, near in enumerate(reaches)]


def levels_of(values: Sequence[float], sensitivity: Sensitivity) -> list[Level]:
    """Return the stretches in which the values stay level. An exact value that has just risen always starts one."""
    noise = max(noise_of(values), sensitivity.least_noise)
    if sensitivity.is_exact and len(values) > 2:
        earlier = _fit_levels(values[:-1], noise, sensitivity)
        latest = Level(len(values) - 1, len(values), values[-1])
        has_risen = latest.value > earlier[-1].value
        if has_risen and _step_strength(values, earlier[-1], latest, noise, sensitivity, earlier) >= 1:
            return [*earlier, latest]
    return _fit_levels(values, noise, sensitivity)


def change_between(values: Sequence[float], before: Level, after: Level, sensitivity: Sensitivity) -> LogRatio:
    """Return the size of the step between two levels of a series, with its standard error."""
    return _change(before, after, max(noise_of(values), sensitivity.least_noise))


def change_points(signal: NDArray[np.float64], penalty: float) -> list[int]:
    """Return the cuts that minimise the squared error around each segment's mean, plus `penalty` for each cut.

    This is optimal partitioning. The best cost of the first `stop` values is the least, over every `start`, of the
    best cost of the first `start` values plus that of the one segment from `start` to `stop`.
    """
    signal = signal - signal.mean()  # or large values would cancel in the sums below
    sums = np.concatenate([[0], np.cumsum(signal)])
    squares = np.concatenate([[0], np.cumsum(signal**2)])
    best_costs = np.zeros(len(signal) + 1)
    best_starts = [0]  # of the last segment, for each `stop`
    for stop in range(1, len(signal) + 1):
        lengths = np.arange(stop, 0, -1)
        errors = squares[stop] - squares[:stop] - (sums[stop] - sums[:stop]) ** 2 / lengths
        costs = best_costs[:stop] + errors + penalty
        best_starts.append(int(costs.argmin()))
        best_costs[stop] = costs[best_starts[stop]]
    cuts = []
    start = best_starts[-1]
    while start > 0:
        cuts.append(start)
        start = best_starts[start]
    return cuts[::-1]


def _fit_levels(values: Sequence[float], noise: float, sensitivity: Sensitivity) -> list[Level]:
    """Propose cuts, and remove the weakest until all that are left count as steps."""
    cuts = []
    if max(values) - min(values) > sensitivity.least_change:
        cuts = change_points(np.array(running_median(values, 1)) / noise, _PENALTY)
    while True:
        ends = [0, *cuts, len(values)]
        levels = [Level(start, stop, statistics.median(values[start:stop])) for start, stop in itertools.pairwise(ends)]
        partial = list(_partial_steps(levels, noise, sensitivity))
        if partial and not sensitivity.is_exact:  # too few times for a level of their own, so the step starts with them
            del cuts[partial[0]]
            continue
        kept = [levels[place] for place in partial]
        strengths = [_step_strength(values, *pair, noise, sensitivity, kept) for pair in itertools.pairwise(levels)]
        if min(strengths, default=1) >= 1:
            return levels
        del cuts[strengths.index(min(strengths))]


def _partial_steps(levels: Sequence[Level], noise: float, sensitivity: Sensitivity) -> Iterator[int]:
    """Yield the places of short levels that have clearly begun the step to the next one, as in 1 1 1 1.5 2 2 2."""
    for place, (before, level, after) in enumerate(zip(levels, levels[1:], levels[2:], strict=False), 1):
        begun = level.value - before.value
        is_short = level.length < sensitivity.least_runs(is_at_an_end=False)
        is_clear = abs(begun) > max(sensitivity.least_change, LEAST_STANDARD_ERRORS * noise)
        has_baseline = sensitivity.is_exact or before.length > 1
        if is_short and is_clear and has_baseline and begun * (after.value - level.value) > 0:
            yield place


def _streak_chance(values: Sequence[float], before: Level, after: Level) -> float:
    """Return the chance that the shorter level is a streak of what the longer one does now and then.

    Some calls have two speeds.
    """
    short, long = sorted((before, after), key=lambda level: level.length)
    nearer = [abs(value - short.value) < abs(value - long.value) for value in values[long.start : long.stop]]
    places = 1 if short.start == 0 or short.stop == len(values) else len(values)
    return places * statistics.fmean(nearer) ** short.length


def _change(before: Level, after: Level, noise: float) -> LogRatio:
    """Return the difference of two levels' medians, with its standard error under this noise."""
    error = noise * _MEDIAN_ERROR * math.sqrt(1 / before.length + 1 / after.length)
    return LogRatio(after.value - before.value, error, max(before.length + after.length - 2, 8))


def _step_strength(
    values: Sequence[float], before: Level, after: Level, noise: float, sensitivity: Sensitivity, kept: Sequence[Level]
) -> float:
    """Return how clear a step is; from 1 it counts. The `kept` levels count however short they are."""
    change = _change(before, after, noise)
    lower, higher = sorted((before, after), key=lambda level: level.value)
    low = sorted(values[lower.start : lower.stop])
    high = sorted(values[higher.start : higher.stop])
    quartile_gap = high[len(high) // 4] - low[-1 - len(low) // 4]  # nearly all of one level lies clear of the other
    needed = max(sensitivity.least_change, LEAST_STANDARD_ERRORS * (change.error or 0))
    strength = min(abs(change.centre) / needed, 2 * quartile_gap / sensitivity.least_change)
    for level in (before, after):
        is_at_an_end = level.start == 0 or level.stop == len(values)
        if level.length < sensitivity.least_runs(is_at_an_end) and level not in kept:
            # Below 1, and lower for a smaller change, so that the short level joins the nearer of its neighbours.
            return min(strength, 1) * (1 - 1 / (2 + abs(change.centre) / noise))
    if sensitivity.is_exact or _streak_chance(values, before, after) < _MOST_STREAK_CHANCE:
        return strength
    return min(strength, 0.99)
