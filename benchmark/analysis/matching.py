"""The ratio of two runs that were not measured side by side, where one has no best times.

A shared machine changes speed, and operators feel that differently. So a slice is compared only with those of the
other run beside which the reference workload ran equally fast. Say that the slices of two runs are:

    reference workload    run A     run B
    20 µs (undisturbed)   100 µs    110 µs
    30 µs (shared core)   160 µs    176 µs

If A was mostly undisturbed and B was mostly not, their medians give 176 / 100. Matched slices give the true 1.1.
All times in this module are logarithms, so a ratio is a difference.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from benchmark.analysis import noise
from benchmark.analysis.slices import Sample
from benchmark.analysis.stats import CONFIDENCE, NORMAL_QUANTILE, LogRatio, log, t_quantile
from benchmark.base.vocabulary import Flag

_MEDIAN_PENALTY = 1.2  # a median's standard error over a mean's
_MOST_SLICES = 200  # of a run, since each is set against all of the other run's


class Spread(NamedTuple):
    """How uncertain the logarithm of one run's time is."""

    variance: float
    degrees_of_freedom: int


class SliceLike(Sample, Protocol):
    """A measured or saved slice, with the time of the reference workload beside it."""

    @property
    def reference_us(self) -> float: ...


class _LogSlice(NamedTuple):
    """A slice as the logarithms of its call's time and of the reference workload's."""

    round: int
    time: float
    reference: float


def spread_of_samples(samples: Sequence[float]) -> Spread | None:
    """Return the spread of the median of independent times, or None for a single one."""
    return _spread_of_median([log(sample) for sample in samples])


def spread_of_interval(low: float, high: float) -> Spread:
    """Return the spread behind an interval that opperf has saved without its samples.

    A case has at least three rounds and usually five. So the width is read as that of five, and trusted as that of
    three.
    """
    return Spread(((log(high) - log(low)) / 2 / t_quantile(CONFIDENCE, 4) * _MEDIAN_PENALTY) ** 2, 2)


def _spread_of_median(logs: Sequence[float]) -> Spread | None:
    """Return the spread of the values' median. Among five or more, the furthest counts as no further than the next."""
    if len(logs) < 2:
        return None
    middle = statistics.median(logs)
    distances = sorted(abs(value - middle) for value in logs)
    degrees_of_freedom = len(logs) - 1
    if len(logs) >= 5:
        distances[-1] = distances[-2]
        degrees_of_freedom -= 1
    variance = sum(distance**2 for distance in distances) / degrees_of_freedom * _MEDIAN_PENALTY**2 / len(logs)
    return Spread(variance, degrees_of_freedom)


def _spread_of_single_value(logs: Sequence[float]) -> Spread | None:
    """Return the spread that any one of these values has by itself."""
    spread = _spread_of_median(logs)
    if spread is None:
        return None
    return spread._replace(variance=spread.variance * len(logs))


def ratio_of_normal_intervals(centre: float, *intervals: tuple[float, float]) -> LogRatio:
    """Return a log ratio with the error of its sides' intervals, which already hold what differs between runs."""
    error = math.hypot(*((log(high) - log(low)) / 2 / NORMAL_QUANTILE for low, high in intervals))
    return LogRatio(centre, error, noise.DEGREES_OF_FREEDOM)


def unpaired_ratio(
    centre: float, a: Spread | None, b: Spread | None, between_runs: float = noise.BETWEEN_UNMATCHED_RUNS
) -> LogRatio:
    """Return the log ratio `centre` with the standard error of two independent runs, as in Welch's t-test.

    `between_runs` is the standard deviation of what differs between runs and does not show within one. The degrees of
    freedom are Welch and Satterthwaite's.
    """
    if a is None or b is None:
        return LogRatio(centre)
    variance = a.variance + b.variance + between_runs**2
    denominator = sum(spread.variance**2 / spread.degrees_of_freedom for spread in (a, b))
    degrees_of_freedom = variance**2 / denominator if denominator else math.inf
    return LogRatio(centre, math.sqrt(variance), int(min(degrees_of_freedom, noise.DEGREES_OF_FREEDOM)))


def ratio_from_slices(
    a: Sequence[SliceLike], b: Sequence[SliceLike], alike: bool, streams: bool = False
) -> tuple[LogRatio, Flag | None]:
    """Return B over A from the slices of two runs, and a flag if they could not be matched.

    Reference times count only if the machines are `alike`. `streams` says that the call's data does not fit a core's
    own cache.
    """
    run_a, run_b = _log_slices(a), _log_slices(b)
    if not alike:
        return _ratio_of_medians(run_a, run_b, noise.BETWEEN_UNMATCHED_RUNS), Flag.RAW
    between_runs = noise.BETWEEN_UNSURE_RUNS if streams else noise.BETWEEN_MATCHED_RUNS
    # Small changes of speed are the clock's, which everything feels in full unless it waits for memory.
    share_felt = 0.0 if streams else 1.0
    run_a, run_b = _scaled_by_reference(run_a, share_felt), _scaled_by_reference(run_b, share_felt)

    # Slow periods are each slow in their own way, so they count only if the runs have little else.
    limit = min(piece.reference for piece in (*run_a, *run_b)) + 2 * noise.EQUALLY_FAST
    used_a, used_b = ([piece for piece in run if piece.reference <= limit] for run in (run_a, run_b))
    if len(_round_medians(used_a)) < 2 or len(_round_medians(used_b)) < 2:
        used_a, used_b = run_a, run_b
        between_runs = noise.BETWEEN_UNSURE_RUNS

    by_round_of_b = _excess_over_matches(used_b, used_a)
    by_round_of_a = [-excess for excess in _excess_over_matches(used_a, used_b)]
    if by_round_of_b and by_round_of_a:
        spread_a = _spread_of_median(by_round_of_a) or _spread_of_single_value(_round_medians(run_a))
        spread_b = _spread_of_median(by_round_of_b) or _spread_of_single_value(_round_medians(run_b))
        return unpaired_ratio(statistics.median(by_round_of_b + by_round_of_a), spread_a, spread_b, between_runs), None

    # The machine never ran at one speed for both. The operator may have felt none of that, or more than the reference.
    drift = _median_reference(used_b) - _median_reference(used_a)
    scaled = _ratio_of_medians(run_a, run_b, between_runs)
    ends = [scaled.centre + (share_felt - share) * drift for share in (0, noise.MOST_SLOWDOWN_FELT)]
    return scaled._replace(bias_bound=(scaled.centre - min(ends), max(ends) - scaled.centre)), Flag.SCALED


def _log_slices(slices: Sequence[SliceLike]) -> list[_LogSlice]:
    """Return the slices as logarithms, thinned out evenly if there are too many."""
    return [
        _LogSlice(piece.round, log(piece.call_us), log(piece.reference_us))
        for piece in slices[:: len(slices) // _MOST_SLICES + 1]
    ]


def _scaled_by_reference(run: Sequence[_LogSlice], share_felt: float) -> list[_LogSlice]:
    """Return the slices with this share of the reference workload's slowdown taken out of their times."""
    return [piece._replace(time=piece.time - share_felt * piece.reference) for piece in run]


def _ratio_of_medians(run_a: Sequence[_LogSlice], run_b: Sequence[_LogSlice], between_runs: float) -> LogRatio:
    """Return B over A from the median round of each, without matching any slices."""
    times_a, times_b = _round_medians(run_a), _round_medians(run_b)
    centre = statistics.median(times_b) - statistics.median(times_a)
    return unpaired_ratio(centre, _spread_of_median(times_a), _spread_of_median(times_b), between_runs)


def _median_reference(run: Sequence[_LogSlice]) -> float:
    return statistics.median(piece.reference for piece in run)


def _round_medians(run: Sequence[_LogSlice]) -> list[float]:
    """Return the median time of each round."""
    rounds = defaultdict(list)
    for piece in run:
        rounds[piece.round].append(piece.time)
    return [statistics.median(times) for times in rounds.values()]


def _excess_over_matches(run: Sequence[_LogSlice], other_run: Sequence[_LogSlice]) -> list[float]:
    """Return, for each round of `run`, how much longer its slices took than their matches in `other_run`."""
    excesses = []
    for piece in run:
        matches = [other.time for other in other_run if abs(other.reference - piece.reference) <= noise.EQUALLY_FAST]
        if matches:
            excesses.append(piece._replace(time=piece.time - statistics.median(matches)))
    return _round_medians(excesses)
