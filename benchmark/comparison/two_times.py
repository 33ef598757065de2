"""The verdict on an accelerator, where a call has two times: that of its kernels, and the elapsed one.

A program that keeps the device busy pays the first, and one that waits for each result the second. Either can hide a
regression of the other, so both are judged, and the less favourable one gives the verdict.
"""

from __future__ import annotations

from typing import NamedTuple

from benchmark.analysis.metrics import OP
from benchmark.base.vocabulary import CHANGES, Verdict


class JudgedTime(NamedTuple):
    """The verdict and ratio by one of an accelerator's two times. As text, it is a clause for a reason."""

    metric: str
    verdict: Verdict
    ratio: float | None

    def __str__(self) -> str:
        name = "the kernels' time" if self.metric == OP.name else "the elapsed time"
        state = "the same" if self.verdict == Verdict.SAME else self.verdict.value
        return f"{name} is {state}" + (f" (ratio {self.ratio:.3g})" if self.ratio else "")


def precedence(time: JudgedTime, threshold: float) -> int:
    """Return the rank of a time's verdict. Of a call's two times, the one with the higher rank decides.

    From the lowest: same, unsure, faster, unsure with a ratio that suggests a slowdown, and anything worse. So a gain
    counts only if the other time is not suspected of a loss.
    """
    harmless = [Verdict.SAME, Verdict.UNSURE, Verdict.FASTER]
    if time.verdict == Verdict.UNSURE and (time.ratio is None or time.ratio > 1 + threshold):
        return len(harmless)
    if time.verdict in harmless:
        return harmless.index(time.verdict)
    return len(harmless) + 1


def disagreement(deciding: JudgedTime, other: JudgedTime) -> str | None:
    """Return a sentence if only one of the times has changed, or they have changed in opposite directions."""
    if deciding.verdict == other.verdict or not (deciding.verdict in CHANGES or other.verdict in CHANGES):
        return None
    return f"{deciding}, but {other}"
