"""The notes under a result's table: what a budget was enough for, and what disturbed the measurements."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from benchmark.base.units import plural
from benchmark.base.vocabulary import Flag, Status
from benchmark.results.rows.run import RunRow
from benchmark.results.views.common import spread_of


def budget_note(rows: Sequence[RunRow], budget: float, unreached: int) -> str:
    """Say how many samples and what precision a run's budget was enough for, and how many rows it did not reach."""
    passes = [measured for row in rows for measured in row.passes if measured.best_us is not None]
    rest = ran_out(unreached, "row")
    if not passes:
        return f"Nothing was timed within the budget of {budget:g} s.{rest}"
    visits = statistics.median_low(measured.visits or 0 for measured in passes)
    processes = statistics.median_low(len({piece.process for piece in measured.slices}) for measured in passes)
    spreads = [
        spread_of(measured.best_us, measured.reused_interval_us or measured.best_interval_us)
        for measured in passes
        if measured.best_interval_us
    ]
    effort = f"{plural(visits, 'visit')} (extra samples at the CPU's full speed) in {plural(processes, 'process')}"
    start = f"The budget of {budget:g} s gave a typical pass {effort}"
    if 2 * len(spreads) > len(passes):
        return f"{start}, for a precision of ±{statistics.median(spreads):.0%}.{rest}"
    return f"{start}, too few for a confidence interval. Try --budget {2 * budget:g}.{rest}"


def ran_out(left: int, noun: str) -> str:
    """Return a sentence to append if the budget left some rows or cases unmeasured, else an empty string."""
    return f" It ran out with {plural(left, noun)} to go; raise --budget." if left else ""


def unreplayed_note(of_steps: Sequence[RunRow]) -> str | None:
    """Say how many of a model's cases have only the time that they take by themselves."""
    if not (count := sum(row.status == Status.OK and Flag.IN_STEP not in row.flags for row in of_steps)):
        return None
    return (
        f"Warning: {plural(count, 'case')} could not be replayed with the model's other calls, for lack of time, memory"
        " or a free core. Their times are of the calls alone, and may be too short; --resume tries again."
    )


def gpu_warnings(flags: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield a warning if the GPU was shared, and one if it was throttled, given each row's flags."""
    troubles = {Flag.SHARED_GPU: "Another process was using the GPU", Flag.THROTTLED: "The GPU was throttled"}
    for flag, trouble in troubles.items():
        if count := sum(flag in row_flags for row_flags in flags):
            yield f"{trouble} during {count:,} of {plural(len(flags), 'row')}, whose times may be too long."


def busy_warning(rows: Sequence[RunRow]) -> str | None:
    """Say how many rows other processes have disturbed, and what became of their times."""
    busy = [row for row in rows if Flag.BUSY in row.flags]
    if not busy:
        return None
    warning = f"Other processes were using the CPU during {len(busy):,} of {plural(len(rows), 'row')}"
    if not (withheld := [row for row in busy if row.is_withheld]):
        return f"{warning}. The disturbed samples were dropped."
    fewer = ", or with fewer --threads" if any(row.value("threads") != 1 for row in withheld) else ""
    warning += f", and the times of {plural(len(withheld), 'row')} are withheld"
    return f"{warning}. Measure again once those processes have ended{fewer}."
