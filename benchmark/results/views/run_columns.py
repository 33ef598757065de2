"""The columns of a run's table, and the details of an opened row. The charts draw these same columns."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

from benchmark.base.settings import PASSES
from benchmark.base.units import format_bytes, format_count, format_number, format_share, format_time
from benchmark.base.vocabulary import Flag, Status
from benchmark.results.document import Column, field_column, number_column
from benchmark.results.rows.run import Pass, RunResult, RunRow
from benchmark.results.views import common

# The shapes in a call's label: those of its tensors, or else the one that a call without inputs makes.
SHAPE = re.compile(r"(?<=T\()\[[\d, ]*\]|(?<=^)(?!.*T\()[\w.]+\(\[[\d, ]*\]")
BOUND_MEANING = (
    'what limits the call. "memory 40%" or "compute 40%" means that it reaches 40% of the peak that was measured on'
    ' this machine. "40% overhead" means that the fixed cost of any call takes 40% of its time. Where there is no'
    " number, the share is not known"
)

_UNLIKE_CPU = 0.25  # CPU time is shown only where it differs from the elapsed time by this share
_NOTABLE_FAULTS = 0.05  # page faults are shown from this share of the time on
_MOSTLY_FAULTS = 0.5  # from this share on, they are named as the bound
_WHOLE = 0.995  # a share that rounds to 100%
_SHORT = {"forward": "fwd", "backward": "bwd"}
# The fields of a pass that an opened row adds, with their names and formats.
_DETAILS: dict[str, tuple[str, Callable[[float], str]]] = {
    "wall_us": ("typical call", format_time),
    "mean_us": ("mean of all calls", format_time),
    "p50_us": ("median call", format_time),
    "p90_us": ("90th percentile", format_time),
    "p99_us": ("99th percentile", format_time),
    "first_us": ("first call", format_time),
    "cpu_us": ("CPU time", format_time),
    "page_faults": ("page faults a call", format_number),
    "peak_bytes": ("peak memory", format_bytes),
    "bytes_moved": ("memory traffic", format_bytes),
    "gb_per_s": ("GB/s", format_number),
    "flops": ("FLOPs", format_count),
}


def machine_numbers(result: RunResult) -> tuple[dict[str | None, str], list[str]]:
    """Return the number of each environment, as "[1]", and the machines so numbered. A lone machine gets no number."""
    texts = common.machines(result.environments)
    of_rows = {row.environment: texts.get(row.environment, "") for row in result.rows}
    distinct = list(dict.fromkeys(of_rows.values()))
    if len(distinct) < 2:
        return {}, [text for text in distinct if text]
    numbers = {name: f"[{distinct.index(text) + 1}]" for name, text in of_rows.items()}
    return numbers, [f"[{number}] {text}" for number, text in enumerate(distinct, 1) if text]


def columns_of(result: RunResult) -> list[Column[RunRow]]:
    """Return the columns of a run's table."""
    rows = result.rows
    numbers, _ = machine_numbers(result)
    return [
        Column("case", lambda row: common.short_case(row.case), "code"),
        *map(common.setting_column, common.varying_settings(rows)),
        *common.run_columns(rows, lambda row: row.key),
        Column("on", lambda row: numbers.get(row.environment), "choice", meaning="the machine, as numbered above"),
        field_column("count", style="number", meaning="how often the model or the file of cases makes this call"),
        WEIGHTED,
        *(column for direction in PASSES for column in _pass_columns(direction, result)),
        number_column("peak", _peak_bytes, format_bytes, 1, "the most memory that one call holds at a time"),
        common.error_column("the largest absolute difference from the result in float64 (for a layout, from eager's)"),
        _compile_column(rows),
        common.notes_column(_problem),
    ]


def _pass_columns(direction: str, result: RunResult) -> list[Column[RunRow]]:
    """Return the columns of one pass. Where backends stand side by side, speed-ups take the place of the bounds."""
    short = _SHORT[direction]
    rows = result.rows

    def of_pass(
        heading: str, value: Callable[[Pass], float | None], show: Callable[[float], str], spare: int, meaning: str
    ) -> Column[RunRow]:
        return number_column(f"{short} {heading}", lambda row: value(row.in_pass(direction)), show, spare, meaning)

    def profiled(heading: str, of_kernels: bool, spare: int, meaning: str) -> Column[RunRow]:
        def op_us(row: RunRow) -> float | None:
            return row.in_pass(direction).op_us if _has_kernels(row, row.in_pass(direction)) == of_kernels else None

        return number_column(f"{short} {heading}", op_us, format_time, spare, meaning)

    counters = sorted({timing.counter for row in rows for timing in row.passes if timing.counter})
    counted = f"the CPU instructions in one call, counted by {' and '.join(counters)}. {common.COUNTS_MISS}"
    times = [
        time_column(direction, result),
        profiled("kernels", True, 0, "the time that the device itself spends on the call's kernels"),
        of_pass("instructions", lambda timing: timing.instructions, format_count, 0, counted),
    ]
    faults = of_pass("page faults", _notable_faults, format_share, 1, "the share of the time that page faults take")
    speedup = _speedup_column(direction, rows)
    if all(row.baseline for row in rows):
        return [*times, faults, speedup]
    return [
        *times,
        of_pass("CPU", _unlike_cpu_us, format_time, 1, "the CPU time of all threads, if unlike the elapsed time"),
        faults,
        profiled("op", False, 3, "the part of the time that is spent inside the operator, according to the profiler"),
        Column(f"{short} bound", lambda row: bound_text(row.in_pass(direction)), "text", meaning=BOUND_MEANING),
        Column(f"{short} rate", lambda row: _rate_text(row.in_pass(direction)), spare=2),
        speedup,
    ]


# Times


def time_column(direction: str, result: RunResult) -> Column[RunRow]:
    """Return the column of a pass's time. Beside the time of an accelerator's kernels, it is headed "elapsed"."""
    is_elapsed = any(_has_kernels(row, timing) for row in result.rows for timing in row.passes)
    return Column(
        f"{_SHORT[direction]} elapsed" if is_elapsed else direction,
        lambda row: time_text(row.in_pass(direction)) or _why_blank(row, direction),
        meaning=time_meaning(result, is_elapsed),
        value=lambda row: row.in_pass(direction).time_us,
    )


def time_meaning(result: RunResult, is_elapsed: bool = False) -> str:
    """Explain a time, and those of its special forms that occur in the result."""
    passes = [timing for row in result.rows for timing in row.passes]
    level = f"{result.confidence:.0%}"
    if result.timer != "opperf":
        return "the time of one call. ± is its interval, or ±? if the file gives none"
    if all(timing.best_us is None for timing in passes):
        sentences = [f"the time of a typical call. ± is its {level} confidence interval over several processes"]
    else:
        sentences = [
            f"the mean time of a call while nothing disturbs it. {level} of later runs should fall within the ±"
        ]
    if is_elapsed:
        sentences.append("It is by the host's clock, so it includes launching the kernels")
    if any(timing.best_us and not timing.best_interval_us for timing in passes):
        sentences.append("±? means that only one process was timed, so compare cannot judge it; raise --budget")
    if any(timing.returned_us for timing in passes):
        sentences.append("Of two times, the first holds if glibc reuses the call's memory, and the second if not")
    if any(timing.time_us is None and timing.first_us is not None for timing in passes):
        sentences.append('"first" marks the time of the first call, where no later one was timed')
    return ". ".join(sentences)


def time_text(timing: Pass) -> str:
    """Show a pass's time with its interval, or as much as is known of it."""
    if timing.time_us is not None and timing.returned_us:
        return f"{format_time(timing.time_us)} to {format_time(timing.returned_us)}"
    if timing.time_us is not None:
        return f"{format_time(timing.time_us)} {_spread_text(timing.time_us, timing.time_interval_us):>4}"
    if timing.at_least_us is not None:
        return f"over {format_time(timing.at_least_us)}"
    return f"first {format_time(timing.first_us)}" if timing.first_us is not None else ""


def _spread_text(value: float, interval: tuple[float, float] | None) -> str:
    """Show an interval as ± a percentage of its value."""
    if not (value and interval):
        return "±?"
    share = common.spread_of(value, interval)
    if share >= 10:
        return "±>999%"
    return f"±{share:.1%}" if share < 0.0095 else f"±{share:.0%}"


def _why_blank(row: RunRow, direction: str) -> str:
    """Say why a pass has no time, if it was meant to have one."""
    if row.is_withheld and row.in_pass(direction).visits == 0:
        return "withheld"
    if direction == "backward" and row.no_gradient:
        return "included" if Flag.WHOLE_STEP in row.flags else "no gradient"
    return "see notes" if direction == row.failed_pass else ""


def _has_kernels(row: RunRow, timing: Pass) -> bool:
    """Return whether the pass's `op_us` is the time of an accelerator's kernels."""
    is_by_device = timing.kernels_us or Flag.BY_GRAPH in row.flags or Flag.BY_EVENTS in row.flags
    return bool(timing.op_us and is_by_device) and row.value("device") != "cpu"


def _unlike_cpu_us(timing: Pass) -> float | None:
    """Return the CPU time, but only where it says more than the elapsed time beside it."""
    if timing.cpu_us is not None and timing.best_us and abs(timing.cpu_us / timing.best_us - 1) > _UNLIKE_CPU:
        return timing.cpu_us
    return None


def _weighted_us(row: RunRow) -> float | None:
    """Return the time of all calls of a case that has a count."""
    return row.count * row.time_us if row.count and row.time_us else None


WEIGHTED = number_column("count × time", _weighted_us, format_time, meaning="forward plus backward, in all those calls")


def _speedup_column(direction: str, rows: Sequence[RunRow]) -> Column[RunRow]:
    """Return the column of a backend's speed-up. Pairing makes that surer than the times, so it has its own ±."""

    def speedup(row: RunRow) -> float | None:
        return None if row.baseline == row.value("backend") else row.in_pass(direction).speedup

    def text(row: RunRow) -> str:
        timing = row.in_pass(direction)
        if not (factor := speedup(row)):
            return ""
        if timing.kernels_speedup:
            return f"{format_number(factor)}×, kernels {format_number(timing.kernels_speedup)}×"
        if timing.returned_speedup:
            return f"{format_number(factor)}× or {format_number(timing.returned_speedup)}×"
        return f"{factor:,.{2 if factor >= 0.1 else 4}f}× {_spread_text(factor, timing.speedup_interval)}"

    baselines = " or ".join(dict.fromkeys(row.baseline for row in rows if row.baseline)) or "the baseline"
    meaning = f"how many times faster it is than {baselines}, with the two timed alternately. Below 1×, it is slower"
    if any(timing.returned_speedup for row in rows for timing in row.passes):
        meaning += ". Of two, the first holds if glibc reuses the call's memory, and the second if not"
    return Column(f"{_SHORT[direction]} speed-up", text, meaning=meaning, value=speedup)


def _compile_column(rows: Sequence[RunRow]) -> Column[RunRow]:
    """Return the column of the time that a backend took to compile the call."""
    meaning = "the time that compiling took, once"
    if any(row.compile_cached for row in rows):
        meaning += '. "cached" marks the time of loading what was compiled earlier'
    return Column(
        "compile",
        lambda row: common.joined([format_time(row.compile_us), row.compile_cached and "cached"], " "),
        meaning=meaning,
    )


# Bounds


def _fault_share(timing: Pass) -> float:
    """Return the share of a pass's time that page faults take."""
    return (timing.page_fault_us or 0) / timing.best_us if timing.best_us else 0


def _notable_faults(timing: Pass) -> float | None:
    """Return the share of the time that page faults take, where it matters."""
    return _fault_share(timing) if _fault_share(timing) >= _NOTABLE_FAULTS else None


def bound_name(timing: Pass) -> str | None:
    """Name what limits a pass. Page faults take the place of its saved bound where they are most of its time."""
    return "page faults" if _fault_share(timing) > _MOSTLY_FAULTS else timing.bound


def peak_share(timing: Pass) -> float | None:
    """Return the share of the machine's peak that a pass reaches, unless overhead or page faults bound it."""
    if bound_name(timing) in ("overhead", "page faults"):
        return None
    return timing.limit_share or None


def bound_text(timing: Pass) -> str:
    """Say what limits a pass. A peak is itself measured, so a call can exceed it a little."""
    if bound_name(timing) == "page faults":
        return f"{min(_fault_share(timing), 1):.0%} page faults"
    share = timing.limit_share
    if not share:
        return timing.bound or ""
    if timing.bound == "overhead":
        return "all overhead" if share >= _WHOLE else f"{format_share(share)} overhead"
    return common.joined([timing.bound, "at peak" if share >= _WHOLE else format_share(share)], " ")


def _rate_text(timing: Pass) -> str:
    """Show the rate that matters under the pass's bound."""
    if timing.bound == "compute" and timing.gflop_per_s:
        return f"{format_number(timing.gflop_per_s)} GFLOP/s"
    return f"{format_number(timing.gb_per_s)} GB/s" if timing.gb_per_s and timing.bound != "overhead" else ""


def _peak_bytes(row: RunRow) -> float | None:
    """Return the larger of the two passes' peaks of memory."""
    return max((timing.peak_bytes for timing in row.passes if timing.peak_bytes is not None), default=None)


def _problem(row: RunRow) -> str:
    """Say what went wrong with a row, if anything did."""
    return common.joined([row.status != Status.OK and row.status, row.reason], ": ")


# The details of an opened row


def _elements(row: RunRow) -> int | None:
    """Count the elements of all inputs, or of the shape that a call without inputs makes. A rotation has no size."""
    if " || " in row.case:
        return None
    sizes = [re.findall(r"\d{1,19}", shape.partition("[")[2]) for shape in SHAPE.findall(row.case)]
    return min(sum(math.prod(map(int, size)) for size in sizes), 2**63) or None


ELEMENTS = number_column("elements in the inputs", _elements, format_count)


def roofline_columns(direction: str) -> tuple[Column[RunRow], Column[RunRow]]:
    """Return a pass's arithmetic for each byte that it moves, and its rate of arithmetic."""

    def intensity(row: RunRow) -> float | None:
        timing = row.in_pass(direction)
        return timing.flops / timing.bytes_moved if timing.flops and timing.bytes_moved else None

    return (
        number_column(f"{direction} FLOPs a byte", intensity, format_number),
        _pass_detail(direction, "gflop_per_s", "GFLOP/s", format_number),
    )


def _pass_detail(direction: str, field: str, name: str, show: Callable[[float], str]) -> Column[RunRow]:
    """Return a column for one field of a pass."""

    def value(row: RunRow) -> float | None:
        return getattr(getattr(row, direction), field, None)

    return number_column(f"{direction} {name}", value, show)


def details() -> list[Column[RunRow]]:
    """Return what the page adds to an opened row, and filters by."""
    columns: list[Column[RunRow]] = [
        Column("whole case", lambda row: None if common.short_case(row.case) == row.case else row.case, "code"),
        field_column("op", "operator", "code"),
        field_column("category", style="choice"),
        field_column("status", style="choice"),
        common.FLAGS,
        ELEMENTS,
    ]
    for direction in PASSES:
        columns += _pass_details(direction)
    return columns


def _pass_details(direction: str) -> list[Column[RunRow]]:
    """Return the details of one pass."""
    return [
        Column(f"{direction} bound by", lambda row: bound_name(row.in_pass(direction)), "choice"),
        *(_pass_detail(direction, field, name, show) for field, (name, show) in _DETAILS.items()),
        *roofline_columns(direction),
    ]
