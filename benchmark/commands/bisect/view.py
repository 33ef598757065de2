"""What `bisect` found, and the revisions that it tried."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from benchmark.commands.bisect.format import BisectResult, RevisionRow
from benchmark.results.document import Column, Document, Listing, field_column, table
from benchmark.results.rows.comparison import ComparisonRow
from benchmark.results.views import common

_MOST_NAMED = 12


def short(revision: str) -> str:
    return revision[:10] if re.fullmatch(r"[0-9a-f]{40,64}", revision) else revision


def document(result: BisectResult) -> Document:
    shown = Document("opperf bisect", [*_answer(result)])
    if result.rows:
        shown.parts.append(table(row_columns(result), result.rows, f"Against the good end, {short(result.good)}"))
    machines = dict.fromkeys(map(common.machine, result.environments.values()))
    settings = common.shared_settings(result.ends.sides) if result.ends else ""
    shown.parts += filter(None, ["; ".join(filter(None, [*(machines if len(machines) == 1 else ()), settings]))])
    return shown


def _answer(result: BisectResult) -> Iterator[str | Listing]:
    if result.commit:
        yield f"The first bad revision is {short(result.commit)}" + (f": {result.subject}" if result.subject else ".")
    else:
        yield f"No revision was found: {result.reason}."
    if ends := result.ends:
        span = f"from {short(result.good)} to {short(result.bad)}"
        yield f"{common.short_case(ends.case)}, {ends.direction}, {span}: {_found(ends)}."
    if result.confirmation and result.parent:
        yield f"Against its parent, {short(result.parent)}, on fresh data: {_found(result.confirmation)}."
        files = [f"files: {common.some(result.changed_files, _MOST_NAMED)}"] if result.changed_files else []
        if lines := [*result.differences, *result.confirmation.explanation, *files]:
            yield Listing(lines)
    if result.candidates:
        yield f"It is among {common.some([*map(short, result.candidates)], _MOST_NAMED)}."


def _found(row: ComparisonRow) -> str:
    if not row.ratio:
        return f"{row.verdict}, {row.reason}"
    interval = f" ({common.interval_text(row.interval)})" if row.interval and len(set(row.interval)) > 1 else ""
    return (
        f"{row.verdict}, {row.shown_amount('a')} to {row.shown_amount('b')}, {common.ratio_text(row.ratio)}{interval}"
    )


def row_columns(result: BisectResult) -> list[Column[RevisionRow]]:
    return [
        Column("revision", lambda row: short(row.commit), "code"),
        field_column("counts_as", "counts as"),
        field_column("verdict"),
        *common.RATIO,
        Column("rounds", lambda row: row.rounds or None),
        field_column("subject"),
        field_column("reason", "notes"),
    ]


def records(result: BisectResult) -> list[dict[str, Any]]:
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
