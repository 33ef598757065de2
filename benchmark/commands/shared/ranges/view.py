"""The views of `range` and `minimize`, which compare two backends, A and B, on ranges of a model's graph.

`minimize` first times the model's *blocks*, each by itself. It then narrows down the *ranges* in which B loses time,
and confirms each inside the running model. What B *loses* is its time less A's, and less the fixed cost by which any
call into B exceeds one into A, since a whole model pays that only once.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmark.base.units import format_change, format_ratio, format_share, format_time, plural
from benchmark.base.vocabulary import Verdict
from benchmark.commands.shared.ranges.format import Block, Inside, MinimizeResult, Nodes, RangeResult, RangeRow
from benchmark.results import charts
from benchmark.results.charts import Axis, Link, Plot, PlotSeries, Point
from benchmark.results.document import (
    Chart,
    Column,
    Document,
    Figure,
    Figures,
    Listing,
    Part,
    field_column,
    number_column,
    table,
)
from benchmark.results.rows.common import KEY_SETTINGS
from benchmark.results.rows.records import as_json
from benchmark.results.views import common
from benchmark.results.views.common import signed_time

_MOST_OPS = 6  # that are named in a cell
_MOST_PROBLEMS = 12
_MOST_DOTS = 25
_NEGLIGIBLE = 0.05  # of the blocks' loss; less than this is not traced to its places
_FIRST_COLUMNS = ("case", "range", "ops", "module", "command", *KEY_SETTINGS)


def _span(nodes: Sequence[int]) -> str:
    """Show a range as --range takes it."""
    return f"{nodes[0]},{nodes[1]}"


def _operators(ops: Sequence[str]) -> str:
    """Name the first operators of a range."""
    if len(ops) <= _MOST_OPS:
        return " ".join(ops)
    return f"{' '.join(ops[: _MOST_OPS - 1])} and {len(ops) - _MOST_OPS + 1} more"


def _ratio_text(timed: RangeRow | Inside | Block | None) -> str:
    """Show a ratio with its interval."""
    if not timed or not timed.ratio:
        return ""
    interval = f" ({common.interval_text(timed.interval)})" if timed.interval else ""
    return format_ratio(timed.ratio) + interval


def _copies(row: RangeRow | Block) -> int:
    """Count the identical ranges that a row stands for."""
    return max(row.copies if isinstance(row, Block) else len(row.copies or ()), 1)


def _loss_columns(total_us: Callable[[Any], float | None]) -> tuple[Column[Any], Column[Any]]:
    """Return the columns of what B loses in one copy of a range, and in all of them if there are several."""
    meaning = "B's time less A's, and less the fixed cost of a call into B, which a whole model pays only once"

    def each_us(row: Any) -> float | None:
        total = total_us(row)
        return None if total is None else total / _copies(row)

    return (
        number_column("B loses", each_us, signed_time, meaning=meaning),
        number_column("in all copies", lambda row: total_us(row) if _copies(row) > 1 else None, signed_time),
    )


_NODES = Column[Any]("nodes", lambda row: _span(row.range), "code", meaning="the first and the last node of a range")
_MODULE = field_column("module", style="code")
_PLACE = [_NODES, Column[Any]("operators", lambda row: _operators(row.ops), "code"), _MODULE]
_COPIES = Column[Any](
    "copies",
    lambda row: _copies(row) if _copies(row) > 1 else None,
    meaning="how often the model has this very range. One copy was timed",
)
_TIMES: list[Column[Any]] = [
    number_column("A", lambda row: row.a_us, format_time),
    number_column("B", lambda row: row.b_us, format_time),
]
_RATIO = Column[Any](
    "B/A",
    _ratio_text,
    meaning="B's time divided by A's for the range by itself, with the confidence interval in brackets",
    value=lambda row: row.ratio or None,
)
_ERROR = common.error_column("the largest absolute difference between A's outputs and B's")
_BLOCK_LOSS, _BLOCK_LOSS_IN_ALL = _loss_columns(lambda block: block.gap_us)
_RANGE_LOSS, _RANGE_LOSS_IN_ALL = _loss_columns(lambda row: row.lost_us)
_OF_NODES = [
    field_column("node", style="number"),
    field_column("op", style="code"),
    field_column("inputs", style="code", meaning='%3 is the output of node 3, "w" a weight, and "in" an input'),
    field_column("outputs", style="code"),
    _MODULE,
]
_OF_FINDINGS: list[Column[RangeRow]] = [
    *_PLACE,
    _COPIES,
    *_TIMES,
    _RATIO,
    Column(
        "in the model",
        lambda row: _ratio_text(row.inside) or "not confirmed",
        meaning="the same ratio, measured again while the whole model runs",
    ),
    _RANGE_LOSS,
    _RANGE_LOSS_IN_ALL,
    number_column("share", lambda row: row.share, format_share, 1, "its part of what all these ranges lose"),
    common.notes_column(),
]


def document(result: RangeResult) -> Document:
    """Return the model and its settings, what was found, and the machine."""
    model = common.joined([result.model, *(f"{name}={value}" for name, value in result.variables.items())])
    intro = f"The graph of {model} has {plural(result.nodes, 'node')}. {common.settings_text(result.settings)}."
    body = _search(result) if isinstance(result, MinimizeResult) else _range(result)
    return Document(f"opperf {result.kind}", [intro, *body, *map(common.machine, result.environments.values())])


# range


def _range(result: RangeResult) -> Iterator[Part]:
    """Yield the model's nodes, or the nodes of one range and how the backends compare on it."""
    if result.selected is None:
        yield table(_OF_NODES, result.rows)
        return
    if result.rows:
        yield f"A is the backend {result.rows[0].a_backend}, and B is {result.rows[0].b_backend}."
    yield table(_OF_NODES, result.selected)
    yield _ratios_chart(result)
    compiling = "the time that the backend took to compile the range, once"
    columns: list[Column[RangeRow]] = [
        _NODES,
        *_TIMES,
        _RATIO,
        common.verdict_column(),
        _ERROR,
        number_column("compile A", lambda row: row.a_compile_us, format_time, meaning=compiling),
        number_column("compile B", lambda row: row.b_compile_us, format_time, meaning=compiling),
        common.notes_column(),
    ]
    yield table(columns, result.rows, copied=lambda row: row.command)
    yield from _remarks(result.rows)


def _ratios_chart(result: RangeResult) -> Chart:
    """Return a chart of each row's ratio."""
    dots = charts.dots(
        result.rows[:_MOST_DOTS],
        common.ratio_column(),
        interval=lambda row: row.interval,
        label=lambda row: f"nodes {_span(row.range)}",
        detail=lambda row: _operators(row.ops),
        tone=lambda row: charts.tone_of(row.verdict),
        threshold=result.threshold,
    )
    note = "Each range by itself, with its interval: to the right, B is slower."
    note += charts.shown_of(_MOST_DOTS, len(result.rows), "the first")
    return Chart("B's time divided by A's", note, dots, wide=True)


def _remarks(rows: Sequence[RangeRow]) -> Iterator[str]:
    """Yield the rows' reasons, what their intervals rest on, and where they were saved."""
    yield from (f"Nodes {_span(row.range)}: {row.reason}." for row in rows if row.reason)
    for covers in dict.fromkeys(row.interval_covers for row in rows if row.interval):
        yield f"The interval of B/A covers {covers}."
    if saved := [row.file for row in rows if row.file]:
        yield f"Saved as {', '.join(saved)}."


# minimize


def _search(result: MinimizeResult) -> Iterator[Part]:
    """Yield what the search found, the blocks that it began with, and the ranges that gave trouble."""
    a, b = result.backends
    effort = f"The search compiled {plural(result.lowerings, 'range')} in {result.search_s:.0f} s."
    yield f"A is the backend {a}, and B is {b}. {effort}"
    if result.stopped == "interrupt":
        yield "The search was interrupted, so this is the best answer so far."
    elif result.stopped:
        yield f"The budget of {result.budget_s:g} s was too short, so this is the best answer so far. Raise --budget."
    if not result.measured:
        yield "No range could be measured."
    elif result.on == "mismatch":
        yield from _first_mismatch(result)
    else:
        yield from _losses(result)
    yield from _remarks(result.rows)
    yield from (Listing([row.command], [f"To repeat nodes {_span(row.range)}:"]) for row in result.rows)
    yield from _blocks(result)
    troubles = {"Ranges that could not be run": result.failed, "Ranges whose outputs differ": result.mismatched}
    for title, rows in troubles.items():
        yield table([*_PLACE, field_column("reason")], rows, title, most=_MOST_PROBLEMS)


def _no_range(result: MinimizeResult) -> str:
    """Begin a sentence that says that nothing was found, as far as the search got."""
    return "No range of those that were tried" if result.stopped or result.failed else "No range"


def _first_mismatch(result: MinimizeResult) -> Iterator[Part]:
    """Yield the first range on which the backends give different outputs."""
    if not result.rows:
        yield f"{_no_range(result)} gives different outputs."
        return
    yield table([*_PLACE, _ERROR, common.notes_column()], result.rows, "The first range whose outputs differ")
    if where := result.rows[0].where:
        yield f"The first module that is wrong by itself is {where}."


def _losses(result: MinimizeResult) -> Iterator[Part]:
    """Yield the whole model's times, the ranges in which B loses time, and how much of the gap those explain."""
    rows, whole = result.rows, result.whole
    figures = [Figure(f"{len(rows):,}", "range found" if len(rows) == 1 else "ranges found", "bad" if rows else None)]
    if whole:
        a_time, b_time = format_time(whole.a_us), format_time(whole.b_us)
        figures = [Figure(a_time, "the whole model on A"), Figure(b_time, "the whole model on B"), *figures]
        text = f"The whole model takes {a_time} on A and {b_time} on B, a gap of {signed_time(whole.gap_us)}."
        yield f"{text} B is {format_change(whole.ratio)}: B/A is {_ratio_text(whole)}." if whole.ratio else text
    if not rows:
        yield _nothing_confirmed(result)
    yield from (Figures(figures), _losses_chart(result), _ratios_chart(result))
    yield table(_OF_FINDINGS, rows, "Where B loses time", copied=lambda row: row.command)
    for row in rows:
        if others := "; ".join(_span(nodes) for nodes in row.copies or () if nodes != row.range):
            yield f"Identical to nodes {_span(row.range)}, and counted with them: {others}."
    if not whole:
        yield "The whole model was not measured on both backends, so it is not known how much remains unexplained."
    elif rows or whole.verdict == Verdict.SLOWER:
        rest_us = result.unexplained_us or 0
        meaning = "which B wins back elsewhere" if rest_us < 0 else "which no single range explains"
        explained = f"The ranges above lose {format_time(result.explained_us)}. " if rows else ""
        yield f"{explained}The rest of the gap is {signed_time(rest_us)}, {meaning}."
    yield from _unexplained(result)
    yield table(_OF_FINDINGS, result.rejected, "Slower by themselves, but not confirmed inside the model", folded=True)


def _model_us(result: MinimizeResult) -> float:
    """Return the model's time on A, as the sum of its blocks."""
    return sum(block.a_us * block.copies for block in result.survey)


def _nothing_confirmed(result: MinimizeResult) -> str:
    """Say that no range was found, and why blocks that lose time by themselves do not contradict that."""
    text = f"{_no_range(result)} was confirmed to lose {result.threshold * 100:g}% of the model's time or more on B."
    if losing := [block for block in result.survey if block.gap_us > result.threshold * _model_us(result) > 0]:
        losses = [f"nodes {_span(block.range)} ({signed_time(block.gap_us)})" for block in losing]
        text += (
            f" Some blocks lost that much when they were first timed by themselves: {common.some(losses)}."
            " That can be noise, the cost of cutting a block out of the model, or a loss spread over small ranges."
        )
    return text


def _losses_chart(result: MinimizeResult) -> Chart:
    """Return a chart of what B loses along the graph, with a bar over the nodes of each copy of a block or range."""

    def bars(row: RangeRow | Block, spans: Sequence[Nodes], loss: Column[Any]) -> list[Point]:
        return [Point(first, loss.number(row) or 0, Link(row), end=last + 1) for first, last in spans]

    blocks = [bar for block in result.survey for bar in bars(block, block.spans or [block.range], _BLOCK_LOSS)]
    ranges = [bar for row in result.rows if row.lost_us for bar in bars(row, row.copies or [], _RANGE_LOSS)]
    series = [
        PlotSeries("a block that loses by itself", [bar for bar in blocks if bar.y > 0], "blocks", "doubt"),
        PlotSeries("a block that gains by itself", [bar for bar in blocks if bar.y <= 0], "blocks", "good"),
        PlotSeries("a range that was found", ranges, "blocks", "bad"),
    ]
    plot = Plot(Axis("node", "number", log=False), Axis("B loses", "time", log=False), series)
    note = (
        "B's time less A's, and less the fixed cost of a call into B. Blocks are a first look, each timed by itself;"
        " only the ranges that were found are the search's answer."
    )
    return Chart("What B loses along the graph", note, plot, wide=True)


def _blocks(result: MinimizeResult) -> Iterator[Part]:
    """Yield the table of the blocks, and a warning if cutting the model has added to their losses."""
    columns = [*_PLACE, _COPIES, *_TIMES, _RATIO, _BLOCK_LOSS, _BLOCK_LOSS_IN_ALL]
    yield table(columns, result.survey, "The blocks, each timed by itself", folded=True)
    total_us, whole = sum(block.gap_us for block in result.survey), result.whole
    if result.survey and whole and total_us - whole.gap_us > result.threshold * (whole.a_us or 0):
        yield (
            f"The blocks add up to {signed_time(total_us)}. What they lose beyond the whole model is the cost of"
            " cutting it, and is not held against any range."
        )


def _unexplained(result: MinimizeResult) -> Iterator[Part]:
    """Yield how much of the blocks' losses no range explains, and where. Gains elsewhere can hide it from the whole."""
    losing = [block for block in result.survey if block.named_us is not None and block.gap_us > 0]
    lost_us = sum(block.gap_us for block in losing)
    rest_us = sum(block.unnamed_us for block in losing)
    least_us = result.threshold * _model_us(result)
    if not lost_us or (not result.rows and lost_us < least_us):
        return
    yield (
        f"By themselves, the blocks that are slower on B lose {format_time(lost_us)}. The ranges that were found"
        f" account for {1 - rest_us / lost_us:.0%} of that, and {format_time(rest_us)} is unexplained."
    )
    if rest_us <= _NEGLIGIBLE * lost_us:
        return
    columns: list[Column[Block]] = [
        _NODES,
        _MODULE,
        _COPIES,
        _RATIO,
        number_column("all copies lose", lambda block: block.gap_us, format_time),
        number_column("explained", lambda block: block.named_us or None, format_time),
        number_column("unexplained", lambda block: block.unnamed_us, format_time),
    ]
    # As copies, so that the chart's bars open the rows in the table of all blocks.
    places = sorted((copy.copy(block) for block in losing if block.unnamed_us), key=lambda block: -block.unnamed_us)
    yield table(columns, places, "Where the unexplained loss lies")
    yield (
        f"That loss is spread over ranges which each lose under {format_time(least_us)}, or comes from cutting the"
        " model there, or is noise if the interval of B/A includes 1. A lower --threshold finds smaller ranges."
    )


def records(result: RangeResult) -> list[dict[str, Any]]:
    """Return each row with a column for every key that it has in the JSON, known or not."""
    flat_rows = []
    for row, plain in zip(result.rows, as_json(result.rows), strict=True):
        keys = [key for key in _FIRST_COLUMNS if key in plain and row.case] + list(plain)
        flat_rows.append({name: cell for key in keys for name, cell in _cells(row, key, plain[key]).items()})
    return flat_rows


def _cells(row: RangeRow, key: str, value: Any) -> dict[str, Any]:
    """Return the columns that one key of a row becomes. A pair is split, and a list is joined."""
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
