"""Fits a call's time against its size: time = fixed cost + cost of an element * elements.

With a fixed cost of 1 µs and 0.25 ns an element, the work overtakes the overhead at 4,000 elements: the crossover.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from benchmark.analysis.slices import round_ratios
from benchmark.analysis.stats import CONFIDENCE, t_quantile, tidy
from benchmark.measure.jobs import SideRecord
from benchmark.results.rows.overhead import Fit, Size

_LEAST_SIZES = 3  # a line fits any two
_REACH = 3  # the line ends at the first size that takes this many times as long as the smallest; caches bend it later


def fit_of(elements: Sequence[int], sides: Sequence[SideRecord], smallest_us: float) -> Fit | None:
    """Return the fit of one call that was measured at several sizes, or None if too few of them ran.

    `sides` has the smallest size first. The others are paired with it, and scaled so that it takes `smallest_us`.
    """
    records = [side.passes["forward"] for side in sides]
    kept = [number for number, record in enumerate(records) if record.failure is None]
    if len(kept) < _LEAST_SIZES or kept[0] != 0:
        return None
    ratios = [round_ratios(records[0].slices, records[number].slices).values() for number in kept]
    rounds = [
        [smallest_us * ratio for ratio in round_ratios_by_size] for round_ratios_by_size in zip(*ratios, strict=False)
    ]
    fitted = fit([elements[number] for number in kept], rounds)
    for size, number in zip(fitted.sizes, kept, strict=False):
        size.call = str(sides[number].side.subject.calls[0])
    return fitted


def line(elements: Sequence[int], times: Sequence[float]) -> tuple[float, float]:
    """Return the intercept and slope of least squared relative error.

    By absolute error, only the largest size counts.
    """
    weights = [1 / max(time, 1e-9) ** 2 for time in times]
    x, y = statistics.fmean(elements, weights), statistics.fmean(times, weights)
    covariance = statistics.fmean([(n - x) * (t - y) for n, t in zip(elements, times, strict=True)], weights)
    slope = covariance / statistics.fmean([(n - x) ** 2 for n in elements], weights)
    return y - slope * x, slope


def fit(elements: Sequence[int], rounds: Sequence[Sequence[float]]) -> Fit:
    """Fit a line to the median times. `rounds` has each round's time at each size; their lines give the interval."""
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    end = next((n + 1 for n, time in enumerate(times) if time >= _REACH * times[0]), len(times))
    end = max(end, _LEAST_SIZES)
    elements, times = elements[:end], times[:end]
    fixed, slope = line(elements, times)
    lines = [line(elements, round_times[:end]) for round_times in rounds]
    slopes = _interval_around(slope, [round_slope for _, round_slope in lines])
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


def _interval_around(value: float, samples: Sequence[float]) -> tuple[float, float] | None:
    """Return a confidence interval around a value, as wide as that of the samples' mean, or None for one sample."""
    if len(samples) < 2:
        return None
    half = t_quantile(CONFIDENCE, len(samples) - 1) * statistics.stdev(samples) / math.sqrt(len(samples))
    return tidy(value - half), tidy(value + half)
