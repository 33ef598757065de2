"""The check `speed`: candidates that have passed are timed against their references."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from benchmark.base.vocabulary import CheckName, CheckVerdict, Flag, Status, Verdict
from benchmark.commands.verify.checks import CheckRunner
from benchmark.commands.verify.format import CheckRow
from benchmark.correctness.matches import ProblemMatch
from benchmark.measure.jobs import Check, Job, Side
from benchmark.results.rows.comparison import ComparisonRow

_FALSE_SPEEDS = {Flag.KEEPS_ANSWERS, Flag.BEYOND_LIMIT}
_SLOW_FACTOR = 3  # over the CPU's time plus the device's cost of a call


def why_untimed(checks: CheckRunner) -> str | None:
    found = checks.found
    has_failed = any(finding.outcome is CheckVerdict.FAIL for finding in found.values())
    if has_failed or found[CheckName.OUTPUTS].outcome is not CheckVerdict.PASS:
        return "only a candidate that passes is timed"
    if CheckName.SPEED not in checks.wanted:
        return "it was not asked for"
    return "the time of Triton's interpreter means nothing" if checks.harness.is_interpreted else None


def job_for(checks: CheckRunner, passes: Sequence[str]) -> Job:
    """Return the job that times the given inputs, in those of the passes that the candidate has got right."""
    harness, given, scenario = checks.harness, checks.given, checks.harness.scenario
    has_backward = checks.found[CheckName.GRADIENTS].outcome is CheckVerdict.PASS
    has_backward &= not isinstance(harness.match, ProblemMatch)
    timed = tuple(name for name in passes if name == "forward" or has_backward) or ("forward",)
    sides = (
        Side(given.reference, harness.settings, harness.launch),
        Side(given.candidate, harness.candidate_settings, harness.candidate_launch),
    )
    is_comparable = not (scenario.copies_weights or scenario.is_eval or scenario.only_forms)
    return Job(sides, Check.FIRST_SIDE if is_comparable else None, timed, apart=True)


def speed_row(blank: CheckRow, timed: ComparisonRow) -> CheckRow:
    """Return the row of one pass. It fails if the timing has shown the speed to be false."""
    is_false = timed.verdict in (Verdict.MISMATCH, Verdict.FAILED) or not _FALSE_SPEEDS.isdisjoint(timed.flags)
    is_false |= (timed.statuses or [])[1:] == [Status.TIMEOUT]
    row = replace(
        blank,
        verdict=CheckVerdict.FAIL if is_false else CheckVerdict.PASS if timed.ratio else CheckVerdict.SKIPPED,
        reason=timed.reason,
        direction=timed.direction,
        flags=list(dict.fromkeys([*blank.flags, *timed.flags])),
    )
    if timed.ratio:
        row.speed, row.a_us, row.b_us = timed.verdict, timed.a_us, timed.b_us
        row.ratio, row.interval = timed.ratio, timed.interval
    if timed.ratio and timed.other_time:
        row.metric, row.other_time = timed.metric, timed.other_time
    return row


def flag_slow(rows: Sequence[CheckRow]) -> None:
    """Flag the passes that are slow on a device, beside the CPU.

    Any small call is slower there, by the cost of a launch. The quick passes of each kind show that cost.
    """
    for direction in {row.direction for row in rows if row.b_us}:
        timed = [(row, row.a_us, row.b_us) for row in rows if row.direction == direction and row.a_us and row.b_us]
        times = sorted(device_us for _, _, device_us in timed)
        call_us = times[len(times) // 4] if times else 0  # the very quickest are views, which launch nothing
        for row, cpu_us, device_us in timed:
            if row.speed == Verdict.SLOWER and device_us > _SLOW_FACTOR * (cpu_us + call_us):
                row.flags.append(Flag.SLOW_ON_DEVICE)
