"""Checks that opperf measures rightly on one device, by measuring calls whose answers are known.

A wait of 1 ms must read as 1 ms. A copy and a matrix product must count the right bytes and FLOPs, and take twice as
long when made twice. All are measured as any user's calls are.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from benchmark.analysis.metrics import OP, WALL
from benchmark.base.publishing import public_text
from benchmark.base.settings import Launch, Settings
from benchmark.base.units import format_time
from benchmark.base.vocabulary import DoctorVerdict, Flag, Status
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.commands.doctor.format import FindingRow
from benchmark.commands.shared.passes import pass_of
from benchmark.comparison.judging import Criteria, compare_passes
from benchmark.measure.jobs import Check, Job, Measurement, Side, SideRecord
from benchmark.measure.measuring import measure_all
from benchmark.measure.plan import Plan
from benchmark.measure.probes import MemoryAndWork
from benchmark.measure.profiles import OperatorTimes
from benchmark.measure.sampling import BestTimes, Conditions, Rounds, Slices
from benchmark.process.pool import Pool

MODULE = "benchmark.commands.doctor.worker.known_answers"
LATE = "The budget ran out before this check was done. Raise --budget."
_PLAN = Plan(
    passes=("forward",),
    rounds=Rounds(3, batch_seconds=60),
    slices=Slices(least=6),
    best_times=BestTimes(least_round_seconds=0.5),
    conditions=Conditions(scanning_seconds=0, returned_memory=False),
    probes=(OperatorTimes(), MemoryAndWork()),
)
_WAIT_US = 1000  # the length of the known wait
_WAIT_ERROR = 0.1  # the share by which its measured time may be off
_TWICE = (1.6, 2.5)  # two calls pass if they take between so many times as long as one


class _Pair(NamedTuple):
    """A call whose work is known, and that takes twice as long if it is made twice."""

    check: str  # its name in the result
    function: str
    arguments: str
    field: str  # of the counted work
    amount: int  # what that field must be


def _pairs(is_cpu: bool) -> list[_Pair]:
    """Return the copy and the matrix product, at sizes that suit the device."""
    length, side = (2**18, 256) if is_cpu else (2**24, 1024)
    return [
        _Pair("copy", "clone", f"T([{length}])", "bytes_moved", 8 * length),
        _Pair("product", "mm", f"T([{side}, {side}]), T([{side}, {side}])", "flops", 2 * side**3),
    ]


def _row(check: str, verdict: DoctorVerdict, reason: str) -> FindingRow:
    """Return a finding, with its reason made fit to publish."""
    return FindingRow(check=check, verdict=verdict, reason=public_text(reason))


def _problem(check: str, record: SideRecord) -> FindingRow | None:
    """Return a finding if the call failed, gave a wrong result or was not timed, and else None."""
    forward = record.passes["forward"]
    if forward.failure:
        is_undecided = forward.failure.status in (Status.SKIPPED, Status.TIMEOUT)
        return _row(check, DoctorVerdict.SKIPPED if is_undecided else DoctorVerdict.FAIL, forward.failure.reason)
    if forward.checks.difference and forward.checks.difference.problem:
        return _row(check, DoctorVerdict.FAIL, forward.checks.difference.problem)
    return None if forward.slices else _row(check, DoctorVerdict.SKIPPED, LATE)


def check_timing(
    pool: Pool, launch: Launch, settings: Settings, deadline: float
) -> tuple[list[FindingRow], list[SideRecord]]:
    """Time the known answers on one device. Return the findings, and the records of all that was measured."""

    def side(text: str) -> Side:
        return Side(Case((parse_call(text),)), settings, launch)

    pairs = _pairs(settings.device == "cpu")
    jobs = [Job((side(f"known_answers.wait(T([1]), {_WAIT_US})"),))]
    for _, name, arguments, *_ in pairs:
        jobs.append(
            Job((side(f"{name}({arguments})"), side(f"known_answers.twice({name!r}, {arguments})")), Check.FLOAT64)
        )
    measurements = measure_all(pool, jobs, _PLAN.until(deadline))
    wait, *others = measurements
    rows = [_check_wait(wait.sides[0]), *map(_check_pair, pairs, others)]
    return [*rows, *_check_profiler(others[0].sides[0])], [
        record for measurement in measurements for record in measurement.sides
    ]


def _check_wait(record: SideRecord) -> FindingRow:
    """Check that the known wait was measured at its true length."""
    if problem := _problem("wait", record):
        return problem
    forward = pass_of(record, "forward")
    assert forward and forward.time_us
    times = {"the host": forward.time_us}
    if forward.op_us and record.passes["forward"].profile.has_device_time:
        times["the device"] = forward.op_us
    # The host's clock also holds the launch and the wait for the device.
    is_right = abs([*times.values()][-1] / _WAIT_US - 1) < _WAIT_ERROR and forward.time_us > _WAIT_US * (
        1 - _WAIT_ERROR
    )
    readings = " and ".join(f"{format_time(time)} by {clock}" for clock, time in times.items())
    return _row(
        "wait",
        DoctorVerdict.PASS if is_right else DoctorVerdict.FAIL,
        f"A wait of {format_time(_WAIT_US)} was measured as {readings}.",
    )


def _check_pair(pair: _Pair, measurement: Measurement) -> FindingRow:
    """Check that a call's result and counted work are right, and that two calls take twice as long as one."""
    once = measurement.sides[0]
    if problem := next(filter(None, (_problem(pair.check, record) for record in measurement.sides)), None):
        return problem
    record = once.passes["forward"]
    if (count := record.details.work and getattr(record.details.work, pair.field)) != pair.amount:
        return _row(
            pair.check,
            DoctorVerdict.FAIL,
            f"opperf counted {count} for {pair.field}, which should be {pair.amount}.",
        )
    (comparison,) = compare_passes(measurement, _PLAN, Criteria(metric=OP if record.profile.has_device_time else WALL))
    if not (comparison.ratio and (once_us := comparison.amounts[0])):
        return _row(pair.check, DoctorVerdict.SKIPPED, comparison.reason or "Other processes were using the CPU.")
    rate = f"{pair.amount / once_us / 1000:,.1f} {'GFLOP/s' if pair.field == 'flops' else 'GB/s'}"
    verdict = DoctorVerdict.PASS if _TWICE[0] < comparison.ratio < _TWICE[1] else DoctorVerdict.FAIL
    return _row(
        pair.check,
        verdict,
        f"The result is right, at {rate}. Two calls take {comparison.ratio:.2f} times as long as one.",
    )


def _check_profiler(record: SideRecord) -> Iterator[FindingRow]:
    """Yield a finding on whether torch's profiler gives times on this device, unless nothing was timed."""
    forward = record.passes["forward"]
    stand_in = next((flag for flag in (Flag.BY_GRAPH, Flag.BY_EVENTS) if flag in record.flags), None)
    if stand_in:
        yield _row("profiler", DoctorVerdict.WARN, stand_in.meaning)
    elif forward.profile.op_us:
        yield _row(
            "profiler",
            DoctorVerdict.PASS,
            f"The profiler records {'kernels' if forward.profile.kernels else 'operators'}.",
        )
    elif forward.slices:
        yield _row("profiler", DoctorVerdict.WARN, "The profiler gives no times here. Use --metric wall.")


def check_backend(pool: Pool, launch: Launch, settings: Settings, deadline: float) -> FindingRow:
    """Check that a backend computes one small call rightly. Nothing is timed, so several can run side by side."""
    job = Job((Side(Case((parse_call("signed_log1p(T([1024]))"),)), settings, launch),), Check.FLOAT64)
    plan = Plan(("forward",), Rounds(slow_count=1), Slices(runs=1, warmup=1), conditions=None).until(deadline)
    (record,) = measure_all(pool, [job], plan)[0].sides
    difference = record.passes["forward"].checks.difference
    if problem := _problem(settings.backend, record):
        return problem
    if difference is None:
        return _row(settings.backend, DoctorVerdict.SKIPPED, LATE)
    return _row(
        settings.backend,
        DoctorVerdict.PASS,
        f"It computes signed_log1p to within {difference.max_error:.1g} of float64.",
    )
