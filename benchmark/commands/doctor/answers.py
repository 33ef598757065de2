"""Known answers on one device, measured as any user's calls are."""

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
LATE = "not done in time; raise --budget"
_PLAN = Plan(
    passes=("forward",),
    rounds=Rounds(3, batch_seconds=60),
    slices=Slices(least=6),
    best_times=BestTimes(least_round_seconds=0.5),
    conditions=Conditions(scanning_seconds=0, returned_memory=False),
    probes=(OperatorTimes(), MemoryAndWork()),
)
_WAIT_US, _WAIT_ERROR = 1000, 0.1
_TWICE = (1.6, 2.5)


class _Pair(NamedTuple):
    """A call whose work is known, and that takes twice as long if it is made twice."""

    check: str
    function: str
    arguments: str
    field: str
    amount: int


def _pairs(is_cpu: bool) -> list[_Pair]:
    length, side = (2**18, 256) if is_cpu else (2**24, 1024)
    return [
        _Pair("copy", "clone", f"T([{length}])", "bytes_moved", 8 * length),
        _Pair("product", "mm", f"T([{side}, {side}]), T([{side}, {side}])", "flops", 2 * side**3),
    ]


def _row(check: str, record: SideRecord, verdict: DoctorVerdict, reason: str) -> FindingRow:
    return FindingRow(check=check, verdict=verdict, reason=public_text(reason))


def _problem(check: str, record: SideRecord) -> FindingRow | None:
    one = record.passes["forward"]
    if one.failure:
        is_open = one.failure.status in (Status.SKIPPED, Status.TIMEOUT)
        return _row(check, record, DoctorVerdict.SKIPPED if is_open else DoctorVerdict.FAIL, one.failure.reason)
    if one.checks.difference and one.checks.difference.problem:
        return _row(check, record, DoctorVerdict.FAIL, one.checks.difference.problem)
    return None if one.slices else _row(check, record, DoctorVerdict.SKIPPED, LATE)


def timed(pool: Pool, launch: Launch, settings: Settings, deadline: float) -> tuple[list[FindingRow], list[SideRecord]]:
    def side(text: str) -> Side:
        return Side(Case((parse_call(text),)), settings, launch)

    pairs = _pairs(settings.device == "cpu")
    jobs = [Job((side(f"known_answers.wait(T([1]), {_WAIT_US})"),))]
    for _, name, arguments, *_ in pairs:
        jobs.append(
            Job((side(f"{name}({arguments})"), side(f"known_answers.twice({name!r}, {arguments})")), Check.FLOAT64)
        )
    wait, *others = done = measure_all(pool, jobs, _PLAN.until(deadline))
    rows = [_wait(wait.sides[0]), *map(_of_pair, pairs, others)]
    return [*rows, *_profiler(others[0].sides[0])], [record for one in done for record in one.sides]


def _wait(record: SideRecord) -> FindingRow:
    if problem := _problem("wait", record):
        return problem
    one = pass_of(record, "forward")
    assert one and one.time_us
    times = {"the host": one.time_us}
    times |= {"the device": one.op_us} if one.op_us and record.passes["forward"].profile.has_device_time else {}
    # The host's clock also holds the launch and the wait for the device.
    is_right = abs([*times.values()][-1] / _WAIT_US - 1) < _WAIT_ERROR and one.time_us > _WAIT_US * (1 - _WAIT_ERROR)
    read = " and ".join(f"{format_time(time)} by {clock}" for clock, time in times.items())
    return _row(
        "wait",
        record,
        DoctorVerdict.PASS if is_right else DoctorVerdict.FAIL,
        f"{format_time(_WAIT_US)} reads as {read}",
    )


def _of_pair(pair: _Pair, measurement: Measurement) -> FindingRow:
    once = measurement.sides[0]
    if problem := next(filter(None, (_problem(pair.check, record) for record in measurement.sides)), None):
        return problem
    record = once.passes["forward"]
    if (count := record.details.work and getattr(record.details.work, pair.field)) != pair.amount:
        return _row(pair.check, once, DoctorVerdict.FAIL, f"{pair.field} is {count}, and should be {pair.amount}")
    (found,) = compare_passes(measurement, _PLAN, Criteria(metric=OP if record.profile.has_device_time else WALL))
    if not (found.ratio and (once_us := found.amounts[0])):
        return _row(pair.check, once, DoctorVerdict.SKIPPED, found.reason or "other work held the cores")
    rate = f"{pair.amount / once_us / 1000:,.1f} {'GFLOP/s' if pair.field == 'flops' else 'GB/s'}"
    verdict = DoctorVerdict.PASS if _TWICE[0] < found.ratio < _TWICE[1] else DoctorVerdict.FAIL
    return _row(pair.check, once, verdict, f"right, at {rate}; two take {found.ratio:.2f} times as long as one")


def _profiler(record: SideRecord) -> Iterator[FindingRow]:
    one = record.passes["forward"]
    stand_in = next((flag for flag in (Flag.BY_GRAPH, Flag.BY_EVENTS) if flag in record.flags), None)
    if stand_in:
        yield _row("profiler", record, DoctorVerdict.WARN, stand_in.meaning)
    elif one.profile.op_us:
        yield _row(
            "profiler", record, DoctorVerdict.PASS, f"it sees {'kernels' if one.profile.kernels else 'operators'}"
        )
    elif one.slices:
        yield _row("profiler", record, DoctorVerdict.WARN, "it gives no times here; use --metric wall")


def of_backend(pool: Pool, launch: Launch, settings: Settings, deadline: float) -> FindingRow:
    """Nothing in here is timed, so several can run side by side."""
    job = Job((Side(Case((parse_call("signed_log1p(T([1024]))"),)), settings, launch),), Check.FLOAT64)
    plan = Plan(("forward",), Rounds(slow_count=1), Slices(runs=1, warmup=1), conditions=None).until(deadline)
    (record,) = measure_all(pool, [job], plan)[0].sides
    difference = record.passes["forward"].checks.difference
    if problem := _problem(settings.backend, record):
        return problem
    if difference is None:
        return _row(settings.backend, record, DoctorVerdict.SKIPPED, LATE)
    return _row(
        settings.backend, record, DoctorVerdict.PASS, f"signed_log1p is within {difference.max_error:.1g} of float64"
    )
