"""The parts of a view that say where a trace's time went, and what changed between two traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from benchmark.base.units import format_number, format_time
from benchmark.base.vocabulary import IdleCause
from benchmark.results import charts
from benchmark.results.charts import Axis, Link, Plot, PlotSeries, Timeline, TimeSpan
from benchmark.results.document import Chart, Column, Part, field_column, number_column, table
from benchmark.results.rows.diagnosis import (
    Breakdown,
    DeviceTimeline,
    IdleTime,
    Limits,
    RankedCall,
    Rates,
    StepAccount,
    StepPart,
)

# Text and Markdown print so many rows of each table. The page and the JSON have all.
_MOST_STEPS = 8
_MOST_CULPRITS = 6
_MOST_GAPS = 3
_MOST_CALLS = 8
_MOST_PARTS = 8
# A part of the compact timeline counts as busy from this share on, and as idle up to one less this.
_MOSTLY = 0.9
# Culprits and gaps are listed from this share of idle time on.
_WORTH_LISTING = 0.02
_KERNEL_WIDTH = 120

_CAUSES = {str(cause): cause for cause in IdleCause}
_CAUSE = Column[IdleTime](
    "cause", lambda row: row.cause, "choice", terms=lambda row: [_CAUSES[row.cause]] if row.cause in _CAUSES else []
)
_IDLE: Column[Any] = number_column("idle", lambda row: row.idle_us, format_time)
_START: Column[Any] = number_column(
    "start", lambda row: row.start_us, lambda time: _signed(time), meaning="the time since the device's first kernel"
)
_CULPRIT = [field_column("op", "at", "code"), field_column("line", "in", "code")]
_SAVABLE: Column[Any] = number_column(
    "could save", lambda row: row.savable_us, format_time, meaning="how much sooner they would end at that limit"
)


class _Share(NamedTuple):
    """One way in which a device spent its time."""

    name: str
    time_us: float
    span_us: float
    cause: IdleCause | None = None


def device_parts(timeline: Sequence[DeviceTimeline]) -> list[Part]:
    """Return how each device spent its time, and who is behind the idle part."""
    parts: list[Part] = []
    for device in timeline:
        name = f"device {device.device}"
        shares = _shares(device)
        time: Column[Any] = number_column("time", lambda row: row.time_us, format_time)
        columns = [
            Column[_Share]("it was", lambda row: row.name, "text", terms=lambda row: [row.cause] if row.cause else []),
            time,
            number_column("%", lambda row: 100 * row.time_us / (row.span_us or 1), "{:.1f}".format),
        ]
        total = _Share("total", device.span_us, device.span_us)
        parts += [
            Chart(
                f"The time of {name}",
                "From its first kernel to its last.",
                charts.breakdown(shares, time, lambda row: row.name),
            ),
            Chart(
                f"The timeline of {name}", "Its longest gaps are coloured by their cause.", _timeline(device), wide=True
            ),
            table(columns, shares, f"The time of {name}, from its first kernel to its last", totals=[total]),
        ]
        if len(device.steps) > 1:
            parts.append(_steps_table(device.steps, name))
        if _idles(device):
            title = f"Where {name} is kept idle"
            parts.append(table([_CAUSE, _IDLE, *_CULPRIT], device.culprits, title, most=_MOST_CULPRITS))
            parts.append(table([_START, _IDLE, _CAUSE, *_CULPRIT], device.gaps, "Its longest gaps", most=_MOST_GAPS))
    return parts


def _idles(device: DeviceTimeline) -> bool:
    """Return whether a device's longest gaps or main culprits are worth listing."""
    listed_us = max(sum(entry.idle_us for entry in entries) for entries in (device.culprits, device.gaps))
    return max(device.idle_us, listed_us) > _WORTH_LISTING * device.span_us


def _shares(times: Breakdown) -> list[_Share]:
    """Return the parts of a span that are not empty. They add up to it."""
    exposed_us = times.exposed_communication_us
    shares = [
        _Share("busy", times.busy_us - exposed_us, times.span_us),
        _Share("only communicating", exposed_us, times.span_us),
    ]
    for cause, idle_us in sorted(times.idle_us_by_cause.items(), key=lambda item: -item[1]):
        shares.append(_Share(f"idle: {cause}", idle_us, times.span_us, _CAUSES.get(cause)))
    return [share for share in shares if share.time_us > 0]


def _timeline(device: DeviceTimeline) -> Timeline:
    """Return one lane that shows how busy the device was, and one with its longest gaps."""
    part_us = device.span_us / max(len(device.busy_shares), 1)
    spans = []
    for number, share in enumerate(device.busy_shares):
        if share > 1 - _MOSTLY:
            kind = "busy" if share >= _MOSTLY else "partly busy"
            spans.append(TimeSpan("kernels", number * part_us, (number + 1) * part_us, kind, f"{share:.0%} busy"))
    spans.sort(key=lambda span: span.kind)  # so that "busy" has the colour that it has in the breakdown
    gaps = device.gaps if _idles(device) else []
    for gap in gaps:
        start_us = gap.start_us or 0
        spans.append(TimeSpan("gaps", start_us, start_us + gap.idle_us, gap.cause, gap.op or gap.line or "", Link(gap)))
    return Timeline(spans)


def _steps_table(steps: Sequence[Breakdown], device: str) -> Part:
    """Return a table of how the device spent each step."""
    numbers = {id(step): number for number, step in enumerate(steps, 1)}

    def time_column(heading: str, time_us: Callable[[Breakdown], float | None]) -> Column[Breakdown]:
        return number_column(heading, lambda step: time_us(step) or None, format_time)

    def idle_column(cause: str) -> Column[Breakdown]:
        column = time_column(f"idle: {cause}", lambda step: step.idle_us_by_cause.get(cause))
        return replace(column, meaning=_CAUSES[cause].meaning)

    columns = [
        Column[Breakdown]("step", lambda step: numbers[id(step)]),
        time_column("elapsed", lambda step: step.span_us),
        time_column("busy", lambda step: step.busy_us - step.exposed_communication_us),
        time_column("only communicating", lambda step: step.exposed_communication_us),
        *map(idle_column, _CAUSES),
    ]
    return table(columns, steps, f"The steps on {device}, each with the time before its first kernel", most=_MOST_STEPS)


def rate_columns(rates: Callable[[Any], Rates], prefix: str = "", spare: int = 0) -> list[Column[Any]]:
    """Return the columns for the rates of a row, its bound, and the share of that limit."""

    def bound(row: Any) -> str | None:
        share = rates(row).limit_share
        return rates(row).bound if share is None else f"{rates(row).bound} {share:.0%}"

    meaning = (
        "what limits the calls (compute, memory, the overhead of starting a kernel, or a transfer to the host), and "
        "how much of that limit they reach"
    )
    return [
        number_column(f"{prefix}GFLOP/s", lambda row: rates(row).gflop_per_s, format_number, spare and spare + 1),
        number_column(f"{prefix}GB/s", lambda row: rates(row).gb_per_s, format_number, spare and spare + 1),
        Column(f"{prefix}bound", bound, "text", spare, meaning),
    ]


def limit_parts(limits: Limits) -> list[Part]:
    """Return the calls that are furthest from the hardware's limit, and their roofline."""
    gflop_per_s, *_ = rates = rate_columns(lambda row: row)
    intensity: Column[Any] = number_column(
        "FLOPs a byte", lambda row: (row.flops or 0) / (row.bytes_moved or 1) or None, format_number, spare=1
    )
    columns: list[Column[RankedCall]] = [
        field_column("op", style="code"),
        field_column("direction", "pass", "choice"),
        Column("call", lambda row: f"{row.call} {row.shape}", "code"),
        number_column("calls", lambda row: row.calls, "{:,}".format, spare=2),
        number_column("device", lambda row: row.device_us, format_time),
        intensity,
        *rates,
        _SAVABLE,
    ]
    guides, note = [], "Each point is a call with one set of shapes."
    if peaks := limits.peaks:
        guides = charts.roofs(max(peaks.tflop_per_s.values(), default=0) * 1000, {"": peaks.gb_per_s})[-1:]
        for dtype in ("f32", "bf16" if "bf16" in peaks.tflop_per_s else "f16"):
            if dtype in peaks.tflop_per_s:
                guides.append(charts.Guide(f"{dtype} peak", peaks.tflop_per_s[dtype] * 1000, 0))
        note += f" The lines are the published peaks ({peaks.source})."
    series = [
        PlotSeries(direction, charts.points(calls, intensity, gflop_per_s))
        for direction, calls in charts.grouped(limits.calls, lambda row: row.direction).items()
    ]
    plot = Plot(Axis("FLOPs a byte", "number"), Axis("GFLOP/s", "number"), series, guides)
    title = "Furthest from the hardware's limit" if limits.peaks else "The rates of the costliest calls"
    return [Chart("Roofline", note, plot), table(columns, limits.calls, title, most=_MOST_CALLS)]


def account_parts(account: StepAccount, sides: tuple[str, str]) -> list[Part]:
    """Return a sentence and tables that account for the change in a step's time."""
    step = account.step
    idle = [StepPart(name=f"idle: {part.name}", a_us=part.a_us, b_us=part.b_us) for part in account.idle]
    everything = sorted([*account.operators, *idle], key=lambda part: -abs(part.change_us))
    before, after = format_time(step.a_us), format_time(step.b_us)
    sentence = f"A step takes {after}, against {before} before ({_signed(step.change_us, '+')})."
    if largest := [f"{part.name} ({_signed(part.change_us, '+')})" for part in everything[:3] if part.change_us]:
        sentence += f" The largest changes are in {', '.join(largest)}."

    def parts_table(heading: str, parts: Sequence[StepPart], title: str, totals: Sequence[StepPart] = ()) -> Part:
        columns: list[Column[StepPart]] = [
            Column(heading, lambda part: part.name[:_KERNEL_WIDTH], "code"),
            number_column(sides[0], lambda part: part.a_us, _signed),
            number_column(sides[1], lambda part: part.b_us, _signed),
            number_column("change", lambda part: part.change_us, lambda time: _signed(time, "+")),
        ]
        return table(columns, parts, title, most=_MOST_PARTS, totals=totals)

    parts = [sentence, parts_table("part", everything, "The time of a step, by operator and idle cause", [step])]
    if account.kernels:
        heading = "kind of kernel" if account.kernels_by_kind else "kernel"
        parts.append(parts_table(heading, account.kernels, f"Its busy time, by {heading}"))
    return parts


def _signed(time_us: float, plus: str = "") -> str:
    """Show a time that may be negative. `plus` goes before a positive one."""
    if not time_us:
        return "0"
    return f"{plus if time_us > 0 else '-'}{format_time(abs(time_us))}"
