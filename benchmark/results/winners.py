"""Which of `ab`'s candidates is the quickest at each swept value, and where that changes.

Each candidate was timed in pairs with the first call, so it is their ratios to that call that are compared. With
ratios of 0.50 (0.48 to 0.52), 0.51 (0.49 to 0.53) and 0.9, the first wins, and the second is too close to tell from it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmark.base.vocabulary import Verdict
from benchmark.results.rows.comparison import ComparisonRow

_TIMED = (Verdict.FASTER, Verdict.SLOWER, Verdict.SAME, Verdict.UNSURE)


class Ranking(NamedTuple):
    """The quickest candidates for one pass, at one set of swept values."""

    row: ComparisonRow  # one of its rows, for the pass and the settings
    sweep: dict[str, Any]
    winners: tuple[str, ...]  # the quickest, and then those that cannot be told from it
    ratio: float  # of the quickest over the first call

    @property
    def series(self) -> tuple[Any, ...]:
        """A key that is equal for the rankings which differ only in the last swept variable."""
        settings = [side.key[1:] for side in self.row.sides]
        other_variables = list(self.sweep.items())[:-1]
        return self.row.direction, self.row.environment, *settings, *other_variables


def rankings(rows: Sequence[ComparisonRow], threshold: float) -> list[Ranking]:
    """Rank the candidates for each pass, set of settings and swept value."""
    groups: dict[tuple[Any, ...], list[ComparisonRow]] = {}
    for row in rows:
        if row.names and row.ratio and row.verdict in _TIMED:
            settings = tuple(side.key[1:] for side in row.sides)
            groups.setdefault((row.direction, row.names[0], str(row.sweep), settings, row.created), []).append(row)
    return [_rank(group, threshold) for group in groups.values()]


def _interval(row: ComparisonRow) -> tuple[float, float]:
    """Return an interval that holds the ratio in either state of the heap, if its verdict depends on that."""
    ends = list(row.interval or (0, math.inf))
    if row.heap_verdicts and row.returned_interval:
        ends += row.returned_interval
    return min(ends), max(ends)


def _rank(rows: list[ComparisonRow], threshold: float) -> Ranking:
    """Rank the candidates of these rows, and the first call itself, whose ratio is exactly 1."""
    entries = [(row.ratio, _interval(row), row.names[1]) for row in rows if row.ratio and row.names]
    if rows[0].names:
        entries.append((1.0, (1.0, 1.0), rows[0].names[0]))
    entries.sort()
    best, (_, best_high), _ = entries[0]
    close = [name for ratio, (low, _), name in entries if low <= best_high or ratio <= best * (1 + threshold)]
    return Ranking(rows[0], rows[0].sweep or {}, tuple(dict.fromkeys(close)), best)


def changes(ranked: Sequence[Ranking]) -> Iterator[tuple[Ranking, Ranking]]:
    """Yield each change of winner: the last ranking in which a candidate leads, and the first in which it has lost."""
    leading: dict[tuple[Any, ...], Ranking] = {}
    for ranking in ranked:
        last = leading.setdefault(ranking.series, ranking)
        still_leading = [name for name in last.winners if name in ranking.winners]
        if not still_leading:
            yield last, ranking
        if not still_leading or len(still_leading) == len(ranking.winners):  # a tie with a newcomer decides nothing
            leading[ranking.series] = ranking
