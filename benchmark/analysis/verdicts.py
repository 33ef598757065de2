"""From a ratio and its interval to a verdict."""

from __future__ import annotations

import math

from benchmark.base.errors import UsageError
from benchmark.base.vocabulary import Verdict

NO_INTERVAL = "no samples, or a single process, so no interval"

# An unsure ratio counts as noise around the threshold up to twice the threshold, and in any case up to this change.
_LEAST_NOISE = 0.1
_HIGHEST_NOISE = 2  # for the upper end of its interval, unless the threshold itself comes near


def noise_limit(threshold: float) -> float:
    """Return the highest ratio that is still noise around the threshold, and no suspect of a regression."""
    return 1 + max(2 * threshold, _LEAST_NOISE)


def is_plain_noise(ratio: float, interval: tuple[float, float], threshold: float) -> bool:
    """Return whether an unsure ratio is evidence enough against a serious regression."""
    return ratio <= noise_limit(threshold) and interval[1] <= max(_HIGHEST_NOISE, noise_limit(threshold) ** 2)


def verdict(ratio: float, interval: tuple[float, float] | None, threshold: float) -> Verdict:
    """The threshold is a factor both ways: at 10%, faster means below 1 / 1.1."""
    if interval is None:
        return Verdict.UNSURE
    (low, high), limit = interval, 1 + threshold
    if low > 1 and ratio > limit:
        return Verdict.SLOWER
    if high < 1 and ratio < 1 / limit:
        return Verdict.FASTER
    return Verdict.SAME if low >= 1 / limit and high <= limit else Verdict.UNSURE


def verdict_on_counts(a: float, b: float, threshold: float) -> Verdict:
    """Judge two exact amounts, either of which may be 0."""
    if a and b:
        return verdict(b / a, (b / a, b / a), threshold)
    return Verdict.SAME if a == b else Verdict.SLOWER if b else Verdict.FASTER


def read_threshold(given: str | float) -> float:
    """`5%` or `0.05`. A bare 5 could mean either 5% or 500%, so it is refused."""
    text = str(given).strip()
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value < (math.inf if text.endswith("%") else 1):
        raise UsageError(f"cannot read the threshold {text!r}; write a percentage such as 5%, or a fraction below 1")
    return value
