"""Counts the CPU instructions of passes that have been timed, with valgrind's callgrind or the hardware's counter.

Other work on the machine does not change a count, so counts show changes far below what timing can. Counting itself
slows a worker down, so it comes after all rounds, in workers of its own.
"""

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
from benchmark.measure.verbose import explain
from benchmark.process import callgrind, requests
from benchmark.process.messages import Failure, InstructionCounts
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.process.requests import Reply

HOW_TO_GET_VALGRIND = "install it with `apt install valgrind` or `dnf install valgrind` (it runs only on Linux)"
_LEAST_NAMED_SHARE = 0.002  # of a call's instructions, for a function to be kept by name
_TIMEOUT_FACTOR = 5  # times the time-out, since a call is far slower under valgrind


def available_counter() -> str | None:
    """Return how this machine can count instructions: "callgrind", "hardware", or None if it cannot.

    Callgrind goes first: it names functions, and its counts are the same on unlike CPUs.
    """
    if shutil.which("valgrind"):
        return "callgrind"
    return "hardware" if perf_events.is_available() else None


def require_counter() -> None:
    """Raise UsageError if this machine cannot count instructions."""
    if available_counter() is None:
        raise UsageError(
            f"counting instructions needs valgrind, since this machine has no hardware counters; {HOW_TO_GET_VALGRIND}"
        )


def count_all(
    pool: Pool, measurements: Sequence[Measurement], plan: Plan, advance: Callable[[float], None]
) -> Iterator[list[Measurement]]:
    """Count the instructions of every pass that has run, and yield each measurement once it has its counts."""
    require_counter()
    pool.retire_workers()
    pool.on_one_core = False
    pool.start(_launch_for_counting(side) for measurement in measurements for side in measurement.sides)
    for measurement in measurements:
        for side in measurement.sides:
            for direction, record in side.passes.items():
                # A pass whose time was withheld has run too, and other work disturbs only times.
                if record.disturbances.is_withheld or (record.slices and record.failure is None):
                    _count_pass(pool, side, direction, plan)
        advance(1)
        yield [measurement]


def per_call(counts: InstructionCounts) -> Counted:
    """Return the instructions of one call: the least sample, less the empty loop's, over the number of calls."""

    def by_function(sample: int | bytes) -> Counter[str]:
        return callgrind.own_counts(sample) if isinstance(sample, bytes) else Counter({"": sample})

    functions = min(map(by_function, counts.samples), key=Counter.total)
    functions.subtract(by_function(counts.empty))
    least = functions.total() * _LEAST_NAMED_SHARE
    named = {name: round(count / counts.calls) for name, count in functions.most_common() if name and count >= least}
    counter = "callgrind" if isinstance(counts.empty, bytes) else "hardware"
    return Counted(max(round(functions.total() / counts.calls), 0), counter, named)


def _launch_for_counting(record: SideRecord) -> Launch:
    """Return how to start a worker that counts for this side: under callgrind, if that is the counter."""
    return replace(record.side.launch, in_callgrind=available_counter() == "callgrind")


def _count_pass(pool: Pool, side_record: SideRecord, direction: str, plan: Plan) -> None:
    """Set the pass's `counted` to its instructions or, if counting fails, to the reason."""
    side = side_record.side
    record = side_record.passes[direction]
    # A worker's first count slows it for good, so what compiles or loads a model starts in a new one.
    is_heavy = not side.is_light
    limit = max(plan.limits.timeout * _TIMEOUT_FACTOR, plan.limits.compile_timeout if is_heavy else 0)

    def send(request: requests.Request[Reply]) -> Reply:
        return pool.request(worker, request, min(limit, plan.limits.deadline - pool.clock()))

    try:
        if pool.clock() >= plan.limits.deadline:
            raise RequestFailed(Failure(Status.TIMEOUT, "the budget ran out first; raise --budget"))
        worker = pool.worker(_launch_for_counting(side_record), side.settings, "heavy" if is_heavy else "counter")
        try:
            send(requests.Prepare(0, side.subject, side.settings, plan.seed, side_record.facts))
            send(requests.OpenPass(0, direction))
            record.counted = per_call(send(requests.CountInstructions(0)))
            send(requests.Release())
        finally:
            if is_heavy:
                worker.close()
    except RequestFailed as error:
        record.counted = error.failure.reason
        side_record.note(Flag.UNCOUNTED)
        explain(side, direction, f"Its instructions were not counted: {error.failure.reason}")
