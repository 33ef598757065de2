"""Results of `range` and `minimize`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from benchmark.base.units import format_time, plural
from benchmark.base.vocabulary import Verdict
from benchmark.commands.shared.ranges.format import Block, Inside, MinimizeResult, RangeResult, RangeRow
from benchmark.results.document import Column, Document, Listing, Table, field_column, table
from benchmark.results.rows.common import KEY_SETTINGS
from benchmark.results.rows.records import as_json
from benchmark.results.views import common
from benchmark.results.views.common import ERROR, signed_time

Parts = Iterator[str | Table | Listing]
_MOST_OPS, _MOST_PROBLEMS = 6, 12
_NEGLIGIBLE = 0.05
_FIRST_COLUMNS = ("case", "range", "ops", "module", "command", *KEY_SETTINGS)


def _span(span: Sequence[int]) -> str:
    return f"{span[0]},{span[1]}"


def ops_text(ops: Sequence[str]) -> str:
    return " ".join(ops if len(ops) <= _MOST_OPS else [*ops[: _MOST_OPS - 1], f"and {len(ops) - _MOST_OPS + 1} more"])


def _ratio(row: RangeRow | Inside | Block | None) -> str:
    if not row or not row.ratio:
        return ""
    return f"{row.ratio:.2f}" + (" [{:.2f}, {:.2f}]".format(*row.interval) if row.interval else "")


_NODES = Column[Any]("nodes", lambda row: _span(row.range), "text")
_MODULE = field_column("module", style="code")
_PLACE = [_NODES, Column[Any]("operators", lambda row: ops_text(row.ops), "code"), _MODULE]
_TIMES: list[Column[Any]] = [
    Column("A", lambda row: format_time(row.a_us)),
    Column("B", lambda row: format_time(row.b_us)),
]
_LISTED = [
    field_column("node", style="number"),
    *(field_column(key, style="code") for key in ("op", "inputs", "outputs", "module")),
]
_FINDING: list[Column[RangeRow]] = [
    *_PLACE,
    Column("copies", lambda row: len(row.copies) if row.copies and len(row.copies) > 1 else None),
    *_TIMES,
    Column("B/A", _ratio),
    Column("in the model", lambda row: _ratio(row.inside) or "not confirmed"),
    Column("lost", lambda row: None if row.lost_us is None else signed_time(row.lost_us)),
    Column("share of these", lambda row: None if row.share is None else f"{row.share:.0%}"),
]


def document(result: RangeResult) -> Document:
    sizes = "".join(f", {name}={value}" for name, value in result.variables.items())
    intro = f"{result.model}{sizes}: {plural(result.nodes, 'node')}. {common.settings_text(result.settings)}."
    body = _search(result) if isinstance(result, MinimizeResult) else _range(result)
    machines = [common.machine(environment) for environment in result.environments.values()]
    return Document(f"opperf {result.kind}", [intro, *body, *machines])


def _range(result: RangeResult) -> Parts:
    if result.selected is None:
        yield table(_LISTED, result.rows)
        return
    yield table(_LISTED, result.selected)
    yield from (f"A: {row.a_backend}. B: {row.b_backend}." for row in result.rows[:1])
    columns: list[Column[RangeRow]] = [
        *(_NODES, *_TIMES, Column("B/A", _ratio), field_column("verdict"), ERROR),
        Column("lowering A", lambda row: format_time(row.a_compile_us)),
        Column("lowering B", lambda row: format_time(row.b_compile_us)),
        Column("flags", lambda row: ", ".join(row.flags), "text"),
    ]
    yield table(columns, result.rows)
    yield from _remarks(result.rows)


def _remarks(rows: Sequence[RangeRow]) -> Parts:
    yield from (f"Nodes {_span(row.range)}: {row.reason}." for row in rows if row.reason)
    for covers in dict.fromkeys(row.interval_covers for row in rows if row.interval):
        yield f"The interval of B/A covers {covers}."
    if saved := [row.file for row in rows if row.file]:
        yield f"Saved as {', '.join(saved)}."


def _search(result: MinimizeResult) -> Parts:
    rows = result.rows
    a, b = result.backends
    yield f"A: {a}. B: {b}. {plural(result.lowerings, 'lowering')} in {result.search_s:.0f} s."
    if result.stopped == "interrupt":
        yield "The search was interrupted; this is the best answer so far."
    elif result.stopped:
        yield f"The budget of {result.budget_s:g} s was too short; this is the best answer so far."
    of_those = " of those that were tried" if result.stopped or result.failed else ""
    if not result.measured:
        yield "No range could be measured."
    elif result.on != "mismatch":
        yield from _losses(result, of_those)
    elif rows:
        yield table([*_PLACE, ERROR], rows, "The first range whose outputs differ")
        if rows[0].where:
            yield f"The first module that is wrong by itself is {rows[0].where}."
    else:
        yield f"No range{of_those} gives different outputs."
    yield from _remarks(rows)
    if rows:
        yield Listing([row.command for row in rows])
    if survey := result.survey:
        copies = Column[Any]("copies", lambda row: row.copies if row.copies > 1 else None)
        gap = Column[Any]("gap in all", lambda row: signed_time(row.gap_us))
        yield table(
            [*_PLACE, copies, *_TIMES, Column("B/A", _ratio), gap], survey, "The blocks, each by itself", folded=True
        )
        total, whole = sum(row.gap_us for row in survey), result.whole
        if whole and total - whole.gap_us > result.threshold * (whole.a_us or 0):
            yield (
                f"The blocks add up to {signed_time(total)}. What they lose beyond the whole model is the cost of"
                " cutting it, and is not held against any range."
            )
    troubles = {"Ranges that could not be run": result.failed, "Ranges whose outputs differ": result.mismatched}
    for title, problems in troubles.items():
        if problems:
            more = f" (the first {_MOST_PROBLEMS} of {len(problems)})" if len(problems) > _MOST_PROBLEMS else ""
            yield table([*_PLACE, field_column("reason")], problems[:_MOST_PROBLEMS], title + more)


def _losses(result: MinimizeResult, of_those: str) -> Parts:
    rows = result.rows
    if whole := result.whole:
        times = f"{format_time(whole.a_us)} on A, {format_time(whole.b_us)} on B"
        yield f"The whole model: {times}, {signed_time(whole.gap_us)}; B/A {_ratio(whole)}."
    if rows:
        yield table(_FINDING, rows, "Where B loses time")
    else:
        yield f"No range{of_those} is slower on B by {result.threshold * 100:g}% of the model's time or more."
    for row in rows:
        if row.copies and len(row.copies) > 1:
            others = "; ".join(_span(copy) for copy in row.copies if copy != row.range)
            yield f"Identical to nodes {_span(row.range)}, and counted with them: {others}."
    if not whole:
        yield "The whole model was not measured on both, so what remains unexplained is not known."
    elif rows or whole.verdict == Verdict.SLOWER:
        rest = result.unexplained_us or 0
        meaning = "which B wins back elsewhere" if rest < 0 else "which no single range explains"
        named = f"These ranges lose {format_time(result.explained_us)}. " if rows else ""
        yield f"{named}The rest of the gap is {signed_time(rest)}, {meaning}."
    yield from _unnamed(result)
    if result.rejected:
        yield table(_FINDING, result.rejected, "Slower by themselves, but not confirmed inside the model", folded=True)


def _unnamed(result: MinimizeResult) -> Parts:
    """Gains elsewhere can hide these losses from the whole."""
    losing = [one for one in result.survey if one.named_us is not None and one.gap_us > 0]
    lost, rest = sum(one.gap_us for one in losing), sum(one.unnamed_us for one in losing)
    model_us = sum(one.a_us * one.copies for one in result.survey)
    if not lost or (not result.rows and lost < result.threshold * model_us):
        return
    yield (
        f"By themselves, the blocks that are slower on B lose {format_time(lost)}. Named ranges account for"
        f" {1 - rest / lost:.0%} of that, and {format_time(rest)} is unexplained."
    )
    columns: list[Column[Block]] = [
        _NODES,
        _MODULE,
        Column("copies", lambda one: one.copies if one.copies > 1 else None),
        Column("B/A", _ratio),
        Column("loses", lambda one: format_time(one.gap_us)),
        Column("named", lambda one: format_time(one.named_us or None)),
        Column("unexplained", lambda one: format_time(one.unnamed_us)),
    ]
    if rest > _NEGLIGIBLE * lost:
        places = sorted((one for one in losing if one.unnamed_us), key=lambda one: -one.unnamed_us)
        yield table(columns, places, "Where the unexplained loss lies")
        yield (
            f"That is spread over ranges which each lose under {format_time(result.threshold * model_us)}, or comes"
            " from cutting the model there, or is noise where B/A may be 1. A lower --threshold names smaller ones."
        )


def records(result: RangeResult) -> list[dict[str, Any]]:
    """A column for every key, known or not."""
    found = []
    for row, plain in zip(result.rows, as_json(result.rows), strict=True):
        keys = [*(key for key in _FIRST_COLUMNS if key in plain and row.case), *plain]
        found.append({name: cell for key in keys for name, cell in _cells(row, key, plain[key]).items()})
    return found


def _cells(row: RangeRow, key: str, value: Any) -> dict[str, Any]:
    if key == "range":
        return common.ends(row.range, "first", "last")
    if key == "interval":
        return common.ends(row.interval)
    if key == "copies":
        return {key: len(row.copies or ())}
    if key != "inside":
        return {key: " ".join(map(str, value)) if isinstance(value, list) else value}
    if row.inside is None:
        return {}
    cells = row.inside.values("a_us", "b_us", "ratio") | common.ends(row.inside.interval)
    return {f"inside_{name}": cell for name, cell in (cells | row.inside.values("interval_covers")).items()}
