"""The check `speed`: candidates that have passed are timed against their references."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from benchmark.core.rows.checks import CheckRow
from benchmark.core.rows.comparison import ComparisonRow
from benchmark.core.vocabulary import CheckName, Flag, Outcome, Status, Verdict
from benchmark.execute.jobs import Check, Job, Side
from benchmark.tasks.verify.checks import Checks
from benchmark.tasks.verify.matches import ProblemMatch

_FALSE_SPEEDS = {Flag.KEEPS_ANSWERS, Flag.BEYOND_LIMIT}
_SLOW_FACTOR = 3  # over the CPU's time plus the device's cost of a call


def why_untimed(checks: Checks) -> str | None:
    found = checks.found
    has_failed = any(finding.outcome is Outcome.FAIL for finding in found.values())
    if has_failed or found[CheckName.OUTPUTS].outcome is not Outcome.PASS:
        return "only a candidate that passes is timed"
    if CheckName.SPEED not in checks.wanted:
        return "it was not asked for"
    return "the time of Triton's interpreter means nothing" if checks.contest.is_interpreted else None


def job_for(checks: Checks, passes: Sequence[str]) -> Job:
    """Return the job that times the given inputs, in those of the passes that the candidate has got right."""
    contest, given, exam = checks.contest, checks.given, checks.contest.exam
    has_backward = checks.found[CheckName.GRADIENTS].outcome is Outcome.PASS
    has_backward &= not isinstance(contest.match, ProblemMatch)
    timed = tuple(name for name in passes if name == "forward" or has_backward) or ("forward",)
    sides = (
        Side(given.reference, contest.settings, contest.launch),
        Side(given.candidate, contest.theirs, contest.their_launch),
    )
    is_comparable = not (exam.copies_weights or exam.is_eval or exam.only_forms)
    return Job(sides, Check.FIRST_SIDE if is_comparable else None, timed, apart=True)


def speed_row(blank: CheckRow, timed: ComparisonRow) -> CheckRow:
    """Return the row of one pass. It fails if the timing has shown the speed to be false."""
    is_false = timed.verdict in (Verdict.MISMATCH, Verdict.FAILED) or not _FALSE_SPEEDS.isdisjoint(timed.flags)
    is_false |= (timed.statuses or [])[1:] == [Status.TIMEOUT]
    row = replace(
        blank,
        verdict=Outcome.FAIL if is_false else Outcome.PASS if timed.ratio else Outcome.SKIPPED,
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
