"""Which of `ab`'s candidates is the quickest at each swept value, and where that changes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmark.base.vocabulary import Verdict
from benchmark.results.rows.comparison import ComparisonRow

_TIMED = (Verdict.FASTER, Verdict.SLOWER, Verdict.SAME, Verdict.UNSURE)


class Ranking(NamedTuple):
    row: ComparisonRow  # one of its rows, for the pass and the settings
    sweep: dict[str, Any]
    winners: tuple[str, ...]  # the quickest, and then those that cannot be told from it
    ratio: float  # of the quickest over the first call

    @property
    def series(self) -> tuple[Any, ...]:
        """What stays the same along the last variable."""
        return (
            self.row.direction,
            self.row.environment,
            *(side.key[1:] for side in self.row.sides),
            *[*self.sweep.items()][:-1],
        )


def rankings(rows: Sequence[ComparisonRow], threshold: float) -> list[Ranking]:
    """Each candidate was measured in pairs with the first call, so their ratios to it are what is compared."""
    groups: dict[tuple[Any, ...], list[ComparisonRow]] = {}
    for row in rows:
        if row.names and row.ratio and row.verdict in _TIMED:
            settings = tuple(side.key[1:] for side in row.sides)
            groups.setdefault((row.direction, row.names[0], str(row.sweep), settings, row.created), []).append(row)
    return [_contest(group, threshold) for group in groups.values()]


def _interval(row: ComparisonRow) -> tuple[float, float]:
    """Return an interval that holds the ratio in either state of the heap, if its verdict depends on that."""
    ends = [*(row.interval or (0, float("inf"))), *(row.returned_interval or () if row.heap_verdicts else ())]
    return min(ends), max(ends)


def _contest(rows: list[ComparisonRow], threshold: float) -> Ranking:
    entries = [(1.0, (1.0, 1.0), rows[0].names[0])] if rows[0].names else []
    entries += [(row.ratio, _interval(row), row.names[1]) for row in rows if row.ratio and row.names]
    entries.sort()
    best, (_, most), _ = entries[0]
    level = [name for ratio, (least, _), name in entries if least <= most or ratio <= best * (1 + threshold)]
    return Ranking(rows[0], rows[0].sweep or {}, tuple(dict.fromkeys(level)), best)


def changes(found: Sequence[Ranking]) -> Iterator[tuple[Ranking, Ranking]]:
    """The last value at which one candidate leads, and the first at which it has been overtaken."""
    leading: dict[tuple[Any, ...], Ranking] = {}
    for one in found:
        last = leading.setdefault(one.series, one)
        if not (still := tuple(name for name in last.winners if name in one.winners)):
            yield last, one
        if not still or len(still) == len(one.winners):  # a tie with a newcomer settles nothing
            leading[one.series] = one
