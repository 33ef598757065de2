"""The ratio of two runs that were not measured side by side, where one has no best times.

A shared machine changes speed, and operators feel that differently. So a slice is compared only with those of the
other run beside which the reference workload ran equally fast.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from benchmark.analysis import noise
from benchmark.analysis.slices import Sample
from benchmark.analysis.stats import CONFIDENCE, LogRatio, log, t_quantile
from benchmark.base.vocabulary import Flag

_MEDIAN_PENALTY = 1.2  # a median's standard error over a mean's
_MOST_SLICES = 200


class Spread(NamedTuple):
    """Of the logarithm of one run's time."""

    variance: float
    degrees_of_freedom: int


class SliceLike(Sample, Protocol):
    @property
    def reference_us(self) -> float: ...


class _Point(NamedTuple):
    round: int
    time: float
    reference: float


def spread_of_samples(samples: Sequence[float]) -> Spread | None:
    return _spread([log(sample) for sample in samples])


def spread_of_interval(low: float, high: float) -> Spread:
    """For an interval of ours whose samples are gone. A case has at least three rounds and usually five."""
    return Spread(((log(high) - log(low)) / 2 / t_quantile(CONFIDENCE, 4) * _MEDIAN_PENALTY) ** 2, 2)


def _spread(logs: Sequence[float]) -> Spread | None:
    """Of their median. From five on, the one furthest from it counts as no further than the next."""
    if len(logs) < 2:
        return None
    middle = statistics.median(logs)
    distances = sorted(abs(value - middle) for value in logs)
    degrees_of_freedom = len(logs) - 1
    if len(logs) >= 5:
        distances[-1], degrees_of_freedom = distances[-2], degrees_of_freedom - 1
    return Spread(
        sum(distance**2 for distance in distances) / degrees_of_freedom * _MEDIAN_PENALTY**2 / len(logs),
        degrees_of_freedom,
    )


def unpaired_ratio(
    centre: float, a: Spread | None, b: Spread | None, between: float = noise.BETWEEN_UNMATCHED_RUNS
) -> LogRatio:
    """With Welch and Satterthwaite's degrees of freedom."""
    if a is None or b is None:
        return LogRatio(centre)
    variance = a.variance + b.variance + between**2
    doubt = sum(spread.variance**2 / spread.degrees_of_freedom for spread in (a, b))
    return LogRatio(
        centre, math.sqrt(variance), int(min(variance**2 / doubt if doubt else math.inf, noise.DEGREES_OF_FREEDOM))
    )


def ratio_from_slices(
    a: Sequence[SliceLike], b: Sequence[SliceLike], alike: bool, streams: bool = False
) -> tuple[LogRatio, Flag | None]:
    """B over A, and a flag if slices could not be matched. Reference times count only if machines are `alike`."""
    ours, theirs = _points(a), _points(b)
    between = noise.BETWEEN_UNSURE_RUNS if streams else noise.BETWEEN_MATCHED_RUNS
    if not alike:
        times_a, times_b = _by_round(ours), _by_round(theirs)
        centre = statistics.median(times_b) - statistics.median(times_a)
        return unpaired_ratio(centre, _spread(times_a), _spread(times_b)), Flag.RAW
    # Small changes of speed are the clock's, which everything feels in full unless it waits for memory.
    felt = 0.0 if streams else 1.0
    ours, theirs = ([p._replace(time=p.time - felt * p.reference) for p in run] for run in (ours, theirs))
    times_a, times_b = _by_round(ours), _by_round(theirs)
    # Slow spells are each slow in their own way, so they count only if the runs have little else.
    limit = min(point.reference for point in (*ours, *theirs)) + 2 * noise.EQUALLY_FAST
    fast = [[point for point in run if point.reference <= limit] for run in (ours, theirs)]
    if all(len(_by_round(run)) >= 2 for run in fast):
        ours, theirs = fast
    else:
        between = noise.BETWEEN_UNSURE_RUNS
    forth, back = _matched(theirs, ours), [-value for value in _matched(ours, theirs)]
    if forth and back:
        spreads = _spread(back) or _of_one(times_a), _spread(forth) or _of_one(times_b)
        return unpaired_ratio(statistics.median(forth + back), *spreads, between), None
    # The machine never ran at one speed for both. The operator may have felt none of that, or more than the reference.
    drift = statistics.median(p.reference for p in theirs) - statistics.median(p.reference for p in ours)
    centre = statistics.median(times_b) - statistics.median(times_a)
    ends = [centre + (felt - share) * drift for share in (0, noise.MOST_SLOWDOWN_FELT)]
    scaled = unpaired_ratio(centre, _spread(times_a), _spread(times_b), between)
    return scaled._replace(bias_bound=(centre - min(ends), max(ends) - centre)), Flag.SCALED


def _of_one(logs: Sequence[float]) -> Spread | None:
    """The spread of a single one of these."""
    spread = _spread(logs)
    return spread and spread._replace(variance=spread.variance * len(logs))


def _points(slices: Sequence[SliceLike]) -> list[_Point]:
    return [
        _Point(piece.round, log(piece.call_us), log(piece.reference_us))
        for piece in slices[:: len(slices) // _MOST_SLICES + 1]
    ]


def _by_round(points: Sequence[_Point]) -> list[float]:
    rounds = defaultdict(list)
    for point in points:
        rounds[point.round].append(point.time)
    return [statistics.median(times) for times in rounds.values()]


def _matched(points: Sequence[_Point], others: Sequence[_Point]) -> list[float]:
    """For each round of `points`, how much longer its slices took than their matches in `others`."""
    differences = []
    for point in points:
        matches = [other.time for other in others if abs(other.reference - point.reference) <= noise.EQUALLY_FAST]
        if matches:
            differences.append(point._replace(time=point.time - statistics.median(matches)))
    return _by_round(differences)
