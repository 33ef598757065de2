"""Time against size: the fixed cost, the cost of an element, and the size at which the two are equal."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from benchmark.analysis.slices import round_ratios
from benchmark.analysis.stats import CONFIDENCE, t_quantile, tidy
from benchmark.measure.jobs import SideRecord
from benchmark.results.rows.overhead import Fit, Size

_LEAST_SIZES = 3
_REACH = 3  # the line ends at the first size that takes this many times as long as the smallest; caches bend it later


def fit_of(elements: Sequence[int], sides: Sequence[SideRecord], smallest_us: float) -> Fit | None:
    """`sides` are one call at each size, the smallest first, with which the others are paired."""
    records = [side.passes["forward"] for side in sides]
    kept = [number for number, record in enumerate(records) if record.failure is None]
    if len(kept) < _LEAST_SIZES or kept[0] != 0:
        return None
    ratios = [round_ratios(records[0].slices, records[number].slices).values() for number in kept]
    rounds = [[smallest_us * ratio for ratio in one] for one in zip(*ratios, strict=False)]
    found = fit([elements[number] for number in kept], rounds)
    for size, number in zip(found.sizes, kept, strict=False):
        size.call = str(sides[number].side.subject.calls[0])
    return found


def line(elements: Sequence[int], times: Sequence[float]) -> tuple[float, float]:
    """The intercept and slope with the least squared relative error; otherwise the largest size alone would count."""
    weights = [1 / max(time, 1e-9) ** 2 for time in times]
    x, y = statistics.fmean(elements, weights), statistics.fmean(times, weights)
    covariance = statistics.fmean([(n - x) * (t - y) for n, t in zip(elements, times, strict=True)], weights)
    slope = covariance / statistics.fmean([(n - x) ** 2 for n in elements], weights)
    return y - slope * x, slope


def fit(elements: Sequence[int], rounds: Sequence[Sequence[float]]) -> Fit:
    """`rounds` has each round's time at each size. A line for each round gives the intervals."""
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    end = next((n + 1 for n, time in enumerate(times) if time >= _REACH * times[0]), len(times))
    end = max(end, _LEAST_SIZES)
    elements, times = elements[:end], times[:end]
    fixed, slope = line(elements, times)
    lines = [line(elements, one[:end]) for one in rounds]
    slopes = _around(slope, [one[1] for one in lines])
    # Unless the work has overtaken the fixed cost at a measured size, the slope may be noise and the size a guess.
    overtakes = fixed > 0 and slope * max(elements) >= fixed
    is_growing = overtakes or (slope * max(elements) > fixed / 10 and slopes is not None and slopes[0] > 0)
    errors = [abs((fixed + slope * n) / max(t, 1e-9) - 1) for n, t in zip(elements, times, strict=True)]
    return Fit(
        fixed_us=tidy(fixed) if fixed > 0 else None,
        element_us=tidy(slope) if is_growing else None,
        element_interval_us=slopes if is_growing else None,
        crossover_elements=round(fixed / slope) if overtakes else None,
        worst_error=tidy(max(errors)),
        sizes=[Size(n, tidy(time)) for n, time in zip(elements, times, strict=True)],
    )


def _around(value: float, samples: Sequence[float]) -> tuple[float, float] | None:
    if len(samples) < 2:
        return None
    half = t_quantile(CONFIDENCE, len(samples) - 1) * statistics.stdev(samples) / math.sqrt(len(samples))
    return tidy(value - half), tidy(value + half)
