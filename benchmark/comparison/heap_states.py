"""The verdict on two sides whose times depend on the state of glibc's heap (see `process.worker.heap`).

When a call frees several large blocks, glibc either *reuses* that memory for the next call, or *returns* it to the
kernel, so that the next call takes page faults. Which it does depends on what the program allocated before. A program
meets either state, so a change must hold in both. Where it does not, the verdict is `unsure` and gives both ratios.
"""

from __future__ import annotations

from typing import NamedTuple

from benchmark.analysis.stats import LogRatio
from benchmark.analysis.verdicts import verdict
from benchmark.base.vocabulary import CHANGES, Verdict


class HeapVerdict(NamedTuple):
    """One verdict for both states of the heap, with the reason if they disagree."""

    verdict: Verdict
    reason: str | None = None
    in_each_state: tuple[Verdict, Verdict] | None = None  # where they differ: reused, then returned


def verdict_in_both(reused: LogRatio, returned: LogRatio, threshold: float, confidence: float) -> HeapVerdict:
    """Return the verdict that holds in both states, or `unsure` with the two ratios and what they depend on."""
    if_reused = verdict(reused.ratio, reused.interval(confidence), threshold)
    if_returned = verdict(returned.ratio, returned.interval(confidence), threshold)
    # Page faults vary too much to show `same`, so it is enough that neither state shows a change.
    if if_reused == if_returned or (if_reused not in CHANGES and if_returned not in CHANGES):
        return HeapVerdict(if_reused)
    # The returned state has few and noisy samples. Its ratio has to show the same change, but need not prove it again.
    if if_reused in CHANGES and if_reused == verdict(returned.ratio, (returned.ratio, returned.ratio), threshold):
        return HeapVerdict(if_reused)
    reason = (
        f"the ratio depends on the state of the heap: it is {reused.ratio:.3g} if glibc reuses the memory of each call,"
        f" and {returned.ratio:.3g} if glibc returns that memory to the kernel"
    )
    return HeapVerdict(Verdict.UNSURE, reason, (if_reused, if_returned))
