"""A measurement as rows of a `run` result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmark.analysis.metrics import OP, WALL
from benchmark.analysis.stats import tidy, tidy_interval
from benchmark.base import publishing
from benchmark.base.vocabulary import Flag, Status, Verdict
from benchmark.commands.shared.passes import key_fields, pass_of
from benchmark.comparison.judging import compare_passes, criteria_for
from benchmark.comparison.stages import THRESHOLD
from benchmark.measure.jobs import Check, Job, Measurement, SideRecord
from benchmark.measure.plan import Plan
from benchmark.measure.profiles import OperatorTimes
from benchmark.results.rows.run import Pass, RunRow

# glibc takes a block of this size from the kernel, and gives it back, on every call.
_MAPPED_BYTES = 32 * 2**20
_NOISY = 1.6  # the best time's interval, its upper end over its lower
_NOTABLE_FAULTS = 0.05  # of a call's time
_OF_SPEEDUPS = (Flag.KEEPS_ANSWERS, Flag.BEYOND_LIMIT, Flag.TIMES_DISAGREE)


def rows_of(measurement: Measurement, plan: Plan) -> list[RunRow]:
    rows = [_row(record, plan) for record in measurement.sides]
    for place, (row, record) in enumerate(zip(rows, measurement.sides, strict=True)):
        if measurement.job.check == Check.FLOAT64:
            _add_backend(row, record)
        if len(rows) > 1:
            _add_speedups(row, measurement, place, plan, rows[0].status != Status.MISMATCH)
        _keep_requested_nulls(row, measurement.job)
    return rows


def _keep_requested_nulls(row: RunRow, job: Job) -> None:
    """Have the JSON say null, and not nothing, where the job called for a figure that could not be measured."""
    if job.check == Check.FLOAT64:
        row.always_write("backend_options")
        for record in (row, *row.passes):
            record.always_write("max_error", "compile_us", "compile_cached")
    if len(job.sides) > 1:
        row.always_write("speedup")
        for saved in row.passes:
            saved.always_write("speedup", "speedup_interval")


def _row(record: SideRecord, plan: Plan) -> RunRow:
    case = record.side.subject
    row = RunRow(
        **key_fields(record.side),
        op=case.op,
        category=case.category,
        count=case.count,
        seed=plan.seed,
        profiler="native" if plan.probe(OperatorTimes) else "python",
        resolved=record.facts.resolved if record.facts else None,
    )
    for name in record.passes:
        setattr(row, name, pass_of(record, name, has_fixed_runs=plan.slices.runs is not None))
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
        "throttled_rounds": len({number for one in record.passes.values() for number in one.disturbances.throttled}),
        "other_processes": max(state.other_processes for state in states),
    }


def _add_outcome(row: RunRow, record: SideRecord) -> None:
    """A backward that torch lacks is no reason to distrust the forward."""
    for name, one in record.passes.items():
        if one.failure is not None:
            is_second = name == "backward" and "forward" in record.passes
            status = Status.OK if is_second and one.failure.status == Status.SKIPPED else one.failure.status
            return _fail(row, status, publishing.public_text(one.failure.reason), is_second)
    if not any(one.slices for one in record.passes.values()):
        row.status, row.reason = Status.SKIPPED, "it has no backward"


def _fail(row: RunRow, status: Status, reason: str, in_backward: bool) -> None:
    row.status = status
    row.named_failed_pass, row.reason = ("backward", f"backward: {reason}") if in_backward else (None, reason)


def _flags(record: SideRecord, passes: list[Pass]) -> Iterator[Flag]:
    yield from record.facts.flags if record.facts else ()
    yield from record.flags
    if record.side.subject.is_from_python:
        yield Flag.FROM_PYTHON
    for one in passes:
        if not one.wall_us:
            continue
        if (one.page_fault_us or 0) > _NOTABLE_FAULTS * (one.best_us or 0):
            yield Flag.PAGE_FAULTS
        elif record.side.settings.allocator == "warm" and (one.largest_allocation_bytes or 0) >= _MAPPED_BYTES:
            yield Flag.ALLOCATOR
        if one.returned_us:
            yield Flag.HEAP_STATES
        if (interval := one.reused_interval_us or one.best_interval_us) and interval[1] > interval[0] * _NOISY:
            yield Flag.NOISY


def _add_backend(row: RunRow, record: SideRecord) -> None:
    """What compiling cost, and how far the answers lie from float64."""
    for name, measured in record.passes.items():
        if (one := getattr(row, name)) is None:
            continue
        error, problem = measured.checks.difference or (None, None)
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


def _add_speedups(row: RunRow, measurement: Measurement, place: int, plan: Plan, is_first_right: bool) -> None:
    """Compare a backend with the first of its job. A wrong answer has no speed-up."""
    first, own = (measurement.sides[number].side.settings.backend for number in (0, place))
    row.baseline = first
    criteria = criteria_for(measurement.job, None, THRESHOLD)._replace(names=(first, own))
    comparisons = compare_passes(measurement, plan, criteria, place) if is_first_right else []
    for comparison in comparisons:
        if comparison.verdict == Verdict.MISMATCH and row.status == Status.OK:
            _fail(row, Status.MISMATCH, str(comparison.reason), comparison.direction == "backward")
    for judged in comparisons if row.status != Status.MISMATCH else ():
        row.flags += [flag for flag in _OF_SPEEDUPS if flag in judged.flags and flag not in row.flags]
        if (kernels := judged.by_metric(OP)) and kernels.ratio:
            row.of(judged.direction).kernels_speedup = tidy(1 / kernels.ratio)
        if (elapsed := judged.by_metric(WALL)) and elapsed.ratio:
            saved, returned = row.of(elapsed.direction), elapsed.returned_estimate
            ends = [*(elapsed.interval or ()), *((returned and returned.interval()) or ())]
            saved.speedup = tidy(1 / elapsed.ratio)
            saved.speedup_interval = tidy_interval((1 / max(ends), 1 / min(ends))) if ends else None
            saved.returned_speedup = tidy(1 / returned.ratio) if returned else None
    row.speedup = next((one.speedup for one in row.passes), None)
