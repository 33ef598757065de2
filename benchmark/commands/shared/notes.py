"""What a run has to say beside its rows."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from benchmark.base.units import plural
from benchmark.base.vocabulary import Flag, Status
from benchmark.results.rows.run import RunRow
from benchmark.results.views.common import spread_of


def bought(rows: Sequence[RunRow], budget: float, unreached: int) -> str:
    passes = [one for row in rows for one in row.passes if one.best_us is not None]
    rest = ran_out(unreached, "row")
    if not passes:
        return f"Nothing was timed within the budget of {budget:g} s.{rest}"
    visits = statistics.median_low(one.visits or 0 for one in passes)
    processes = statistics.median_low(len({piece.process for piece in one.slices}) for one in passes)
    spreads = [
        spread_of(one.best_us, one.reused_interval_us or one.best_interval_us) for one in passes if one.best_interval_us
    ]
    precision = f"±{statistics.median(spreads):.0%}" if 2 * len(spreads) > len(passes) else "no interval"
    usual = f"{plural(visits, 'visit')} in {plural(processes, 'process')}"
    return f"The budget of {budget:g} s bought the usual pass {usual}, which gives {precision}.{rest}"


def ran_out(left: int, noun: str) -> str:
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
    """From each row's flags."""
    troubles = {Flag.SHARED_GPU: "Another process was using the GPU", Flag.THROTTLED: "The GPU was throttled"}
    for flag, trouble in troubles.items():
        if count := sum(flag in one for one in flags):
            yield f"{trouble} during {count:,} of {plural(len(flags), 'row')}, whose times may be too long."


def busy_warning(rows: Sequence[RunRow]) -> str | None:
    busy = [row for row in rows if Flag.BUSY in row.flags]
    if not busy:
        return None
    met = f"Other work kept the threads of {len(busy):,} of {plural(len(rows), 'row')} waiting for a core"
    if not (withheld := [row for row in busy if row.is_withheld]):
        return f"{met}; their times rest on the samples that it spared."
    fewer = ", or with fewer --threads" if any(row.value("threads") != 1 for row in withheld) else ""
    met += f", and the times of {plural(len(withheld), 'row')} are withheld"
    return f"{met}. Measure again once that work has ended{fewer}."
