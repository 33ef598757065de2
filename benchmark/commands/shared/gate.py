"""The gate of `ab`, `compare` and `history`. It fails closed: it passes only if every case was compared, and none
has regressed.

A verdict of `unsure` passes only as plain noise: it has a ratio that lies near the threshold or below it, with an
interval that rules out a doubling, and it is no suspect that still waits for its confirmation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from benchmark.analysis.verdicts import is_plain_noise
from benchmark.base.errors import one_line
from benchmark.base.units import plural
from benchmark.base.vocabulary import FAILURES, Flag, Status, Verdict
from benchmark.results.rows.common import GateOutcome
from benchmark.results.rows.comparison import ComparisonRow, OtherTime

_BROKEN = (Verdict.MISMATCH, Verdict.FAILED)
_NOT_RUN = (Status.SKIPPED, Status.ABSENT)
_UNJUDGED = "could not be judged"
_TOO_NOISY = "too noisy to rule out a regression"


@dataclass(frozen=True)
class Gate:
    """The rule that decides whether a comparison passes, and so gives the exit status."""

    verdicts: Collection[Verdict]  # that the user has named
    threshold: float
    allows_removed: bool = True  # a case that B no longer has fails only if `missing` is among them
    allows_broken_base: bool = True  # A is an earlier version, so a case that only B can run is good news

    def judge(self, rows: Sequence[ComparisonRow], problems: Sequence[str], needs_comparison: bool) -> GateOutcome:
        """Return whether the rows pass, with one sentence that says why.

        `problems` keep the input as a whole from being judged. With `needs_comparison`, so does having no row that sets
        two times against each other.
        """
        failing = defaultdict(list)
        for row in rows:
            if objection := self.objection_to(row):
                failing[objection].append(row)
        if causes := [*(_summed_up(*item) for item in failing.items()), *problems]:
            return GateOutcome(False, f"The gate fails: {'; '.join(causes)}.")
        if needs_comparison and all(row.verdict in (Verdict.NEW, Verdict.MISSING) or _is_skipped(row) for row in rows):
            return GateOutcome(False, "The gate fails: no case ran on both sides.")
        return GateOutcome(True, f"The gate passes: {_what_passed(rows)}.")

    def objection_to(self, row: ComparisonRow) -> str | None:
        """Return why a row fails the gate, as the end of "2 rows ...", or None if it passes."""
        first, second = row.statuses or (Status.OK, Status.OK)
        if row.verdict in (*self.verdicts, *_BROKEN):
            return row.verdict
        if Verdict.SLOWER in self.verdicts and Verdict.SLOWER in (row.heap_verdicts or ()):
            return "slower in one state of the heap"
        if row.verdict == Verdict.MISSING:
            return None if self.allows_removed and second == Status.ABSENT else row.verdict
        if row.verdict == Verdict.NEW:
            return _UNJUDGED if first in FAILURES and not self.allows_broken_base else None
        if second == Status.UNREACHED:
            return "not reached"
        if second == Status.TIMEOUT:
            return "timed out"
        if Verdict.SLOWER in self.verdicts and row.other_time and self._may_be_slower(row.other_time):
            return _TOO_NOISY
        if row.verdict != Verdict.UNSURE or _is_skipped(row):
            return None
        if not (row.ratio and row.interval):
            return _UNJUDGED
        return self._doubt_about(row) if Verdict.SLOWER in self.verdicts else None

    def _may_be_slower(self, time: OtherTime) -> bool:
        """Return whether a row's second metric is slower, or too uncertain to rule that out."""
        if time.verdict != Verdict.UNSURE:
            return time.verdict == Verdict.SLOWER
        return not (time.ratio and time.interval and is_plain_noise(time.ratio, time.interval, self.threshold))

    def _doubt_about(self, row: ComparisonRow) -> str | None:
        """Return why an `unsure` row with an interval fails the gate, or None if it is plain noise."""
        assert row.ratio and row.interval
        highest = max(row.interval[1], row.returned_interval[1] if row.returned_interval else 0)
        if row.confirmed is False and highest > 1 + self.threshold:
            return "suspected, but not confirmed"
        if not is_plain_noise(row.ratio, row.interval, self.threshold):
            return _TOO_NOISY
        return None


def _is_skipped(row: ComparisonRow) -> bool:
    """Return whether neither side can run the case here, as when it needs a GPU."""
    return bool(row.statuses) and all(status in _NOT_RUN for status in row.statuses or ())


def _summed_up(objection: str, rows: Sequence[ComparisonRow]) -> str:
    """Return a phrase that counts the rows which fail for one reason, and names the worst."""
    worst = max(rows, key=lambda row: row.ratio or 0)
    example = one_line(worst.b.case if worst.b and worst.b.case else worst.case, 140)
    if worst.ratio and objection != _UNJUDGED:
        example += f", at a ratio of {worst.ratio:.3g}"
    elif worst.reason:
        example += f": {one_line(worst.reason, 140)}"
    return f"{plural(len(rows), 'row')} {objection} ({'such as ' if len(rows) > 1 else ''}{example})"


def _what_passed(rows: Sequence[ComparisonRow]) -> str:
    """Return a phrase that says how much a passing gate has covered."""
    counts = {
        "new": sum(row.verdict == Verdict.NEW for row in rows),
        "removed": sum(row.verdict == Verdict.MISSING for row in rows),
        "skipped on both sides": sum(map(_is_skipped, rows)),
    }
    others = ", ".join(f"{plural(count, 'row')} {name}" for name, count in counts.items() if count)
    compared = f"every case was compared, apart from {others}" if others else "every case was compared"
    if random := sum(Flag.SHAPES_ONLY in row.flags for row in rows):
        return f"{compared}; the values of {plural(random, 'row')} are random, and were not checked"
    return compared
