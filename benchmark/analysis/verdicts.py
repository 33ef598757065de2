"""Turns a ratio of B over A and its confidence interval into a verdict.

A change must be both real (its interval excludes 1) and large enough to matter (its ratio lies beyond the threshold).
`same` needs the whole interval within the threshold. Anything else is `unsure`. At a threshold of 3%:

    ratio   interval       verdict
    1.05    1.01 to 1.09   slower
    1.05    0.99 to 1.11   unsure: it may be no change
    1.02    1.01 to 1.03   same: real, but too small to matter
    1.00    0.95 to 1.05   unsure: a change could hide in it
"""

from __future__ import annotations

import math

from benchmark.base.errors import UsageError
from benchmark.base.vocabulary import Verdict

NO_INTERVAL = "there is no confidence interval, since that takes samples from at least two processes"

# An unsure ratio counts as noise around the threshold up to twice the threshold, and in any case up to this change.
_LEAST_NOISE = 0.1
# The upper end of its interval must stay below this ratio, unless the threshold itself comes near it.
_HIGHEST_NOISE = 2


def noise_limit(threshold: float) -> float:
    """Return the highest ratio that is still noise around the threshold, and no suspect of a regression."""
    return 1 + max(2 * threshold, _LEAST_NOISE)


def is_plain_noise(ratio: float, interval: tuple[float, float], threshold: float) -> bool:
    """Return whether an unsure ratio is evidence enough against a serious regression."""
    return ratio <= noise_limit(threshold) and interval[1] <= max(_HIGHEST_NOISE, noise_limit(threshold) ** 2)


def verdict(ratio: float, interval: tuple[float, float] | None, threshold: float) -> Verdict:
    """Return whether B is slower than A, faster or the same, or that the evidence leaves it unsure.

    The threshold is a factor both ways: at 10%, faster means below 1 / 1.1.
    """
    if interval is None:
        return Verdict.UNSURE
    low, high = interval
    limit = 1 + threshold
    if low > 1 and ratio > limit:
        return Verdict.SLOWER
    if high < 1 and ratio < 1 / limit:
        return Verdict.FASTER
    return Verdict.SAME if low >= 1 / limit and high <= limit else Verdict.UNSURE


def verdict_on_counts(a: float, b: float, threshold: float) -> Verdict:
    """Return the verdict on two exact amounts, such as bytes or instructions. Either may be 0."""
    if a and b:
        return verdict(b / a, (b / a, b / a), threshold)
    if a == b:
        return Verdict.SAME
    return Verdict.SLOWER if b else Verdict.FASTER


def read_threshold(given: str | float) -> float:
    """Return the fraction that `5%` or `0.05` stands for. A bare 5 could mean 5% or 500%, so it is refused."""
    text = str(given).strip()
    is_percentage = text.endswith("%")
    try:
        value = float(text.removesuffix("%")) / (100 if is_percentage else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value < (math.inf if is_percentage else 1):
        raise UsageError(f"cannot read the threshold {text!r}; write a percentage such as 5%, or a fraction below 1")
    return value
