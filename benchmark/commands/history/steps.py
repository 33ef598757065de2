"""The steps in one series of logarithms. A search proposes them, and those that noise could explain are taken out."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmark.analysis.stats import LogRatio

_PENALTY = 6  # variances for each step; it is low, so that every real one is proposed
SURE = 4  # standard errors
_RARE = 0.007
_MEDIAN_ERROR = 1.2  # over a mean's
_LEAST_AT_AN_END, _LEAST_BETWEEN = 2, 3  # runs of a level; fewer are bad nights
_DIFFERENCE_TO_DEVIATION = 1 / (0.6745 * math.sqrt(2))


class Level(NamedTuple):
    start: int
    stop: int
    value: float


class Rules(NamedTuple):
    least_change: float  # a logarithm
    least_noise: float  # a standard deviation
    is_exact: bool = False  # a single value is enough for a level at an end


def noise_of(values: Sequence[float]) -> float:
    """A standard deviation, from neighbours, so that neither a step nor a bad night adds much to it."""
    differences = [abs(after - before) for before, after in itertools.pairwise(values)]
    return statistics.median(differences) * _DIFFERENCE_TO_DEVIATION if len(differences) > 3 else 0.0


def running_median(values: Sequence[float], reach: int) -> list[float]:
    """Near the ends it takes as many values on both sides as there are."""
    reaches = (min(reach, place, len(values) - 1 - place) for place in range(len(values)))
    return [statistics.median(values[place - near : place + near + 1]) for place, near in enumerate(reaches)]


def levels_of(values: Sequence[float], rules: Rules) -> list[Level]:
    """Return the stretches in which the values stay level. An exact value that has just risen always starts one."""
    noise = max(noise_of(values), rules.least_noise)
    if rules.is_exact and len(values) > 2:
        earlier = _fitted_levels(values[:-1], noise, rules)
        latest = Level(len(values) - 1, len(values), values[-1])
        if latest.value > earlier[-1].value and _strength(values, earlier[-1], latest, noise, rules, earlier) >= 1:
            return [*earlier, latest]
    return _fitted_levels(values, noise, rules)


def _fitted_levels(values: Sequence[float], noise: float, rules: Rules) -> list[Level]:
    cuts = _proposed(values, noise) if max(values) - min(values) > rules.least_change else []
    while True:
        ends = [0, *cuts, len(values)]
        levels = [Level(start, stop, statistics.median(values[start:stop])) for start, stop in itertools.pairwise(ends)]
        on_the_way = list(_on_the_way(levels, noise, rules))
        if on_the_way and not rules.is_exact:  # too few times for a level of their own, so the step starts with them
            del cuts[on_the_way[0]]
            continue
        kept = [levels[place] for place in on_the_way]
        strengths = [_strength(values, *pair, noise, rules, kept) for pair in itertools.pairwise(levels)]
        if min(strengths, default=1) >= 1:
            return levels
        del cuts[strengths.index(min(strengths))]


def _on_the_way(levels: Sequence[Level], noise: float, rules: Rules) -> Iterator[int]:
    """Yield the places of short levels that have clearly begun the step to the next one."""
    for place, (before, level, after) in enumerate(zip(levels, levels[1:], levels[2:], strict=False), 1):
        begun, is_short = level.value - before.value, level.stop - level.start < _LEAST_BETWEEN - rules.is_exact
        is_clear = abs(begun) > max(rules.least_change, SURE * noise)
        is_clear &= rules.is_exact or before.stop - before.start > 1
        if is_short and is_clear and begun * (after.value - level.value) > 0:
            yield place


def _chance_of(values: Sequence[float], one: Level, other: Level) -> float:
    """That the shorter level is a streak of what the longer one does now and then. Some calls have two speeds."""
    short, long = sorted((one, other), key=lambda level: level.stop - level.start)
    nearer = [abs(value - short.value) < abs(value - long.value) for value in values[long.start : long.stop]]
    places = 1 if short.start == 0 or short.stop == len(values) else len(values)
    return places * statistics.fmean(nearer) ** (short.stop - short.start)


def _proposed(values: Sequence[float], noise: float) -> list[int]:
    return change_points(np.array(running_median(values, 1)) / noise, _PENALTY)


def change_points(signal: NDArray[np.float64], penalty: float) -> list[int]:
    """Return the cuts that minimise the squared error around each segment's mean, plus `penalty` for each cut.

    This is optimal partitioning (Jackson et al., 2005). The best cost of the first `stop` values is the least, over
    every `start`, of the best cost of the first `start` values plus that of the one segment from `start` to `stop`.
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
    cuts, start = [], best_starts[-1]
    while start > 0:
        cuts.append(start)
        start = best_starts[start]
    return cuts[::-1]


def change_between(values: Sequence[float], before: Level, after: Level, rules: Rules) -> LogRatio:
    return _change(before, after, max(noise_of(values), rules.least_noise))


def _change(before: Level, after: Level, noise: float) -> LogRatio:
    counts = [level.stop - level.start for level in (before, after)]
    error = noise * _MEDIAN_ERROR * math.sqrt(sum(1 / count for count in counts))
    return LogRatio(after.value - before.value, error, max(sum(counts) - 2, 8))


def _strength(
    values: Sequence[float], before: Level, after: Level, noise: float, rules: Rules, kept: Sequence[Level] = ()
) -> float:
    """Return how clear a step is; from 1 it counts. The `kept` levels count however short they are."""
    change = _change(before, after, noise)
    low, high = (sorted(values[one.start : one.stop]) for one in sorted((before, after), key=lambda one: one.value))
    gap = high[len(high) // 4] - low[-1 - len(low) // 4]  # nearly all of one level lies clear of the other
    strength = min(
        abs(change.centre) / max(rules.least_change, SURE * (change.error or 0)), 2 * gap / rules.least_change
    )
    for level in (before, after):
        is_at_an_end = level.start == 0 or level.stop == len(values)
        least = (_LEAST_AT_AN_END if is_at_an_end else _LEAST_BETWEEN) - rules.is_exact
        if level.stop - level.start < least and level not in kept:
            return min(strength, 1) * (1 - 1 / (2 + abs(change.centre) / noise))  # it joins the nearer neighbour
    return strength if rules.is_exact or _chance_of(values, before, after) < _RARE else min(strength, 0.99)
