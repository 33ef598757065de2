"""The view of `overhead`: what each layer around an operator adds to a call, and how its time grows with its size.

A *rung* is one way of making the call, such as through a subclass. A *ladder* is the rungs of one call, from the
plain call on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import UNSET

from benchmark.base.units import format_number
from benchmark.base.vocabulary import Status
from benchmark.commands.overhead.rungs import DEVICE, LADDER, PLAIN
from benchmark.results import charts
from benchmark.results.document import Chart, Column, Document, Part, field_column, number_column, table
from benchmark.results.rows.common import KEY_SETTINGS
from benchmark.results.rows.overhead import Event, Fit, OverheadResult, RungRow
from benchmark.results.views import common, several_runs
from benchmark.results.views.common import ends

_POOR_FIT = 0.25  # a line that misses some size's time by more than this share is no description of it
_FIELDS = ("status", "reason", "wall_us", "plain_us", "added_us", "ratio", "max_error")
_FIT_FIELDS = ("fixed_us", "element_us", "crossover_elements", "worst_error")


def document(result: OverheadResult) -> Document:
    """Return a chart of what the rungs add, a table for each ladder, and the fits of time against size."""
    shown = Document("The overhead of a call", [*dict.fromkeys(map(common.machine, result.environments.values()))])
    ladders = _ladders(result.rows)
    shown.parts += _charts(result, ladders)
    columns = _ladder_columns(result.confidence)
    for title, rows in ladders:
        shown.parts.append(table(columns, rows, title, copied=lambda row: row.command))
        shown.parts += [_events(row) for row in rows if row.value("table") is not None]
    fitted = [row for row in result.rows if row.fit is not UNSET]
    shown.parts.append(table(_fit_columns(fitted), fitted, "Time as a fixed cost plus a cost for each element"))
    return shown


def _ladders(rows: Sequence[RungRow]) -> list[tuple[str, list[RungRow]]]:
    """Split the rows into ladders, each of which starts at its plain call. Return each with its title."""
    runs = common.run_columns(rows, lambda row: row.key)
    ladders: list[tuple[str, list[RungRow]]] = []
    for row in rows:
        if row.rung == PLAIN or not ladders:
            conditions = common.joined([common.settings_text(row), *(column.text(row) for column in runs)])
            ladders.append((common.joined([row.call or row.op, conditions], ": "), []))
        ladders[-1][1].append(row)
    return ladders


def _nanoseconds(us: float, sign: str = "") -> str:
    """Show a time in nanoseconds, so that the rungs can be compared digit by digit."""
    return f"{round(us * 1000):{sign},} ns"


def _signed_nanoseconds(us: float) -> str:
    """Show a difference of times in nanoseconds, with its sign."""
    return _nanoseconds(us, "+")


def _percent_added(ratio: float) -> str:
    """Show a ratio to the plain call as the percentage that it adds."""
    return f"{ratio - 1:+,.{0 if abs(ratio - 1) >= 0.9995 else 1}%}"


def _over_plain(field: str) -> Callable[[RungRow], Any]:
    """Return a function that reads a field which compares a rung with the plain call. That call itself has none."""
    return lambda row: None if row.rung == PLAIN else row.value(field)


_ADDED = number_column(
    "added",
    _over_plain("added_us"),
    _signed_nanoseconds,
    meaning="how much longer a call takes than the plain call, with the two timed alternately",
)


def _ladder_columns(confidence: float) -> list[Column[RungRow]]:
    """Return the columns of a ladder."""
    interval = _over_plain("added_interval_us")
    return [
        field_column("rung", style="code", meaning="one way of making the call"),
        number_column("time", lambda row: row.wall_us, _nanoseconds),
        _ADDED,
        Column(
            "interval",
            lambda row: common.interval_text(interval(row), _signed_nanoseconds),
            meaning=f"the {confidence:.0%} confidence interval of what is added, over fresh processes",
        ),
        number_column("added %", _over_plain("ratio"), _percent_added),
        Column("what it is", _description, "text"),
        common.notes_column(lambda row: None if row.status == Status.OK else f"{row.status}: {row.reason}"),
    ]


def _description(row: RungRow) -> str:
    """Say how a rung makes the call. A user's own rung has only its name."""
    return f"on {row.value('device')}" if row.rung == DEVICE else LADDER.get(row.rung, "")


def _charts(result: OverheadResult, ladders: Sequence[tuple[str, list[RungRow]]]) -> list[Chart]:
    """Return what each rung adds, and each rung over time in merged results."""
    added = {}
    for number, (title, rows) in enumerate(ladders, 1):
        name = f"{title} ({number})" if title in added else title
        added[name] = charts.dots(
            rows, _ADDED, lambda row: row.added_interval_us, lambda row: row.rung, _description, unit="time"
        )
    over_time = several_runs.over_time(
        several_runs.histories(result, lambda row: row.key),
        common.conditions_namer(result, result.rows),
        lambda row: [("", row.wall_us, None)],
        charts.Axis("time of a call", "time", log=False),
    )
    note = "How much longer a call takes than the plain call, with its interval."
    return [Chart("What each layer adds", note, added, wide=True), over_time]


def _events(row: RungRow) -> Part:
    """Return what the profiler saw in one call of a rung."""
    if not (events := row.value("table")):
        return f"The profiler sees no event in {row.case}."
    columns: list[Column[Event]] = [
        field_column("name", "event", "code"),
        number_column("calls", lambda event: event.calls, format_number),
        number_column(
            "self CPU", lambda event: event.self_cpu_us, _nanoseconds, meaning="without the events inside it"
        ),
        number_column("total CPU", lambda event: event.cpu_us, _nanoseconds),
    ]
    return table(columns, events, f"One call of {row.case} under the profiler, which slows it", folded=True)


def _fit_columns(rows: Sequence[RungRow]) -> list[Column[RungRow]]:
    """Return the columns of the straight lines that were fitted to each call's time at several sizes."""

    def of_fit(heading: str, field: str, show: Callable[[float], str], meaning: str = "") -> Column[RungRow]:
        return number_column(heading, lambda row: _fit_value(row, field), show, meaning=meaning)

    def per_element(us: float) -> str:
        return f"{format_number(us * 1000)} ns"

    def elements(count: float) -> str:
        return f"{format_number(count, 2)} elements"

    return [
        field_column("call", style="code"),
        *map(common.setting_column, common.varying_settings(rows)),
        of_fit("fixed cost", "fixed_us", _nanoseconds),
        of_fit("each element", "element_us", per_element, "the cost of one more element in the largest input"),
        Column("its interval", lambda row: common.interval_text(_fit_value(row, "element_interval_us"), per_element)),
        of_fit("equal at", "crossover_elements", elements, "the size below which most of the time is the fixed cost"),
        of_fit("worst error", "worst_error", "{:.0%}".format, "how far this formula is from any measured time"),
        Column("notes", lambda row: _fit_note(row.value("fit")), "text"),
    ]


def _fit_value(row: RungRow, field: str) -> Any:
    """Return a field of a row's fit, or None if it has no fit."""
    return row.fit.value(field) if isinstance(row.fit, Fit) else None


def _fit_note(fit: Fit | None) -> str:
    """Say what is missing from a fit, or wrong with it."""
    if fit is None:
        return "no fit: the call does not run on larger tensors"
    if fit.worst_error > _POOR_FIT:
        return "the times are not on a straight line; the JSON has each size"
    if not fit.crossover_elements:
        return f"still mostly the fixed cost at {fit.sizes[-1].elements:,} elements"
    return ""


def records(result: OverheadResult) -> list[dict[str, Any]]:
    """Return a flat row for each rung, with the fit of its call if it has one."""
    settings = result.keys_among(*KEY_SETTINGS)
    return [
        {
            **row.values("op", "rung", "call", *settings, *_FIELDS),
            **ends(row.added_interval_us, "added_low_us", "added_high_us"),
            **ends(row.interval),
            **{f"fit_{name}": _fit_value(row, name) for name in _FIT_FIELDS},
            "flags": " ".join(row.flags),
            **row.values("environment", "command"),
        }
        for row in result.rows
    ]
