"""The verdict on two sides whose times depend on the state of glibc's heap (see `worker.heap`).

A program meets either state, so a change must hold in both. Where it does not, the verdict gives both ratios.
"""

from __future__ import annotations

from typing import NamedTuple

from benchmark.analysis.stats import LogRatio
from benchmark.analysis.verdicts import verdict
from benchmark.base.vocabulary import CHANGES, Verdict


class HeapVerdict(NamedTuple):
    verdict: Verdict
    reason: str | None = None
    in_each_state: tuple[Verdict, Verdict] | None = None  # where they differ: reused, then returned


def verdict_in_both(reused: LogRatio, returned: LogRatio, threshold: float, confidence: float) -> HeapVerdict:
    """Return the verdict that holds in both states, or `unsure` with the two ratios and what they depend on."""
    first, second = (verdict(one.ratio, one.interval(confidence), threshold) for one in (reused, returned))
    if first == second or (first not in CHANGES and second not in CHANGES):  # page faults vary too much to show `same`
        return HeapVerdict(first)
    # The second state has few and noisy samples. Its ratio has to show the same change, but need not prove it again.
    if first in CHANGES and first == verdict(returned.ratio, (returned.ratio, returned.ratio), threshold):
        return HeapVerdict(first)
    reason = (
        f"it depends on the heap: {reused.ratio:.3g} if glibc reuses the memory of each call,"
        f" and {returned.ratio:.3g} if it returns that memory to the kernel"
    )
    return HeapVerdict(Verdict.UNSURE, reason, (first, second))
