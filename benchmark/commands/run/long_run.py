"""A long run on one screen."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator

from benchmark.analysis.best import full_speed_us, is_at_full_speed
from benchmark.analysis.stats import percentile
from benchmark.base.settings import PASSES
from benchmark.base.units import plural
from benchmark.base.vocabulary import FAILURES
from benchmark.results.document import Column, Document, Table, table
from benchmark.results.rows.run import Pass, RunResult, RunRow
from benchmark.results.views import common, run

_FEW = 5
_CASE_WIDTH, _REASON_WIDTH = 64, 50

Timed = tuple[RunRow, str, Pass]


def document(result: RunResult) -> Document:
    rows = result.rows
    timed = [(row, name, row.of(name)) for row in rows for name in PASSES if row.of(name).time_us]
    timed = [one for one in timed if one[0].status not in FAILURES or one[0].failed_pass not in (None, one[1])]
    setting = "; ".join(filter(None, [*dict.fromkeys(common.machines(result.environments).values())]))
    ran = (
        f"{run.tally(result)} {plural(len({row.op for row in rows}), 'operator')}, {plural(len(timed), 'pass')} timed."
    )
    shown = Document("Operator times", ["; ".join(filter(None, [setting, common.shared_settings(rows)]))])
    shown.parts.append(" ".join([ran, *_steadiness([one for _, _, one in timed], result.confidence), *_flags(rows)]))
    shown.parts += filter(None, [run.step_total(rows)])
    slowest = sorted(timed, key=lambda one: -(one[2].time_us or 0) * (one[0].count or 1))
    working = [one for one in timed if one[2].limit_share and one[2].bound != "overhead"]
    shown.parts.append(_passes(slowest, "Slowest, by count × time" if any(row.count for row in rows) else "Slowest"))
    shown.parts.append(_passes(sorted(working, key=lambda one: one[2].limit_share or 0), "Furthest from the limit"))
    failed = [row for row in rows if row.status in FAILURES]
    columns: list[Column[RunRow]] = [
        Column("case", lambda row: _cut(row.case, _CASE_WIDTH), "code"),
        Column("why", lambda row: _cut(f"{row.status}: {row.reason}", _REASON_WIDTH), "text"),
    ]
    more = f", the first {_FEW} of {len(failed):,}" if len(failed) > _FEW else ""
    shown.parts += [table(columns, failed[:_FEW], f"Failed{more}"), *result.notes]
    return shown


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _steadiness(passes: list[Pass], confidence: float) -> Iterator[str]:
    if references := [piece.reference_us for one in passes for piece in one.slices]:
        quick_us = full_speed_us(references)
        share = statistics.fmean(is_at_full_speed(reference, quick_us) for reference in references)
        yield f"The machine ran at its full speed {share:.0%} of the time."
    if spreads := [
        run.spread_of(one.time_us, one.reused_interval_us or one.time_interval_us)
        for one in passes
        if one.time_interval_us
    ]:
        usual, most = statistics.median(spreads), percentile(spreads, 90)
        yield f"The usual {confidence:.0%} interval is ±{usual:.0%}, and nine in ten are within ±{most:.0%}."


def _flags(rows: list[RunRow]) -> Iterator[str]:
    if counts := Counter(flag for row in rows for flag in row.flags):
        yield f"Flags: {', '.join(f'{count:,} {flag}' for flag, count in counts.most_common())}."


def _passes(ordered: list[Timed], title: str) -> Table:
    """One for each operator."""
    firsts: dict[str | None, Timed] = {}
    for one in ordered:
        firsts.setdefault(one[0].op, one)
    columns: list[Column[Timed]] = [
        Column("case", lambda one: _cut(one[0].case, _CASE_WIDTH), "code"),
        Column("count", lambda one: one[0].count),
        Column("pass", lambda one: one[1], "text"),
        Column("time", lambda one: run.time_text(one[2])),
        Column("bound", lambda one: run.bound_text(one[2]), "text"),
    ]
    return table(columns, list(firsts.values())[:_FEW], title)
