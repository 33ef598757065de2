"""The check `speed`: candidates that have passed are timed against their references, as `ab` would time them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from benchmark.base.vocabulary import CheckName, CheckVerdict, Flag, Status, Verdict
from benchmark.commands.shared.comparison_rows import row_of
from benchmark.commands.verify.checks import CheckRunner
from benchmark.commands.verify.format import CheckRow
from benchmark.comparison.stages import Stages
from benchmark.correctness.problem_match import ProblemMatch
from benchmark.measure.jobs import Check, Job, Side
from benchmark.results.rows.comparison import ComparisonRow

_FALSE_SPEEDS = {Flag.KEEPS_ANSWERS, Flag.BEYOND_LIMIT}
_SLOW_FACTOR = 3  # a pass is slow on a device if it takes so many times the CPU's time plus the device's cost of a call


class PendingTiming(NamedTuple):
    """A candidate that waits to be timed."""

    job: Job
    placeholder: CheckRow  # its row for `speed` so far, which the rows of its passes will replace


def reason_not_to_time(checks: CheckRunner) -> str | None:
    """Return why a candidate is not timed, once its other checks are made."""
    has_failed = any(result.verdict is CheckVerdict.FAIL for result in checks.results.values())
    if has_failed or checks.results[CheckName.OUTPUTS].verdict is not CheckVerdict.PASS:
        return "only a candidate that passes is timed"
    if CheckName.SPEED not in checks.wanted:
        return "it was not asked for"
    if checks.harness.is_interpreted:
        return "it ran in Triton's interpreter, whose time says nothing of a GPU's"
    return None


def job_for(checks: CheckRunner, passes: Sequence[str]) -> Job:
    """Return the job that times the given inputs, in those of the passes that the candidate has got right.

    A problem is timed only forward, as KernelBench times it.
    """
    harness, scenario = checks.harness, checks.harness.scenario
    has_right_gradients = checks.results[CheckName.GRADIENTS].verdict is CheckVerdict.PASS
    times_backward = has_right_gradients and not isinstance(harness.match, ProblemMatch)
    timed_passes = tuple(name for name in passes if name == "forward" or times_backward) or ("forward",)
    sides = (
        Side(checks.given.reference, harness.settings, harness.launch),
        Side(checks.given.candidate, harness.candidate_settings, harness.candidate_launch),
    )
    # The timing builds the sides plainly, so it can compare their outputs only if that has made them agree.
    is_sorted = checks.given.reference_info.sorts_eigenvalues
    is_comparable = not (scenario.copies_weights or scenario.is_eval or scenario.only_forms or is_sorted)
    return Job(sides, Check.FIRST_SIDE if is_comparable else None, timed_passes, apart=True)


def with_speed_rows(rows: Sequence[CheckRow], pending: Sequence[PendingTiming], stages: Stages) -> list[CheckRow]:
    """Return the rows, with one for each pass that `stages` has timed in the place of its candidate's placeholder."""
    comparisons = {id(pending[number].placeholder): passes for number, passes in stages.comparisons.items()}
    new_rows = []
    for row in rows:
        if comparisons.get(id(row)):
            new_rows += [_speed_row(row, row_of(comparison)) for comparison in comparisons[id(row)]]
        else:
            new_rows.append(row)
    return new_rows


def _speed_verdict(timed: ComparisonRow) -> CheckVerdict:
    """Return the verdict for one pass. It fails if the timing shows a false speed, or the candidate hangs."""
    is_false = timed.verdict in (Verdict.MISMATCH, Verdict.FAILED) or not _FALSE_SPEEDS.isdisjoint(timed.flags)
    has_hung = (timed.statuses or [])[1:] == [Status.TIMEOUT]
    if is_false or has_hung:
        return CheckVerdict.FAIL
    return CheckVerdict.PASS if timed.ratio else CheckVerdict.SKIPPED


def _speed_row(placeholder: CheckRow, timed: ComparisonRow) -> CheckRow:
    """Return the row of one timed pass."""
    row = replace(
        placeholder,
        verdict=_speed_verdict(timed),
        reason=timed.reason,
        direction=timed.direction,
        flags=list(dict.fromkeys([*placeholder.flags, *timed.flags])),
    )
    if timed.ratio:
        row.speed = timed.verdict
        row.a_us, row.b_us = timed.a_us, timed.b_us
        row.ratio, row.interval = timed.ratio, timed.interval
        if timed.other_time:
            row.metric, row.other_time = timed.metric, timed.other_time
    return row


def flag_slow(rows: Sequence[CheckRow]) -> None:
    """Flag the passes that are slow on a device, beside the CPU.

    Any small call is slower there, by the cost of a launch. The lower quartile of the device's times shows that cost;
    the very quickest calls are views, which launch nothing.
    """
    for direction in {row.direction for row in rows if row.b_us}:
        timed = [(row, row.a_us, row.b_us) for row in rows if row.direction == direction and row.a_us and row.b_us]
        times = sorted(device_us for _, _, device_us in timed)
        launch_us = times[len(times) // 4] if times else 0
        for row, cpu_us, device_us in timed:
            if row.speed == Verdict.SLOWER and device_us > _SLOW_FACTOR * (cpu_us + launch_us):
                row.flags.append(Flag.SLOW_ON_DEVICE)
