"""Each operator's ladder, its fit of time against size, and the profiler's view of its rungs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import UNSET

from benchmark.base.vocabulary import Status
from benchmark.commands.overhead.rungs import DEVICE, LADDER, PLAIN
from benchmark.results.document import Column, Document, Table, field_column, table
from benchmark.results.rows.common import KEY_SETTINGS
from benchmark.results.rows.overhead import Event, Fit, OverheadResult, RungRow
from benchmark.results.views.common import ends, machine, setting_column, settings_text, varying_settings

_POOR_FIT = 0.25
_FIELDS = ("status", "reason", "wall_us", "plain_us", "added_us", "ratio", "max_error")
_FIT_FIELDS = ("fixed_us", "element_us", "crossover_elements", "worst_error")


def document(result: OverheadResult) -> Document:
    shown = Document("The overhead of a call")
    shown.parts += dict.fromkeys(machine(one) for one in result.environments.values())
    ladders = _ladders(result.rows)
    for rows in ladders:
        shown.parts.append(table(_columns(), rows, f"{rows[0].call or rows[0].op}: {settings_text(rows[0])}"))
        shown.parts += [_events(row) for row in rows if row.value("table") is not None]
    if any(row.interval for row in result.rows):
        level = f"{result.confidence:.0%}"
        shown.parts.append(
            f"Added is over the plain call, from paired slices. Intervals ({level}) cover fresh processes."
        )
    if fitted := [row for row in result.rows if row.fit is not UNSET]:
        shown.parts.append(table(_fit_columns(fitted), fitted, "Time against the elements of the largest input"))
    return shown


def _ladders(rows: Sequence[RungRow]) -> list[list[RungRow]]:
    """Each starts at its plain call."""
    ladders: list[list[RungRow]] = []
    for row in rows:
        if row.rung == PLAIN or not ladders:
            ladders.append([])
        ladders[-1].append(row)
    return ladders


def _ns(us: float | None, sign: str = "") -> str:
    return "" if us is None else f"{round(us * 1000):{sign},}"


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+,.{0 if abs(ratio - 1) >= 0.9995 else 1}%}"


def _over_plain(key: str, show: Callable[[Any], str]) -> Callable[[RungRow], str]:
    return lambda row: "" if row.value(key) is None or row.rung == PLAIN else show(row.value(key))


def _columns() -> list[Column[RungRow]]:
    return [
        field_column("rung", style="code"),
        Column("ns", lambda row: _ns(row.wall_us)),
        Column("added ns", _over_plain("added_us", lambda us: _ns(us, "+"))),
        Column("interval", _over_plain("added_interval_us", lambda both: " to ".join(_ns(end, "+") for end in both))),
        Column("added", _over_plain("ratio", _percent)),
        Column("what", _what, "text"),
    ]


def _what(row: RungRow) -> str:
    if row.status != Status.OK:
        return f"{row.status}: {row.reason}"
    what = f"on {row.value('device')}" if row.rung == DEVICE else LADDER.get(row.rung, "")
    return " ".join([what, *(f"({flag})" for flag in row.flags)]).strip()


def _events(row: RungRow) -> Table | str:
    if not (events := row.value("table")):
        return f"The profiler sees no event in {row.case}."
    columns: list[Column[Event]] = [
        field_column("name", "event", "code"),
        Column("calls", lambda event: f"{event.calls:.3g}"),
        Column("self CPU ns", lambda event: _ns(event.self_cpu_us)),
        Column("total CPU ns", lambda event: _ns(event.cpu_us)),
    ]
    return table(columns, events, f"One call of {row.case} under the profiler, which slows it", folded=True)


def _fit_columns(rows: Sequence[RungRow]) -> list[Column[RungRow]]:
    def cell(key: str, show: Callable[[Any], str]) -> Callable[[RungRow], str]:
        return lambda row: "" if (value := _of_fit(row, key)) is None else show(value)

    def per_element(us: float) -> str:
        return f"{us * 1000:,.0f}" if us >= 0.1 else f"{us * 1000:.3g}"

    return [
        field_column("call", style="code"),
        *(setting_column(name, name) for name in varying_settings(rows)),
        Column("fixed ns", cell("fixed_us", _ns)),
        Column("ns an element", cell("element_us", per_element)),
        Column("interval", cell("element_interval_us", lambda both: " to ".join(map(per_element, both)))),
        Column("work overtakes at", cell("crossover_elements", lambda count: f"{float(f'{count:.2g}'):,.0f}")),
        Column("worst error", cell("worst_error", "{:.0%}".format)),
        Column("note", lambda row: _fit_note(row.value("fit")), "text"),
    ]


def _of_fit(row: RungRow, key: str) -> Any:
    return row.fit.value(key) if isinstance(row.fit, Fit) else None


def _fit_note(fit: Fit | None) -> str:
    if fit is None:
        return "no fit: the call does not run on larger tensors"
    if fit.worst_error > _POOR_FIT:
        return "not a straight line; see the sizes in the JSON"
    return "" if fit.crossover_elements else f"not overtaken up to {fit.sizes[-1].elements:,}"


def records(result: OverheadResult) -> list[dict[str, Any]]:
    settings = result.keys_among(*KEY_SETTINGS)
    return [
        {
            **row.values("op", "rung", "call", *settings, *_FIELDS),
            **ends(row.added_interval_us, "added_low_us", "added_high_us"),
            **ends(row.interval),
            **{f"fit_{name}": _of_fit(row, name) for name in _FIT_FIELDS},
            "flags": " ".join(row.flags),
            **row.values("environment", "command"),
        }
        for row in result.rows
    ]
