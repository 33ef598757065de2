"""A long run on one screen: how steady it was, its slowest calls, those furthest from the peak, and its failures."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmark.analysis.best import full_speed_us, is_at_full_speed
from benchmark.analysis.stats import percentile
from benchmark.base.errors import one_line
from benchmark.base.settings import PASSES
from benchmark.base.units import plural
from benchmark.base.vocabulary import FAILURES
from benchmark.results.charts import grouped
from benchmark.results.document import Column, Document, Table, table
from benchmark.results.rows.run import Pass, RunResult, RunRow
from benchmark.results.views import common, run, run_columns

_FEW = 5  # rows of each table
_MOST_FLAGS = 3  # that are explained
_CASE_WIDTH = 64
_REASON_WIDTH = 50


class _TimedPass(NamedTuple):
    """A pass of a case that has a time."""

    row: RunRow
    direction: str
    timing: Pass


def document(result: RunResult) -> Document:
    """Return the summary of a run."""
    rows = result.rows
    timed = [
        _TimedPass(row, direction, row.in_pass(direction))
        for row in rows
        for direction in PASSES
        if row.in_pass(direction).time_us and not (row.status in FAILURES and row.failed_pass in (None, direction))
    ]
    size = f"Timed {plural(len(timed), 'pass')} of {plural(len({row.op for row in rows}), 'operator')}."
    steadiness = _steadiness([entry.timing for entry in timed], result.confidence)
    shown = Document("Operator times", [*common.conditions_paragraphs(result, rows)])
    shown.parts.append(" ".join([run.tally(result), size, *steadiness]))
    if total := run.step_total(rows):
        shown.parts.append(total)

    slowest = sorted(timed, key=lambda entry: -(entry.timing.time_us or 0) * (entry.row.count or 1))
    title = "Slowest, by count × time" if any(row.count for row in rows) else "Slowest"
    shown.parts.append(_ranking(slowest, title))
    limited = [entry for entry in timed if run_columns.peak_share(entry.timing)]
    limited.sort(key=lambda entry: entry.timing.limit_share or 0)
    shown.parts.append(_ranking(limited, "Furthest from the machine's peak"))
    shown.parts += [_failures(rows), *_flags(rows), *result.notes]
    return shown


def _steadiness(passes: Sequence[Pass], confidence: float) -> Iterator[str]:
    """Yield sentences on how steady the machine was, and how precise the times are."""
    if references := [piece.reference_us for timing in passes for piece in timing.slices]:
        fastest_us = full_speed_us(references)
        share = statistics.fmean(is_at_full_speed(reference, fastest_us) for reference in references)
        yield f"The machine ran at its full speed {share:.0%} of the time."
    spreads = [
        common.spread_of(timing.time_us, timing.reused_interval_us or timing.time_interval_us)
        for timing in passes
        if timing.time_interval_us
    ]
    if spreads:
        yield (
            f"The {confidence:.0%} interval of a time is typically ±{statistics.median(spreads):.0%},"
            f" and at most ±{percentile(spreads, 90):.0%} for nine times in ten."
        )


def _flags(rows: Sequence[RunRow]) -> Iterator[str]:
    """Yield a paragraph that counts the rows with each flag, and explains the commonest."""
    counts = Counter(flag for row in rows for flag in row.flags).most_common()
    if counts:
        explained = common.known_flags(flag for flag, _ in counts[:_MOST_FLAGS])
        listed = ", ".join(f"{count:,} {flag}" for flag, count in counts)
        yield " ".join([f"Flagged rows: {listed}.", *(f"{flag}: {flag.meaning}." for flag in explained)])


def _ranking(ranked: Sequence[_TimedPass], title: str) -> Table:
    """Return the top of a ranking, with each operator once."""
    firsts = [entries[0] for entries in grouped(ranked, lambda entry: entry.row.op).values()]
    columns: list[Column[_TimedPass]] = [
        Column("case", lambda entry: one_line(entry.row.case, _CASE_WIDTH), "code"),
        Column("count", lambda entry: entry.row.count),
        Column("pass", lambda entry: entry.direction, "text"),
        Column("time", lambda entry: run_columns.time_text(entry.timing)),
        Column("bound", lambda entry: run_columns.bound_text(entry.timing), "text", meaning=run_columns.BOUND_MEANING),
    ]
    return table(columns, firsts[:_FEW], title)


def _failures(rows: Sequence[RunRow]) -> Table:
    """Return the first cases that failed."""
    failed = [row for row in rows if row.status in FAILURES]
    columns: list[Column[RunRow]] = [
        Column("case", lambda row: one_line(row.case, _CASE_WIDTH), "code"),
        Column("why", lambda row: one_line(f"{row.status}: {row.reason}", _REASON_WIDTH), "text"),
    ]
    title = f"Failed, the first {_FEW} of {len(failed):,}" if len(failed) > _FEW else "Failed"
    return table(columns, failed[:_FEW], title)
