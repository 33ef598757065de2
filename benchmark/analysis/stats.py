"""Statistics, as pure functions of samples. Times vary by factors, so intervals are computed on logarithms."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from benchmark.analysis.noise import BETWEEN_LAYOUTS, LAYOUT_PRIOR_PAIRS

CONFIDENCE = 0.95
_TINY = 1e-9


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # None: the spread is unknown


def percentile(values: Sequence[float], percent: float) -> float:
    ordered = sorted(values)
    position = (len(ordered) - 1) * percent / 100
    below = math.floor(position)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (ordered[above] - ordered[below]) * (position - below)


def tidy(value: float) -> float:
    """Six digits: more than any timing holds."""
    return float(f"{value:.6g}")


def tidy_interval(interval: tuple[float, float] | None) -> tuple[float, float] | None:
    return interval and (tidy(interval[0]), tidy(interval[1]))


def log(value: float) -> float:
    """A time can be 0 on a coarse clock."""
    return math.log(max(value, _TINY))


def estimate(samples: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """The median of independent samples, with Student's interval for their geometric mean, widened to hold it."""
    middle = statistics.median(samples)
    if len(samples) < 2:
        return Estimate(middle, None)
    logs = [log(sample) for sample in samples]
    centre = statistics.fmean(logs)
    half = t_quantile(confidence, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    low, high = interval_around(centre, half)
    return Estimate(middle, (min(low, middle), max(high, middle)))


class LogRatio(NamedTuple):
    """The logarithm of a ratio, with its standard error if that is known."""

    centre: float
    error: float | None = None
    degrees_of_freedom: int = 1
    bias_bound: tuple[float, float] = (0.0, 0.0)  # how far a known bias could have moved it down and up

    @property
    def ratio(self) -> float:
        return math.exp(self.centre)

    def interval(self, confidence: float = CONFIDENCE) -> tuple[float, float] | None:
        if self.error is None:
            return None
        low, high = interval_around(self.centre, t_quantile(confidence, self.degrees_of_freedom) * self.error)
        return low * math.exp(-self.bias_bound[0]), high * math.exp(self.bias_bound[1])

    def p_value(self) -> float:
        """Of there being no change."""
        distance = max(abs(self.centre) - self.bias_bound[self.centre < 0], 0)
        if not self.error:
            return float(self.error is None or not distance)
        return max(
            1 - _t_mass(math.atan(distance / self.error / math.sqrt(self.degrees_of_freedom)), self.degrees_of_freedom),
            0,
        )


def paired_ratio(ratios: Sequence[float]) -> LogRatio:
    """From independent ratios. An eighth is trimmed at each end, so that one disturbed round cannot hide a change.

    The standard error is Tukey and McLaughlin's, from the winsorised values.
    """
    logs, count = sorted(map(log, ratios)), len(ratios)
    cut = count // 8
    kept = logs[cut : count - cut]
    if count < 2:
        return LogRatio(logs[0])
    squares = statistics.variance([kept[0]] * cut + kept + [kept[-1]] * cut) * (count - 1)
    return LogRatio(statistics.fmean(kept), math.sqrt(squares / len(kept) / (len(kept) - 1)), len(kept) - 1)


def ratio_across_layouts(ratios: Sequence[float]) -> LogRatio:
    """From one ratio for each pair of interpreters. A few could agree by chance, so the usual spread counts too."""
    logs = sorted(map(log, ratios))
    if cut := len(logs) // 5:  # an unlucky layout is far off
        logs[:cut], logs[-cut:] = [logs[cut]] * cut, [logs[-cut - 1]] * cut
    kept, centre = len(logs) - 2 * cut, statistics.fmean(logs[cut : len(logs) - cut])
    squares = sum((value - statistics.fmean(logs)) ** 2 for value in logs) + LAYOUT_PRIOR_PAIRS * BETWEEN_LAYOUTS**2
    degrees_of_freedom = kept - 1 + LAYOUT_PRIOR_PAIRS
    return LogRatio(
        centre, math.sqrt(squares / degrees_of_freedom / kept) if len(logs) > 1 else None, degrees_of_freedom
    )


def bonferroni_confidence(count: int) -> float:
    """Bonferroni's confidence for each of so many intervals."""
    return 1 - (1 - CONFIDENCE) / count if count > 1 else CONFIDENCE


def discovery_cutoff(p_values: Sequence[float], rate: float = 1 - CONFIDENCE) -> float:
    """The largest p-value that counts as a finding when so many are tried (Benjamini and Hochberg), or -1."""
    ordered = enumerate(sorted(p_values), 1)
    return max((p for rank, p in ordered if p <= rate * rank / len(p_values)), default=-1.0)


def interval_around(log_centre: float, log_half: float) -> tuple[float, float]:
    half = min(log_half, 50)  # keeps the ends finite
    return math.exp(log_centre - half), math.exp(log_centre + half)


@lru_cache(maxsize=512)
def t_quantile(confidence: float, degrees_of_freedom: int) -> float:
    """Student's two-sided critical value. Importing SciPy for it would take longer than a small run's sampling."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _t_mass(angle, degrees_of_freedom) < confidence else (low, angle)
    return math.sqrt(degrees_of_freedom) * math.tan(angle)


def _t_mass(angle: float, degrees_of_freedom: int) -> float:
    """P(|t| < sqrt(freedom) tan(angle)), a finite series in the cosine."""
    odd, cosine = degrees_of_freedom % 2, math.cos(angle)
    total, term = 0.0, cosine if odd else 1.0
    for power in range(odd, degrees_of_freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total
