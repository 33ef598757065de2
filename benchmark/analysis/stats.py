"""Statistics, as pure functions of samples.

Times vary by factors, so everything is computed on logarithms. There a ratio is a difference, and twice as slow is as
far from 1 as twice as fast. An interval is Student's, taken back from logarithms:

    exp(centre ± t * standard error)

Outliers are common in timings, so the estimates of ratios are trimmed means.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from benchmark.analysis.noise import BETWEEN_LAYOUTS, LAYOUT_PRIOR_PAIRS

CONFIDENCE = 0.95
NORMAL_QUANTILE = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)  # standard errors in half an interval
_TINY = 1e-9  # stands for 0 in a logarithm
_MOST_HALF_WIDTH = 50  # of an interval of logarithms; it keeps the ends finite


class Estimate(NamedTuple):
    """A value with its confidence interval."""

    value: float
    interval: tuple[float, float] | None  # None: the spread is unknown


def percentile(values: Sequence[float], percent: float) -> float:
    """Return a percentile (0 to 100) of the values, interpolated linearly as in `numpy.percentile`."""
    ordered = sorted(values)
    position = (len(ordered) - 1) * percent / 100
    below = math.floor(position)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (ordered[above] - ordered[below]) * (position - below)


def tidy(value: float) -> float:
    """Round a value for saving, to six significant digits. That is more than any timing holds."""
    return float(f"{value:.6g}")


def tidy_interval(interval: tuple[float, float] | None) -> tuple[float, float] | None:
    """Round both ends of an interval for saving, if there is one."""
    if not interval:
        return None
    return tidy(interval[0]), tidy(interval[1])


def log(value: float) -> float:
    """Return the natural logarithm, which stays finite for 0. A time can be 0 on a coarse clock."""
    return math.log(max(value, _TINY))


def estimate(samples: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """Return the median of independent samples, with an interval if there are several.

    The interval is Student's for their geometric mean, widened where that is needed to hold the median.
    """
    middle = statistics.median(samples)
    if len(samples) < 2:
        return Estimate(middle, None)
    logs = [log(sample) for sample in samples]
    centre = statistics.fmean(logs)
    half_width = t_quantile(confidence, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    low, high = interval_around(centre, half_width)
    return Estimate(middle, (min(low, middle), max(high, middle)))


class LogRatio(NamedTuple):
    """The logarithm of a ratio, with its standard error if that is known."""

    centre: float
    error: float | None = None
    degrees_of_freedom: int = 1
    bias_bound: tuple[float, float] = (0.0, 0.0)  # how far below and above `centre` a known bias could put the truth

    @property
    def ratio(self) -> float:
        return math.exp(self.centre)

    def interval(self, confidence: float = CONFIDENCE) -> tuple[float, float] | None:
        """Return Student's interval for the ratio, widened by `bias_bound`, or None without a standard error."""
        if self.error is None:
            return None
        low, high = interval_around(self.centre, t_quantile(confidence, self.degrees_of_freedom) * self.error)
        return low * math.exp(-self.bias_bound[0]), high * math.exp(self.bias_bound[1])

    def p_value(self) -> float:
        """Return the two-sided p-value of the hypothesis that the ratio is 1, by Student's t-test.

        Only the part of the change that no known bias could explain counts.
        """
        if self.error is None:
            return 1.0
        bias_below, bias_above = self.bias_bound
        distance = max(abs(self.centre) - (bias_above if self.centre < 0 else bias_below), 0)
        if self.error == 0:
            return 0.0 if distance else 1.0
        angle = math.atan(distance / self.error / math.sqrt(self.degrees_of_freedom))
        return max(1 - _t_probability(angle, self.degrees_of_freedom), 0)


def paired_ratio(ratios: Sequence[float]) -> LogRatio:
    """Combine independent ratios, such as one for each round, into their trimmed geometric mean.

    An eighth is trimmed at each end, so that one disturbed round cannot hide a change. The standard error is Tukey and
    McLaughlin's, from the winsorised values.
    """
    logs = sorted(map(log, ratios))
    count = len(logs)
    if count < 2:
        return LogRatio(logs[0])
    trimmed = count // 8
    kept = logs[trimmed : count - trimmed]
    winsorised = [kept[0]] * trimmed + kept + [kept[-1]] * trimmed
    squares = statistics.variance(winsorised) * (count - 1)
    return LogRatio(statistics.fmean(kept), math.sqrt(squares / len(kept) / (len(kept) - 1)), len(kept) - 1)


def ratio_across_layouts(ratios: Sequence[float]) -> LogRatio:
    """Combine one ratio for each pair of interpreters, each of which lays its code out differently in memory.

    A fifth is trimmed at each end, since an unlucky layout is far off. A few pairs could agree by chance, so the usual
    spread between layouts enters the standard error as a prior.
    """
    logs = sorted(map(log, ratios))
    trimmed = len(logs) // 5
    kept = logs[trimmed : len(logs) - trimmed]
    centre = statistics.fmean(kept)
    winsorised = [kept[0]] * trimmed + kept + [kept[-1]] * trimmed
    mean = statistics.fmean(winsorised)
    squares = sum((value - mean) ** 2 for value in winsorised) + LAYOUT_PRIOR_PAIRS * BETWEEN_LAYOUTS**2
    degrees_of_freedom = len(kept) - 1 + LAYOUT_PRIOR_PAIRS
    error = math.sqrt(squares / degrees_of_freedom / len(kept)) if len(logs) > 1 else None
    return LogRatio(centre, error, degrees_of_freedom)


def bonferroni_confidence(count: int) -> float:
    """Return the confidence that each of `count` intervals needs, for all of them to hold together at CONFIDENCE."""
    return 1 - (1 - CONFIDENCE) / count if count > 1 else CONFIDENCE


def discovery_cutoff(p_values: Sequence[float], rate: float = 1 - CONFIDENCE) -> float:
    """Return the largest p-value that counts as a finding among these, or -1 if none does.

    This is Benjamini and Hochberg's procedure: on average, at most a share `rate` of the findings is false.
    """
    ranked = enumerate(sorted(p_values), 1)
    return max((p_value for rank, p_value in ranked if p_value <= rate * rank / len(p_values)), default=-1.0)


def interval_around(log_centre: float, log_half_width: float) -> tuple[float, float]:
    """Return the ends of an interval whose centre and half width are given as logarithms."""
    half_width = min(log_half_width, _MOST_HALF_WIDTH)
    return math.exp(log_centre - half_width), math.exp(log_centre + half_width)


@lru_cache(maxsize=512)
def t_quantile(confidence: float, degrees_of_freedom: int) -> float:
    """Return Student's two-sided critical value, such as 2.78 for 95% and 4 degrees of freedom.

    It is found by bisection. Importing SciPy for it would take longer than a small run's sampling.
    """
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        if _t_probability(angle, degrees_of_freedom) < confidence:
            low = angle
        else:
            high = angle
    return math.sqrt(degrees_of_freedom) * math.tan(angle)


def _t_probability(angle: float, degrees_of_freedom: int) -> float:
    """Return P(|t| < sqrt(degrees_of_freedom) * tan(angle)) for Student's t, as a finite series in the cosine."""
    parity = degrees_of_freedom % 2
    cosine = math.cos(angle)
    total = 0.0
    term = cosine if parity else 1.0
    for power in range(parity, degrees_of_freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    if parity:
        return 2 / math.pi * (angle + math.sin(angle) * total)
    return math.sin(angle) * total
