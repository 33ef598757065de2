"""Turns a measurement into the rows of a `run` result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmark.analysis.metrics import OP, WALL
from benchmark.analysis.stats import tidy, tidy_interval
from benchmark.base import publishing
from benchmark.base.vocabulary import Flag, Status, Verdict
from benchmark.commands.shared.passes import key_fields, pass_of
from benchmark.comparison.judging import Comparison, compare_passes, criteria_for
from benchmark.comparison.stages import THRESHOLD
from benchmark.measure.jobs import Check, Job, Measurement, SideRecord
from benchmark.measure.plan import Plan
from benchmark.measure.profiles import OperatorTimes
from benchmark.results.rows.run import Pass, RunRow

# glibc takes a block of this size from the kernel, and gives it back, on every call.
_MAPPED_BYTES = 32 * 2**20
_NOISY = 1.6  # a best time is flagged if its interval's upper end is more than this times its lower
_NOTABLE_FAULTS = 0.05  # page faults are flagged from this share of a call's time
# The flags of a comparison that cast doubt on its speed-up, and so go into the row.
_SPEEDUP_FLAGS = (Flag.KEEPS_ANSWERS, Flag.BEYOND_LIMIT, Flag.TIMES_DISAGREE)


def rows_of(measurement: Measurement, plan: Plan) -> list[RunRow]:
    """Return a row for each side of the measurement. Several sides are the backends of one case."""
    rows = [_row_of_side(record, plan) for record in measurement.sides]
    for place, (row, record) in enumerate(zip(rows, measurement.sides, strict=True)):
        if measurement.job.check == Check.FLOAT64:
            _add_compilation_and_error(row, record)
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


def _row_of_side(record: SideRecord, plan: Plan) -> RunRow:
    """Return one side's row, without what it takes the other sides to know."""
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
    """Sum up the GPU's clocks, temperature, throttling and other users over the measurement."""
    states = record.gpu_states

    def span(name: str) -> list[int] | None:
        values = [value for state in states if (value := getattr(state, name)) is not None]
        return [min(values), max(values)] if values else None

    return {
        **{name: span(name) for name in ("sm_mhz", "memory_mhz", "temperature_c")},
        "most_sm_mhz": states[0].most_sm_mhz,
        "reasons": sorted({reason for state in states for reason in state.reasons}),
        "throttled_rounds": len(
            {number for timed in record.passes.values() for number in timed.disturbances.throttled}
        ),
        "other_processes": max(state.other_processes for state in states),
    }


def _add_outcome(row: RunRow, record: SideRecord) -> None:
    """Set the row's status and reason from the first pass that failed.

    A backward that torch lacks is no reason to distrust the forward, so the status then stays `ok`.
    """
    for name, timed in record.passes.items():
        if failure := timed.failure:
            is_after_forward = name == "backward" and "forward" in record.passes
            status = Status.OK if is_after_forward and failure.status == Status.SKIPPED else failure.status
            _set_failure(row, status, publishing.public_text(failure.reason), is_after_forward)
            return
    if not any(timed.slices for timed in record.passes.values()):
        row.status = Status.SKIPPED
        row.reason = "it has no backward"


def _set_failure(row: RunRow, status: Status, reason: str, in_backward: bool) -> None:
    """Give the row a status and a reason. `in_backward` says that the forward pass's figures are sound."""
    row.status = status
    row.named_failed_pass = "backward" if in_backward else None
    row.reason = f"backward: {reason}" if in_backward else reason


def _flags(record: SideRecord, passes: list[Pass]) -> Iterator[Flag]:
    """Yield the flags of a side's row, some more than once."""
    if record.facts:
        yield from record.facts.flags
    yield from record.flags
    if record.side.subject.is_from_python:
        yield Flag.FROM_PYTHON
    for saved in passes:
        if not saved.wall_us:
            continue
        if (saved.page_fault_us or 0) > _NOTABLE_FAULTS * (saved.best_us or 0):
            yield Flag.PAGE_FAULTS
        elif record.side.settings.allocator == "warm" and (saved.largest_allocation_bytes or 0) >= _MAPPED_BYTES:
            yield Flag.ALLOCATOR
        if saved.returned_us:
            yield Flag.HEAP_STATES
        if (interval := saved.reused_interval_us or saved.best_interval_us) and interval[1] > interval[0] * _NOISY:
            yield Flag.NOISY


def _add_compilation_and_error(row: RunRow, record: SideRecord) -> None:
    """Add what compiling cost, and how far the answers lie from float64, to each pass and summed up to the row."""
    for name, measured in record.passes.items():
        if (saved := getattr(row, name)) is None:
            continue
        error, problem = measured.checks.difference or (None, None)
        saved.max_error = error and tidy(error)
        if compiled := measured.compiled:
            saved.compile_us = tidy(compiled.compile_us)
            saved.compile_cached = compiled.cached
            row.backend_options = row.backend_options or compiled.options
        if problem and row.status == Status.OK:
            _set_failure(row, Status.MISMATCH, problem, name == "backward")
    times = [saved.compile_us for saved in row.passes if saved.compile_us is not None]
    cached = [saved.compile_cached for saved in row.passes if saved.compile_cached is not None]
    row.max_error = max((saved.max_error for saved in row.passes if saved.max_error is not None), default=None)
    row.compile_us = tidy(sum(times)) if times else None
    row.compile_cached = all(cached) if cached else None


def _add_speedups(row: RunRow, measurement: Measurement, place: int, plan: Plan, is_first_right: bool) -> None:
    """Compare the backend at `place` with the first of its job. There is no speed-up if either gives a wrong answer."""
    baseline, backend = (measurement.sides[number].side.settings.backend for number in (0, place))
    row.baseline = baseline
    if not is_first_right:
        return
    criteria = criteria_for(measurement.job, None, THRESHOLD)._replace(names=(baseline, backend))
    comparisons = compare_passes(measurement, plan, criteria, place)
    for comparison in comparisons:
        if comparison.verdict == Verdict.MISMATCH and row.status == Status.OK:
            _set_failure(row, Status.MISMATCH, str(comparison.reason), comparison.direction == "backward")
    if row.status == Status.MISMATCH:
        return
    for comparison in comparisons:
        row.flags += [flag for flag in _SPEEDUP_FLAGS if flag in comparison.flags and flag not in row.flags]
        _add_speedup_of_pass(row.in_pass(comparison.direction), comparison)
    row.speedup = next((saved.speedup for saved in row.passes), None)


def _add_speedup_of_pass(saved: Pass, comparison: Comparison) -> None:
    """Give a pass the inverse of its comparison's ratios. The interval holds in either state of the heap."""
    if (kernels := comparison.by_metric(OP)) and kernels.ratio:
        saved.kernels_speedup = tidy(1 / kernels.ratio)
    elapsed = comparison.by_metric(WALL)
    if not (elapsed and elapsed.ratio):
        return
    saved.speedup = tidy(1 / elapsed.ratio)
    ends = list(elapsed.interval or ())
    if returned := elapsed.returned_estimate:
        saved.returned_speedup = tidy(1 / returned.ratio)
        ends += returned.interval() or ()
    if ends:
        saved.speedup_interval = tidy_interval((1 / max(ends), 1 / min(ends)))
