"""The search for the first bad revision: an algorithm over a measuring function.

It makes the same requests whenever it gets the same answers, so one that was interrupted is simply run again.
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
from benchmark.comparison.judging import Evidence
from benchmark.results.rows.comparison import ComparisonRow

GOALS = (Verdict.MISMATCH, Verdict.FAILED, Verdict.SLOWER)
_ROUNDS = (4, 8, 16)  # a revision gets the next of these for as long as it is in doubt
_CONFIDENCE = 0.98  # it is looked at up to three times
_ATTEMPTS = 3  # at a search, and at a verdict that is unsure


class RevisionPair(NamedTuple):
    """One measurement of B against A."""

    a: str
    b: str
    number: int  # those of one pair that differ in it are independent
    rounds: int | None = None  # None: as `ab` does it, with its second stage


# A revision that cannot be built or loaded gives the reason.
Measure = Callable[[RevisionPair], ComparisonRow | str]


def verdict_on(measure: Measure, a: str, b: str, first: int = 0) -> ComparisonRow | str:
    for number in range(first, first + _ATTEMPTS):
        if (
            isinstance(row := measure(RevisionPair(a, b, number)), str)
            or row.verdict != Verdict.UNSURE
            or not row.ratio
        ):
            break
    return row


@dataclass
class Bisection:
    revisions: Revisions
    measure: Measure
    ends: ComparisonRow
    threshold: float
    rows: dict[str, RevisionRow] = field(default_factory=dict)
    candidates: list[str] = field(default_factory=list)  # the bad one first
    confirmation: ComparisonRow | str | None = None

    def run(self) -> str | None:
        """The first bad revision, once it has been confirmed against its parent."""
        good, bad = self.revisions.good, self.revisions.bad
        self.rows[bad] = _row(bad, self.ends, RevisionVerdict.BAD)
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
        goods, bad, skips = [self.revisions.good], self.revisions.bad, 0
        while True:
            left = self.revisions.between(goods, bad)
            self.candidates = [bad, *left]
            if not (untried := [one for one in left if one not in self.rows or not self._is_skipped(one)]):
                return bad
            # A revision that does not build seldom stands alone, so each next try lies further from it.
            revision = untried[min(3**skips - 1, len(untried) - 1)]
            if revision not in self.rows:
                self.rows[revision] = self._place(revision, attempt)
            standing = self.rows[revision].counts_as
            skips = skips + 1 if standing is RevisionVerdict.SKIPPED else 0
            if standing is RevisionVerdict.GOOD:
                goods.append(revision)
            elif standing is RevisionVerdict.BAD:
                bad = revision

    def _is_skipped(self, revision: str) -> bool:
        return self.rows[revision].counts_as is RevisionVerdict.SKIPPED

    def _place(self, revision: str, attempt: int) -> RevisionRow:
        """Bad is what has more than half of the change between the ends."""
        ratios: list[float] = []
        by_layout: list[float] = []  # between environments, the rounds of one pair of interpreters err alike
        cut = math.sqrt(self.ends.ratio or 1)
        for number, rounds in enumerate(_ROUNDS, attempt * len(_ROUNDS)):
            found = self.measure(RevisionPair(self.revisions.baseline_of(revision), revision, number, rounds))
            if isinstance(found, str):
                return RevisionRow(
                    commit=revision, verdict=Status.SKIPPED, counts_as=RevisionVerdict.SKIPPED, reason=found
                )
            if not (found.round_ratios and self.ends.ratio):
                return _row(revision, found, self._standing(found, cut))
            ratios += found.round_ratios
            by_layout += found.layout_ratios or ()
            found = replace(found, round_ratios=ratios)
            estimate = Evidence(tuple(ratios), tuple(by_layout), is_by_layout=bool(by_layout)).estimate
            judging.set_ratio(found, estimate, self.threshold)
            low, high = estimate.interval(_CONFIDENCE) or (0, math.inf)
            if not low <= cut <= high and (not attempt or rounds != _ROUNDS[0]):
                return _row(revision, found, self._standing(found, cut))
            found.reason, doubtful = "it lies about halfway between the ends", found
        return _row(revision, doubtful, self._standing(doubtful, cut))

    def _standing(self, found: ComparisonRow, cut: float) -> RevisionVerdict:
        if self.ends.ratio and found.ratio:
            return RevisionVerdict.BAD if found.ratio > cut else RevisionVerdict.GOOD
        if found.verdict == self.ends.verdict:
            return RevisionVerdict.BAD
        return (
            RevisionVerdict.GOOD
            if found.statuses == [Status.OK, Status.OK] and not self.ends.ratio
            else RevisionVerdict.SKIPPED
        )


def _row(revision: str, found: ComparisonRow, standing: RevisionVerdict) -> RevisionRow:
    return RevisionRow(
        commit=revision,
        verdict=Status.SKIPPED if standing is RevisionVerdict.SKIPPED else found.verdict,
        counts_as=standing,
        rounds=len(found.round_ratios or ()),
        **found.values("ratio", "interval", "reason", "round_ratios"),
    )
