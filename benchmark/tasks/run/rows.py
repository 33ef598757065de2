"""A measurement as rows of a `run` result."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

from benchmark.core import commands
from benchmark.core.best import Best
from benchmark.core.pairs import round_medians, round_ratios
from benchmark.core.rows.run import Pass, RunRow, SavedSlice
from benchmark.core.stats import estimate, paired, percentile, tidy, tidy_interval
from benchmark.core.vocabulary import Flag, Status
from benchmark.execute import guards
from benchmark.execute.jobs import Check, Job, Measurement, PassRecord, Plan, Side, SideRecord
from benchmark.execute.rounds import FAULT_US
from benchmark.tasks.run.limits import reach_of

# glibc takes a block of this size from the kernel, and gives it back, on every call.
_MAPPED_BYTES = 32 * 2**20
_NOISY = 1.6  # the best time's interval, its upper end over its lower
_LEAST_CALLS = {50: 1, 90: 10, 99: 100}  # with fewer, a percentile would be the largest value under another name


def identity(side: Side) -> dict[str, Any]:
    """The part of a row that makes its key."""
    row = {"case": side.subject.text, **side.settings.as_dict()}
    if not side.subject.repeat:
        row["no_repeat"] = True
    if side.launch.preload:
        row["preload"] = commands.public_path(side.launch.preload)
    return row


def is_busy(record: PassRecord) -> bool:
    """Its threads had to wait for a core in half of the rounds."""
    return bool(record.slices) and 2 * len(record.contended) >= len(round_medians(record.slices))


def rows_of(measurement: Measurement, plan: Plan) -> list[RunRow]:
    rows = [_row(record, plan) for record in measurement.sides]
    for row, record in zip(rows, measurement.sides, strict=True):
        if measurement.job.check == Check.FLOAT64:
            _add_backend(row, record)
        if len(rows) > 1:
            _add_speedups(row, record, measurement.sides[0], rows[0].status != Status.MISMATCH)
    return rows


def asked_fields(job: Job) -> list[str]:
    """The sparse fields that its rows hold in the JSON, be it as null."""
    checked = ["max_error", "compile_us", "compile_cached", "backend_options"] if job.check == Check.FLOAT64 else []
    return [*checked, "speedup", "speedup_interval"] if len(job.sides) > 1 else checked


def _row(record: SideRecord, plan: Plan) -> RunRow:
    case = record.side.subject
    row = RunRow(
        **identity(record.side),
        op=case.op,
        category=case.category,
        count=case.count,
        seed=plan.seed,
        profiler="python" if plan.profile == "none" else "native",
        resolved=record.facts.resolved if record.facts else None,
    )
    for name, one in record.passes.items():
        setattr(row, name, pass_of(one, plan))
    if (backward := record.passes.get("backward")) and backward.closed and not backward.slices:
        row.no_gradient = True
    row.flags = list(dict.fromkeys(_flags(record, row.passes)))
    row.gpu_state = _gpu_state(record) if record.gpu_states else None
    _add_outcome(row, record)
    return row


def _gpu_state(record: SideRecord) -> dict[str, Any]:
    states = record.gpu_states

    def span(name: str) -> list[int] | None:
        values = [value for state in states if (value := getattr(state, name)) is not None]
        return [min(values), max(values)] if values else None

    return {
        **{name: span(name) for name in ("sm_mhz", "memory_mhz", "temperature_c")},
        "most_sm_mhz": states[0].most_sm_mhz,
        "reasons": sorted({reason for state in states for reason in state.reasons}),
        "throttled_rounds": len({number for one in record.passes.values() for number in one.throttled}),
        "other_processes": max(state.other_processes for state in states),
    }


def _add_outcome(row: RunRow, record: SideRecord) -> None:
    """A backward that torch lacks is no reason to distrust the forward."""
    for name, one in record.passes.items():
        if one.failure is not None:
            is_second = name == "backward" and "forward" in record.passes
            status = Status.OK if is_second and one.failure.status == Status.SKIPPED else one.failure.status
            return _fail(row, status, commands.public_text(one.failure.reason), is_second)
    if not any(one.slices for one in record.passes.values()):
        row.status, row.reason = Status.SKIPPED, "it has no backward"


def _fail(row: RunRow, status: Status, reason: str, in_backward: bool) -> None:
    row.status = status
    row.failed_pass, row.reason = ("backward", f"backward: {reason}") if in_backward else (None, reason)


def pass_of(record: PassRecord, plan: Plan) -> Pass | None:
    if not (record.first_us or record.slices or record.is_withheld) and record.at_least_us is None:
        return None
    singles, details = record.singles_us, record.details._asdict()
    work = details.pop("work")
    one = Pass(
        **details,
        visits=0 if record.is_withheld else None,
        single_calls=len(singles),
        first_us=tidy(record.first_us[min(record.first_us)]) if record.first_us else None,
        at_least_us=record.at_least_us and tidy(record.at_least_us),
        bytes_moved=work and work.bytes_moved,
        flops=work and work.flops,
        page_faults=tidy(statistics.median(record.faults)) if record.faults else None,
        ops_us={name: tidy(time) for name, time in record.ops.items()} or None,
        dispatched=dict(record.dispatched) or None,
        kernels_us={name: tidy(time) for name, time in record.kernels.items()} or None,
        slices=SavedSlice.all_of(record.slices),
    )
    if record.counted:
        one.instructions, one.counter, functions = record.counted
        one.instructions_by_function = {**functions} or None
    one.why_uncounted = record.why_uncounted and commands.public_text(record.why_uncounted)
    if record.slices:
        wall = estimate(round_medians(record.slices))
        one.wall_us, one.wall_interval_us = tidy(wall.value), tidy_interval(wall.interval)
        one.interval_covers = wall.interval and f"{len({piece.process for piece in record.slices})} processes"
    if record.op_us:
        op = estimate(list(record.op_us.values()))
        one.op_us, one.op_interval_us = tidy(op.value), tidy_interval(op.interval)
    if record.best:
        _add_best(one, record, record.best)
    for percent, least in _LEAST_CALLS.items():
        if len(singles) >= (1 if plan.runs else least):
            setattr(one, f"p{percent}_us", tidy(percentile(singles, percent)))
    return one


def _add_best(one: Pass, record: PassRecord, best: Best) -> None:
    """The operator's own time, the rates and the bound all rest on it."""
    one.best_us, one.best_interval_us = tidy(best.us), tidy_interval(best.interval)
    one.best_reference_us, one.visits = tidy(best.reference_us), len(record.visits) + len(record.slices)
    one.best_cycles_us = tidy(best.cycles_us) or None
    device_us = one.op_us if record.has_device_time else None
    if record.op_us and record.op_shares:  # the profiler slows a call, and sees it at whichever speed the machine has
        share = statistics.median(record.op_shares)
        one.op_us = tidy(best.us * share)
        one.op_interval_us = tidy_interval(best.interval and (best.interval[0] * share, best.interval[1] * share))
    if record.cores:
        cores = statistics.median(record.cores)
        one.cpu_us = tidy(best.us * cores)
        one.cpu_interval_us = tidy_interval(best.interval and (best.interval[0] * cores, best.interval[1] * cores))
    if record.details.work and best.us:
        reach = reach_of(record.details.work, record.peaks, best, device_us)
        one.gb_per_s, one.gflop_per_s, one.bound, one.limit_share = reach


def _flags(record: SideRecord, passes: list[Pass]) -> Iterator[Flag]:
    yield from record.facts.flags if record.facts else ()
    yield from record.flags
    if record.side.subject.is_from_python:
        yield Flag.FROM_PYTHON
    if any(one.best and one.best.is_uneven for one in record.passes.values()):
        yield Flag.UNEVEN
    for one in passes:
        if not one.wall_us:
            continue
        if (one.page_faults or 0) * FAULT_US > one.wall_us / 20:
            yield Flag.PAGE_FAULTS
        elif record.side.settings.allocator == "warm" and (one.largest_allocation_bytes or 0) >= _MAPPED_BYTES:
            yield Flag.ALLOCATOR
        if one.best_interval_us and one.best_interval_us[1] > one.best_interval_us[0] * _NOISY:
            yield Flag.NOISY


def _add_backend(row: RunRow, record: SideRecord) -> None:
    """What compiling cost, and how far the answers lie from float64."""
    for name, measured in record.passes.items():
        if (one := getattr(row, name)) is None:
            continue
        error, problem = measured.difference or (None, None)
        one.max_error = error and tidy(error)
        if compiled := measured.compiled:
            one.compile_us, one.compile_cached = tidy(compiled.compile_us), compiled.cached
            row.backend_options = row.backend_options or compiled.options
        if problem and row.status == Status.OK:
            _fail(row, Status.MISMATCH, problem, name == "backward")
    times = [one.compile_us for one in row.passes if one.compile_us is not None]
    cached = [one.compile_cached for one in row.passes if one.compile_cached is not None]
    row.max_error = max((one.max_error for one in row.passes if one.max_error is not None), default=None)
    row.compile_us = tidy(sum(times)) if times else None
    row.compile_cached = all(cached) if cached else None


def _add_speedups(row: RunRow, record: SideRecord, first: SideRecord, is_first_right: bool) -> None:
    """A backend against the first of its job, from their paired slices. A wrong answer has no speed-up."""
    names = first.side.settings.backend, record.side.settings.backend
    row.baseline = names[0]
    for name, measured in record.passes.items():
        if row.status == Status.OK and measured.slices and (fault := guards.fault_of(first, record, name, names)):
            _fail(row, Status.MISMATCH, fault, name == "backward")
    for name, measured in record.passes.items() if is_first_right and row.status != Status.MISMATCH else ():
        if doubt := guards.doubt_of(first.passes[name], measured, names) if record is not first else None:
            row.flags += [] if doubt.flag in row.flags else [doubt.flag]
        elif ratios := round_ratios(measured.slices, first.passes[name].slices):
            one, speedup = row.of(name), paired(ratios)
            one.speedup, one.speedup_interval = tidy(speedup.ratio), tidy_interval(speedup.interval())
    row.speedup = next((one.speedup for one in row.passes), None)
