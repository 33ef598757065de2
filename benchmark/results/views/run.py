"""Times of cases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from benchmark.base.settings import PASSES, SETTINGS
from benchmark.base.units import format_bytes, format_count, format_time, plural
from benchmark.base.vocabulary import Flag, Status
from benchmark.results.document import Column, Document, field_column, table
from benchmark.results.rows.run import Pass, PassColumns, RunResult, RunRow
from benchmark.results.views import common

_FEW = 12  # rows, which need no headings of categories between them
_UNLIKE_CPU = 0.25
_NOTABLE_FAULTS = 0.05
_MOSTLY_FAULTS = 0.5
_SHORT = {"forward": "fwd", "backward": "bwd"}
_ALWAYS = ("op_us", "first_us", "peak_bytes")  # are columns, even where no pass has them


def document(result: RunResult) -> Document:
    rows = result.rows
    _, distinct = _machines(result)
    shown = Document("Operator times")
    shown.parts += [f"[{n}] {text}" if len(distinct) > 1 else text for n, text in enumerate(distinct, 1) if text]
    shown.parts += filter(None, [common.shared_settings(rows)])
    columns, compared = row_columns(result), _is_compared(rows)
    categories = dict.fromkeys(row.category for row in rows)
    if len(rows) > _FEW and len(categories) > 1 and not any(row.count for row in rows):
        shown.parts += [table(columns, [r for r in rows if r.category == name], name) for name in categories]
    else:
        shown.parts.append(table(columns, rows))
    shown.parts += filter(None, [_summary(result), step_total(rows), " ".join(_legend(rows))])
    if not compared and any(one.limit_share for row in rows for one in row.passes):
        shown.parts.append("bound: what limits the call, and the share of this machine's measured limit it reaches.")
    if any(_fault_share(one) > _MOSTLY_FAULTS for row in rows for one in row.passes):
        shown.parts.append("Where the bound is page faults, the share is their part of the time.")
    return shown


def step_total(rows: list[RunRow]) -> str | None:
    """Add up the cases of a model's step, if the rows are those of one run under one set of settings."""
    if not any(Flag.IN_STEP in row.flags for row in rows) or len({row.case for row in rows}) < len(rows):
        return None
    totals = {name: sum((row.count or 0) * (row.of(name).time_us or 0) for row in rows) for name in PASSES}
    parts = [f"{format_time(total_us)} {name}" for name, total_us in totals.items() if total_us]
    return f"With their counts, the calls add up to {' and '.join(parts)}."


def _machines(result: RunResult) -> tuple[dict[str | None, str], list[str]]:
    """By environment, and the distinct ones."""
    machines = common.machines(result.environments)
    return machines, list(dict.fromkeys(machines.get(row.environment, "") for row in result.rows))


def _is_compared(rows: list[RunRow]) -> bool:
    """Where backends stand side by side, their speed-ups take the place of the profiler's times and the bounds."""
    return bool(rows) and all(row.baseline for row in rows)


def row_columns(result: RunResult) -> list[Column[RunRow]]:
    rows, (machines, distinct) = result.rows, _machines(result)
    columns: list[Column[RunRow]] = [
        Column("case", lambda row: common.short_case(row.case), "code"),
        *(common.setting_column(name, name.replace("_", " ")) for name in common.varying_settings(rows)),
        *common.run_columns(rows, lambda row: row.key),
    ]
    if len(distinct) > 1:
        columns.append(Column("on", lambda row: f"[{distinct.index(machines.get(row.environment, '')) + 1}]"))
    columns += [field_column("count", style="number"), Column("count × time", _weighted)]
    columns += [column for name in PASSES for column in _pass_columns(name, rows)]
    columns += [Column("peak", _peak, spare=1), common.ERROR, Column("compile", _compile)]
    return [*columns, Column("notes", _notes, "text")]


def _has_kernels(row: RunRow, one: Pass) -> bool:
    """Return whether the pass's `op_us` is the time of an accelerator's kernels."""
    is_by_device = one.kernels_us or Flag.BY_GRAPH in row.flags or Flag.BY_EVENTS in row.flags
    return bool(one.op_us and is_by_device) and row.value("device") != "cpu"


def _pass_columns(name: str, rows: list[RunRow]) -> list[Column[RunRow]]:
    short = _SHORT[name]

    def operator_time(row: RunRow, of_kernels: bool) -> str:
        return format_time(row.of(name).op_us) if _has_kernels(row, row.of(name)) == of_kernels else ""

    heading = f"{short} elapsed" if any(_has_kernels(row, one) for row in rows for one in row.passes) else name
    elapsed = Column[RunRow](heading, lambda row: time_text(row.of(name)) or _why_blank(row, name))
    kernels = Column[RunRow](f"{short} kernels", lambda row: operator_time(row, of_kernels=True))
    instructions = Column[RunRow](f"{short} instructions", lambda row: format_count(row.of(name).instructions))
    faults = Column[RunRow](f"{short} page faults", lambda row: _fault_share_text(row.of(name)), spare=1)
    speedup = Column[RunRow](
        f"{short} speed-up", lambda row: _speedup(row.of(name), row.baseline == row.value("backend"))
    )
    if _is_compared(rows):
        return [elapsed, kernels, instructions, faults, speedup]
    return [
        elapsed,
        kernels,
        instructions,
        Column(f"{short} CPU", lambda row: _cpu(row.of(name)), spare=1),
        faults,
        Column(f"{short} op", lambda row: operator_time(row, of_kernels=False), spare=3),
        Column(f"{short} bound", lambda row: bound_text(row.of(name)), "text"),
        Column(f"{short} rate", lambda row: _rate(row.of(name)), spare=2),
        speedup,
    ]


def _cpu(one: Pass) -> str:
    """Only where it says more than the time beside it."""
    is_unlike = one.cpu_us is not None and one.best_us and abs(one.cpu_us / one.best_us - 1) > _UNLIKE_CPU
    return format_time(one.cpu_us) if is_unlike else ""


def _fault_share(one: Pass) -> float:
    return (one.page_fault_us or 0) / one.best_us if one.best_us else 0


def _fault_share_text(one: Pass) -> str:
    """Show the share of the time that page faults take, where it matters."""
    return f"{_fault_share(one):.0%}" if _fault_share(one) >= _NOTABLE_FAULTS else ""


def _why_blank(row: RunRow, name: str) -> str:
    if row.is_withheld and row.of(name).visits == 0:
        return "withheld"
    if name == "backward" and row.no_gradient:
        return "no gradient"
    return "see notes" if name == row.failed_pass else ""


def _speedup(one: Pass, is_baseline: bool) -> str:
    """Pairing makes a speed-up surer than the times beside it, so it shows its own interval."""
    if is_baseline or not one.speedup:
        return ""
    if one.kernels_speedup:
        return f"{one.speedup:.3g}×, kernels {one.kernels_speedup:.3g}×"
    if one.returned_speedup:
        return f"{one.speedup:.3g}× or {one.returned_speedup:.3g}×"
    spread = _spread(one.speedup, one.speedup_interval)
    return f"{one.speedup:.{2 if one.speedup >= 0.1 else 4}f}× {spread}"


def _compile(row: RunRow) -> str:
    return format_time(row.compile_us) + (" cached" if row.compile_cached else "")


def _legend(rows: list[RunRow]) -> Iterator[str]:
    baselines = dict.fromkeys(row.baseline for row in rows if row.baseline)
    if baselines:
        yield f"Speed-ups are over {' or '.join(baselines)}, measured in pairs."
    if any(one.returned_speedup for row in rows for one in row.passes):
        yield "Of two speed-ups, the first holds if glibc reuses each call's memory, and the second if it returns it."
    if any(row.max_error is not None for row in rows):
        yield "Max error is the largest absolute difference from float64 (layout: from eager)."
    if counters := {one.counter for row in rows for one in row.passes if one.counter}:
        yield f"Instructions are counted by {' and '.join(sorted(counters))}. {common.COUNTS_MISS}"
    if any(row.compile_cached for row in rows):
        yield "A cached compile time is that of loading earlier work."


def time_text(one: Pass) -> str:
    if one.time_us is not None and one.returned_us:
        return f"{format_time(one.time_us)} to {format_time(one.returned_us)}"
    if one.time_us is not None:
        return f"{format_time(one.time_us)} {_spread(one.time_us, one.time_interval_us):>4}"
    if one.at_least_us is not None:
        return f"over {format_time(one.at_least_us)}"
    return f"first {format_time(one.first_us)}" if one.first_us is not None else ""


def spread_of(value: float | None, interval: tuple[float, float] | None) -> float:
    """The wider side of the interval, as a share."""
    return max(abs(end / value - 1) for end in interval) if value and interval else 0


def _spread(value: float, interval: tuple[float, float] | None) -> str:
    if not (value and interval):
        return "±?"
    share = spread_of(value, interval)
    return f"±{share:.1%}" if share < 0.0095 else f"±{share:.0%}" if share < 10 else "±>999%"


def bound_text(one: Pass) -> str:
    if _fault_share(one) > _MOSTLY_FAULTS:
        return f"page faults {_fault_share(one):.0%}"
    share = one.limit_share
    return " ".join(filter(None, [one.bound, "" if not share else f"{share:.0%}" if share >= 0.01 else "<1%"]))


def _rate(one: Pass) -> str:
    """The one that matters under its bound."""
    computes = one.bound == "compute" and one.gflop_per_s
    rate, unit = (one.gflop_per_s, "GFLOP/s") if computes else (one.gb_per_s, "GB/s")
    return f"{rate:{',.0f' if rate >= 10 else '.2g'}} {unit}" if rate and one.bound != "overhead" else ""


def _weighted(row: RunRow) -> str:
    return format_time(row.count * row.time_us) if row.count and row.time_us else ""


def _peak(row: RunRow) -> str:
    return format_bytes(max((one.peak_bytes for one in row.passes if one.peak_bytes is not None), default=None))


def _notes(row: RunRow) -> str:
    problem = ": ".join(filter(None, ["" if row.status == Status.OK else row.status, row.reason]))
    return common.notes_text(problem, row.flags)


def tally(result: RunResult) -> str:
    counts = Counter(row.status for row in result.rows)
    each = ", ".join(f"{counts[status]:,} {status}" for status in dict.fromkeys([*Status, *counts]) if counts[status])
    unfinished = "" if result.complete else " The run is unfinished; --resume completes it."
    return f"{plural(len(result.rows), 'row')}{each and f': {each}'}.{unfinished}"


def _summary(result: RunResult) -> str:
    level = f"{result.confidence:.0%}"
    timed = [one for row in result.rows for one in row.passes if one.wall_us is not None]
    if not timed or result.timer != "opperf":
        return tally(result)
    if all(one.best_us is None for one in timed):
        meaning = f"Times are of a typical call; ± is the {level} interval between processes."
    else:
        meaning = f"Times are the mean cost of a call while nothing disturbs it; ± should hold {level} of later runs."
    if any(one.best_us and not one.best_interval_us for one in timed):
        meaning += " ±? is from a single process, and compare cannot judge it; a larger --budget buys more."
    if any(_has_kernels(row, one) for row in result.rows for one in row.passes):
        meaning += " Elapsed is by the host's clock, with launching; kernels is the device's own time."
    elif not _is_compared(result.rows) and any(one.op_us for one in timed):
        meaning += " An op column has the part of a time that is inside the operator, by the profiler."
    return f"{tally(result)} {meaning}"


def records(result: RunResult) -> list[dict[str, Any]]:
    optional = result.keys_among("count", "no_repeat", "preload", "machine", "created", "label")
    problem = ["reason", *result.keys_among("failed_pass")]
    used = common.pass_keys(result).union(_ALWAYS)
    fields = [field for field in PassColumns.field_names() if field in used]
    return [
        {
            **row.values("case", "op", "category", *SETTINGS, *optional, "status"),
            **{f"{name}_{key}": value for name in PASSES for key, value in _flat(row.of(name), fields).items()},
            **row.values(*problem),
            "flags": " ".join(row.flags),
            **result.environment_of(row).values("torch", "cpu"),
            "command": row.command,
        }
        for row in result.rows
    ]


def _flat(one: Pass, fields: list[str]) -> dict[str, Any]:
    wall = {"wall_us": one.wall_us} | common.ends(one.wall_interval_us, "wall_low_us", "wall_high_us")
    best = common.ends(one.best_interval_us, "best_low_us", "best_high_us") | one.values("best_reference_us")
    return wall | one.values(*fields) | (best if "best_us" in fields else {})
