"""The search for the first bad revision: `git bisect` for measurements that have noise.

Each revision is compared with the good end. If the ends differ by a ratio of 1.21, the cut lies at its square root,
1.10: a revision above that is bad, and one below it good. One whose interval holds the cut gets more rounds. The
suspect that is left must differ from its parent on fresh data, or the two are judged anew.

The search makes the same requests whenever it gets the same answers, so one that was interrupted is simply run again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from benchmark.base.vocabulary import RevisionVerdict, Status, Verdict
from benchmark.commands.bisect.format import RevisionRow
from benchmark.commands.bisect.revisions import Revisions
from benchmark.commands.shared import judging
from benchmark.comparison.evidence import Evidence
from benchmark.results.rows.comparison import ComparisonRow

GOALS = (Verdict.MISMATCH, Verdict.FAILED, Verdict.SLOWER)  # the verdicts whose cause can be searched for
_ROUNDS = (4, 8, 16)  # a revision gets the next of these for as long as it is in doubt
_CONFIDENCE = 0.98  # of a revision's interval, which is looked at up to three times
_ATTEMPTS = 3  # at a search, and at a verdict that is unsure


class RevisionPair(NamedTuple):
    """One measurement of B against A."""

    a: str
    b: str
    number: int  # those of one pair that differ in it are independent
    rounds: int | None = None  # None: as `ab` does it, with its second stage


# Measures a pair. If a revision cannot be built or loaded, it returns the reason.
Measure = Callable[[RevisionPair], ComparisonRow | str]


def verdict_on(measure: Measure, a: str, b: str, first_number: int = 0) -> ComparisonRow | str:
    """Compare two revisions as `ab` does, and try again a few times while noise leaves the verdict unsure."""
    for number in range(first_number, first_number + _ATTEMPTS):
        row = measure(RevisionPair(a, b, number))
        if isinstance(row, str) or row.verdict != Verdict.UNSURE or not row.ratio:
            break
    return row


@dataclass
class Bisection:
    """One search, with what it has found so far."""

    revisions: Revisions
    measure: Measure
    ends: ComparisonRow  # the bad end against the good one
    threshold: float
    rows: dict[str, RevisionRow] = field(default_factory=dict)  # of the revisions that were tried
    candidates: list[str] = field(default_factory=list)  # for the first bad revision; the one known to be bad is first
    confirmation: ComparisonRow | str | None = None  # the last suspect against its parent

    def run(self) -> str | None:
        """Return the first bad revision, once it has been confirmed against its parent, or None."""
        good, bad = self.revisions.good, self.revisions.bad
        self.rows[bad] = _revision_row(bad, self.ends, RevisionVerdict.BAD)
        for attempt in range(_ATTEMPTS):
            suspect = self._narrow(attempt)
            if len(self.candidates) > 1:
                return None
            parent = self.revisions.parent(suspect)
            self.confirmation = verdict_on(self.measure, parent, suspect, _ATTEMPTS * (attempt + 1))
            if isinstance(self.confirmation, str):
                return None
            if self.confirmation.verdict == self.ends.verdict:
                return suspect
            for doubted in {suspect, parent} - {good, bad}:  # chance may have put one of them on the wrong side
                self.rows.pop(doubted, None)
        return None

    def _narrow(self, attempt: int) -> str:
        """Halve the candidates until no other can be measured, and return the earliest that is known to be bad."""
        goods = [self.revisions.good]
        bad = self.revisions.bad
        skips = 0  # in a row
        while True:
            left = self.revisions.between(goods, bad)
            self.candidates = [bad, *left]
            usable = [revision for revision in left if not self._is_skipped(revision)]
            if not usable:
                return bad
            # A revision that does not build seldom stands alone, so each next try lies further from it.
            revision = usable[min(3**skips - 1, len(usable) - 1)]
            if revision not in self.rows:
                self.rows[revision] = self._judge(revision, attempt)
            counts_as = self.rows[revision].counts_as
            skips = skips + 1 if counts_as is RevisionVerdict.SKIPPED else 0
            if counts_as is RevisionVerdict.GOOD:
                goods.append(revision)
            elif counts_as is RevisionVerdict.BAD:
                bad = revision

    def _is_skipped(self, revision: str) -> bool:
        return revision in self.rows and self.rows[revision].counts_as is RevisionVerdict.SKIPPED

    def _judge(self, revision: str, attempt: int) -> RevisionRow:
        """Measure a revision until it is clear whether it has more than half of the change between the ends."""
        ratios: list[float] = []
        by_layout: list[float] = []  # between environments, the rounds of one pair of interpreters err alike
        cut = math.sqrt(self.ends.ratio or 1)
        for number, rounds in enumerate(_ROUNDS, attempt * len(_ROUNDS)):
            measured = self.measure(RevisionPair(self.revisions.baseline_of(revision), revision, number, rounds))
            if isinstance(measured, str):
                return RevisionRow(
                    commit=revision, verdict=Status.SKIPPED, counts_as=RevisionVerdict.SKIPPED, reason=measured
                )
            if not (measured.round_ratios and self.ends.ratio):
                return _revision_row(revision, measured, self._classify(measured, cut))
            ratios += measured.round_ratios
            by_layout += measured.layout_ratios or ()
            pooled = replace(measured, round_ratios=ratios)
            estimate = Evidence(tuple(ratios), tuple(by_layout), is_by_layout=bool(by_layout)).estimate
            judging.set_ratio(pooled, estimate, self.threshold)
            low, high = estimate.interval(_CONFIDENCE) or (0, math.inf)
            has_enough_rounds = attempt == 0 or rounds != _ROUNDS[0]  # the fewest have misled an earlier attempt
            if has_enough_rounds and not low <= cut <= high:
                break
        else:
            pooled.reason = "it lies about halfway between the ends"
        return _revision_row(revision, pooled, self._classify(pooled, cut))

    def _classify(self, comparison: ComparisonRow, cut: float) -> RevisionVerdict:
        """Return whether a revision counts as good or bad, or is skipped since it fails in another way."""
        if self.ends.ratio and comparison.ratio:
            return RevisionVerdict.BAD if comparison.ratio > cut else RevisionVerdict.GOOD
        if comparison.verdict == self.ends.verdict:
            return RevisionVerdict.BAD
        if comparison.statuses == [Status.OK, Status.OK] and not self.ends.ratio:
            return RevisionVerdict.GOOD
        return RevisionVerdict.SKIPPED


def _revision_row(revision: str, comparison: ComparisonRow, counts_as: RevisionVerdict) -> RevisionRow:
    """Return the result's row for a revision, from its comparison with the good end."""
    return RevisionRow(
        commit=revision,
        verdict=Status.SKIPPED if counts_as is RevisionVerdict.SKIPPED else comparison.verdict,
        counts_as=counts_as,
        rounds=len(comparison.round_ratios or ()),
        **comparison.values("ratio", "interval", "reason", "round_ratios"),
    )
