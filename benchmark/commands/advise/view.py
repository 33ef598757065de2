"""The view of `advise`: a table of the gains that were confirmed, and each as Python to paste."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from benchmark.base.errors import one_line
from benchmark.base.settings import SETTINGS
from benchmark.base.units import format_bytes, format_change, format_number, format_time, plural
from benchmark.base.vocabulary import SuggestionKind
from benchmark.commands.advise.format import AdviceResult, AdviceRow, Searched
from benchmark.results import charts
from benchmark.results.document import Chart, Column, Document, Listing, field_column, number_column, table
from benchmark.results.views import common

_MOST_NAMED = 10  # cases without a gain
_MOST_DOTS = 25
_WIDEST_CELL = 48  # characters of the original code in the table
_WIDEST_CASE = 240
_WIDEST_COMMENT = 400
_KINDS = {kind.value: kind for kind in SuggestionKind}
_EDITS_OF_LINES = (SuggestionKind.OPTIMIZER, SuggestionKind.SYNCHRONISATION)
_RATIO = common.ratio_column("the suggestion's time divided by the original's. 0.25 means 4 times faster")


def document(result: AdviceResult) -> Document:
    """Return the gains, with those that cost precision apart, and what was tried for the cases without one."""
    numbers = {id(row): number for number, row in enumerate(result.rows, 1)}
    shown = Document("opperf advise", [_summary(result), *common.conditions_paragraphs(result, result.rows)])
    shown.parts.append(_chart(result.rows, numbers))
    for lowers_precision, title in ((False, None), (True, "With lower precision")):
        rows = [row for row in result.rows if row.lowers_precision == lowers_precision]
        shown.parts.append(table(_columns(numbers), rows, title, details=_DETAILS, copied=_code))
        shown.parts += [Listing(_code(row), list(_comments(numbers[id(row)], row))) for row in rows]
    helped = {row.case for row in result.rows}
    shown.parts += _without_gain([searched for searched in result.searched if searched.case not in helped])
    return shown


def _summary(result: AdviceResult) -> str:
    """Count the gains and the cases."""
    cases = plural(len(result.searched), "case")
    if result.searched and not any(searched.is_measured for searched in result.searched):
        text = f"Could not run {cases}."
    elif result.rows:
        text = f"Found and confirmed {plural(len(result.rows), 'faster way')} for {cases}."
    else:
        text = f"Found no faster way for {cases}."
    if result.unreached:
        text += f" The budget did not reach {plural(result.unreached, 'more case')}; raise --budget."
    return text if result.complete else f"{text} The run was interrupted."


def _columns(numbers: dict[int, int]) -> list[Column[AdviceRow]]:
    """Return the columns of a table of gains. `numbers` has each row's number, by its id."""

    def kinds(row: AdviceRow) -> list[SuggestionKind]:
        return [_KINDS[kind] for kind in row.kind.split(", ") if kind in _KINDS]

    return [
        Column("#", lambda row: numbers[id(row)]),
        Column("kind", lambda row: row.kind, "choice", terms=kinds),
        Column("instead of", lambda row: one_line(row.original, _WIDEST_CELL), "code"),
        number_column("calls", lambda row: row.count or None, "{:,}".format),
        number_column(
            "time", lambda row: row.a_us or None, format_time, meaning="the time of one call of the original"
        ),
        _RATIO,
        common.interval_column(spare=2),
        number_column("saves", lambda row: row.saved_us or None, format_time, meaning="the time saved in all calls"),
        number_column("backward", lambda row: row.backward_ratio or None, format_number, 1, "the ratio for backward"),
        common.notes_column(),
    ]


_DETAILS = [
    field_column("case", style="code"),
    field_column("where", style="code"),
    field_column("caveat"),
    field_column("command", "to measure it again", "code"),
]


def _chart(rows: Sequence[AdviceRow], numbers: dict[int, int]) -> Chart:
    """Return a chart of each suggestion's ratio."""
    dots = charts.dots(
        rows[:_MOST_DOTS],
        _RATIO,
        interval=lambda row: row.interval,
        label=lambda row: f"{numbers[id(row)]}. {one_line(row.suggestion, _WIDEST_CASE)}",
        detail=lambda row: common.joined([row.kind, row.lowers_precision and "lower precision"]),
        tone=lambda row: "good",
    )
    note = "Each suggestion's time divided by the original's, with its interval: the further left, the faster."
    return Chart("Gains", note + charts.shown_of(_MOST_DOTS, len(rows), "the first"), dots, wide=True)


def _code(row: AdviceRow) -> list[str]:
    """Return the lines of a suggestion, as they are pasted."""
    return row.python.splitlines()


def _comments(number: int, row: AdviceRow) -> Iterator[str]:
    """Yield the lines above a suggestion's code: its gain, where it applies, and what it costs."""
    yield f"Suggestion {number} is {format_change(row.ratio)} than {one_line(row.case, _WIDEST_CASE)}"
    facts = []
    if row.max_error is not None:
        facts.append(f"max error {row.max_error:.2g}")
    if row.relative_error is not None:
        facts.append(f"typical error {format_number(100 * row.relative_error)}% of the outputs' standard deviation")
    if row.a_bytes is not None and row.b_bytes is not None:
        facts.append(f"peak memory {format_bytes(row.b_bytes)}, where the original takes {format_bytes(row.a_bytes)}")
    place = row.where and f"in {row.where}"
    if row.kind in _EDITS_OF_LINES:
        separator = "; " if row.kind == SuggestionKind.SYNCHRONISATION else " "  # several statements, or one
        place = f"{place}, in place of: {separator.join(row.original.splitlines())}"
    elif row.kind == SuggestionKind.WEIGHT_DTYPE:
        place = f"the weights as {row.suggestion!r}"
    elif row.kind == SuggestionKind.WEIGHT_LAYOUT:
        place = f"the layout {row.suggestion!r}"
    for line in (place, "; ".join(facts), _cost_in_training(row), row.caveat):
        if line:
            yield one_line(line, _WIDEST_COMMENT)


def _cost_in_training(row: AdviceRow) -> str | None:
    """Say what a suggestion costs in training, if it makes backward slower."""
    if not (row.both_ratio and row.backward_ratio and row.backward_interval and row.backward_interval[0] > 1):
        return None
    text = f"backward is {format_change(row.backward_ratio)}, and both passes together are"
    text += f" {format_change(row.both_ratio)}"
    return f"not for training: {text}" if row.both_ratio > 1 else text


def _without_gain(cases: Sequence[Searched]) -> Iterator[str]:
    """Yield what was tried for the cases without a gain. Among many, only those that could not run are named."""
    named = cases
    if len(cases) > _MOST_NAMED:
        named = [searched for searched in cases if not searched.is_measured][:_MOST_NAMED]
    for searched in named:
        case = one_line(searched.case, _WIDEST_CASE) + (f" ({searched.reason})" if searched.reason else "")
        if searched.is_measured:
            yield f"Nothing faster was found for {case}.{_what_was_tried([searched])}"
        else:
            yield f"Could not run {case}."
    if others := [searched for searched in cases if searched not in named]:
        count = plural(len(others), "more case" if named else "case")
        yield f"Nothing faster was found for {count}.{_what_was_tried(others)}"


def _what_was_tried(cases: Sequence[Searched]) -> str:
    """Return a sentence that counts the rewrites which were tried, by kind, with a space before it."""
    counts = sum((Counter(searched.tried) for searched in cases), Counter[str]())
    if not counts:
        return "" if all(searched.reason for searched in cases) else " No known rewrite applies."
    kinds = [f"{_KINDS[kind].meaning if kind in _KINDS else kind} ({count:,})" for kind, count in counts.most_common()]
    return f" Tried {plural(counts.total(), 'rewrite')}: {', '.join(kinds)}."


def records(result: AdviceResult) -> list[dict[str, Any]]:
    """Return a flat row for each suggestion."""
    return [
        {
            **row.values("case", "kind", "suggestion"),
            "settings": " ".join(f"{name}={value}" for name, value in row.changes.items()),
            **row.values("original", "python", "ratio"),
            **common.ends(row.interval),
            **row.values("a_us", "b_us", "count", "saved_us", "backward_ratio"),
            **common.ends(row.backward_interval, "backward_ratio_low", "backward_ratio_high"),
            "both_ratio": row.both_ratio,
            **row.values("a_bytes", "b_bytes", "max_error", "caveat", "lowers_precision", "where"),
            "relative_error": row.relative_error,
            "flags": " ".join(row.flags),
            **row.values(*SETTINGS, *result.keys_among("created"), "command"),
        }
        for row in result.rows
    ]
