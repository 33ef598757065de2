"""Counts the instructions of passes that have been timed. Nothing disturbs a count, but counting disturbs timing."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from benchmark.base.errors import UsageError
from benchmark.base.settings import Launch
from benchmark.base.vocabulary import Flag, Status
from benchmark.measure import perf_events
from benchmark.measure.jobs import Counted, Measurement, SideRecord
from benchmark.measure.plan import Plan
from benchmark.process import callgrind, requests
from benchmark.process.messages import Failure, InstructionCounts
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.process.requests import Reply

HOW_TO_GET_VALGRIND = "install it with apt install valgrind or dnf install valgrind; it runs on Linux"
_LEAST_SHARE = 0.002  # of a function that is kept by name
_SLOWER = 5  # times the time-out, for a call under valgrind


def available_counter() -> str | None:
    """Callgrind goes first: it names functions, and its counts are the same on unlike CPUs."""
    return "callgrind" if shutil.which("valgrind") else "hardware" if perf_events.is_available() else None


def require_counter() -> None:
    if available_counter() is None:
        raise UsageError(
            f"counting instructions needs valgrind, as this machine has no counters; {HOW_TO_GET_VALGRIND}"
        )


def count_all(
    pool: Pool, measurements: Sequence[Measurement], plan: Plan, advance: Callable[[float], None]
) -> Iterator[list[Measurement]]:
    """Yields each once it has its counts."""
    require_counter()
    pool.retire_workers()
    pool.on_one_core = False
    pool.start(_launch(record) for one in measurements for record in one.sides)
    for measurement in measurements:
        for record in measurement.sides:
            for direction, one in record.passes.items():
                if one.disturbances.is_withheld or (one.slices and one.failure is None):  # other work spoils only times
                    _count(pool, record, direction, plan)
        advance(1)
        yield [measurement]


def per_call(counts: InstructionCounts) -> Counted:
    """From the least sample."""

    def read(one: int | bytes) -> Counter[str]:
        return callgrind.own_counts(one) if isinstance(one, bytes) else Counter({"": one})

    own = min(map(read, counts.samples), key=Counter.total)
    own.subtract(read(counts.empty))
    least, counter = own.total() * _LEAST_SHARE, "callgrind" if isinstance(counts.empty, bytes) else "hardware"
    named = {name: round(count / counts.calls) for name, count in own.most_common() if name and count >= least}
    return Counted(max(round(own.total() / counts.calls), 0), counter, named)


def _launch(record: SideRecord) -> Launch:
    return replace(record.side.launch, in_callgrind=available_counter() == "callgrind")


def _count(pool: Pool, record: SideRecord, direction: str, plan: Plan) -> None:
    side, one = record.side, record.passes[direction]
    # A worker's first count slows it for good, so what compiles or loads a model starts in a new one.
    is_heavy = not side.is_light
    limit = max(plan.limits.timeout * _SLOWER, plan.limits.compile_timeout if is_heavy else 0)

    def ask(request: requests.Request[Reply]) -> Reply:
        return pool.request(worker, request, min(limit, plan.limits.deadline - pool.clock()))

    try:
        if pool.clock() >= plan.limits.deadline:
            raise RequestFailed(Failure(Status.TIMEOUT, "the budget ended"))
        worker = pool.worker(_launch(record), side.settings, "heavy" if is_heavy else "counter")
        try:
            ask(requests.Prepare(0, side.subject, side.settings, plan.seed, record.facts))
            ask(requests.OpenPass(0, direction))
            one.counted = per_call(ask(requests.CountInstructions(0)))
            ask(requests.Release())
        finally:
            if is_heavy:
                worker.close()
    except RequestFailed as refusal:
        one.counted = refusal.failure.reason
        record.note(Flag.UNCOUNTED)
