"""The view of `bisect`: the first bad revision, and the revisions that were tried on the way."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from benchmark.analysis.metrics import METRICS, WALL
from benchmark.base.units import format_change, format_ratio
from benchmark.commands.bisect.format import BisectResult, RevisionRow
from benchmark.results import charts
from benchmark.results.document import Chart, Column, Document, Figure, Figures, Listing, Part, field_column, table
from benchmark.results.rows.comparison import ComparisonRow
from benchmark.results.views import common

_MOST_NAMED = 12  # files or revisions in a list
_RATIO = common.ratio_column("the revision's cost divided by the good end's")
_COLUMNS: list[Column[RevisionRow]] = [
    Column("revision", lambda row: short(row.commit), "code"),
    Column("counts as", lambda row: row.counts_as, "choice", terms=lambda row: [row.counts_as]),
    field_column("verdict", style="choice"),
    _RATIO,
    common.interval_column(),
    Column("rounds", lambda row: row.rounds or None, meaning="in how many sets of fresh processes it was timed"),
    field_column("subject"),
    field_column("reason", "notes"),
]


def short(revision: str) -> str:
    """Return the first ten digits of a commit's hash, and any other name of a revision as it is."""
    return revision[:10] if re.fullmatch(r"[0-9a-f]{40,64}", revision) else revision


def document(result: BisectResult) -> Document:
    """Return the answer, and then a chart and a table of the revisions in the order of the search."""
    shown = Document("opperf bisect", [*_answer(result)])
    if result.commit:
        answer = Figure(short(result.commit), "is the first bad revision", "bad")
    else:
        answer = Figure("no revision", "was found")
    shown.parts += [Figures([answer, Figure(f"{len(result.rows):,}", "tried")]), _chart(result)]
    shown.parts.append(table(_COLUMNS, result.rows, f"Each revision against the good end, {short(result.good)}"))
    machines = list(dict.fromkeys(map(common.machine, result.environments.values())))
    settings = common.shared_settings(result.ends.sides) if result.ends else ""
    if conditions := common.joined([len(machines) == 1 and machines[0], settings], "; "):
        shown.parts.append(conditions)
    return shown


def _answer(result: BisectResult) -> Iterator[Part]:
    """Yield the first bad revision and the evidence for it, or why there is none."""
    if not result.commit:
        yield f"No revision was found: {result.reason}."
    elif result.subject:
        yield f"The first bad revision is {short(result.commit)}: {result.subject}"
    else:
        yield f"The first bad revision is {short(result.commit)}."
    if ends := result.ends:
        span = f"From the good end, {short(result.good)}, to the bad end, {short(result.bad)}"
        yield f"{span}, the {ends.direction} pass of {common.short_case(ends.case)} {_outcome(ends)}."
    if result.confirmation and result.parent:
        parent = f"Measured again from its parent, {short(result.parent)}, to that revision"
        yield f"{parent}, it {_outcome(result.confirmation)}."
        changes = [*result.differences, *result.confirmation.explanation]
        if result.changed_files:
            changes.append(f"files: {common.some(result.changed_files, _MOST_NAMED)}")
        if changes:
            yield Listing([], changes)
    if result.candidates:
        yield f"The first bad revision is among {common.some([*map(short, result.candidates)], _MOST_NAMED)}."


def _outcome(row: ComparisonRow) -> str:
    """Describe a comparison of two revisions, as the end of a sentence."""
    if not row.ratio:
        return f"has the verdict {common.joined([row.verdict, row.reason], ': ')}"
    figures = [f"ratio {format_ratio(row.ratio)}"]
    if not METRICS.get(row.metric, WALL).is_counted:
        figures = [format_change(row.ratio)]
    if row.interval and len(set(row.interval)) > 1:
        figures.append(f"the ratio's interval is {common.interval_text(row.interval)}")
    amounts = f"from {row.shown_amount('a')} to {row.shown_amount('b')}"
    return f"goes {amounts} ({'; '.join(figures)}). Its verdict is {row.verdict}"


def _chart(result: BisectResult) -> Chart:
    """Return a chart of each revision's ratio."""
    dots = charts.dots(
        result.rows,
        _RATIO,
        interval=lambda row: row.interval,
        label=lambda row: short(row.commit),
        detail=lambda row: common.joined(["first bad" if row.commit == result.commit else row.counts_as, row.subject]),
        tone=lambda row: charts.tone_of(row.counts_as),
        threshold=result.threshold,
    )
    note = "Each revision divided by the good end, with its interval, in the order of the search."
    return Chart("Revisions", f"{note} The shaded band is the threshold.", dots, wide=True)


def records(result: BisectResult) -> list[dict[str, Any]]:
    """Return a flat row for each revision that was tried."""
    return [
        {
            **row.values("commit", "ratio"),
            **common.ends(row.interval),
            "verdict": str(row.verdict),
            "counts_as": row.counts_as.value,
            "first_bad": row.commit == result.commit,
            **row.values("rounds", "subject", "reason", "case"),
        }
        for row in result.rows
    ]
