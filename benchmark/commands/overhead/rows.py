"""A measured ladder as rows of an `overhead` result."""

from __future__ import annotations

from benchmark.analysis.stats import tidy, tidy_interval
from benchmark.base.publishing import public_text
from benchmark.base.vocabulary import Flag, Status, Verdict
from benchmark.commands.overhead.rungs import RungCase
from benchmark.commands.shared.passes import key_fields
from benchmark.comparison.judging import Comparison, Criteria, compare_passes
from benchmark.measure.jobs import Measurement
from benchmark.measure.plan import Plan
from benchmark.measure.trust import WITHHELD
from benchmark.results.rows.overhead import RungRow
from benchmark.results.rows.run import SavedSlice

_RUNGS_OWN = ("backend", "grad_mode", "cache", "inputs")  # these are part of a rung, not settings of its row


def rows_of(measurement: Measurement, plan: Plan) -> list[RungRow]:
    """Compare each rung with the first side, which is the plain call."""
    return [_row(compare_passes(measurement, plan, Criteria(), side)[0]) for side in range(len(measurement.sides))]


def _row(comparison: Comparison) -> RungRow:
    """Return a rung's row, from its comparison with the plain call: its figures, or why it has none."""
    record, (plain, rung) = comparison.b, comparison.passes
    case = record.side.subject
    assert isinstance(case, RungCase)
    row = RungRow(
        **{name: value for name, value in key_fields(record.side).items() if name not in _RUNGS_OWN},
        op=case.op,
        rung=case.rung,
        call=str(case.calls[0]),
        flags=[*record.flags, Flag.BUSY] if Flag.BUSY in comparison.flags else [*record.flags],
        max_error=comparison.max_error and tidy(comparison.max_error),
    )
    if rung.failure is not None:
        row.status, row.reason = rung.failure.status, public_text(rung.failure.reason)
    elif plain.failure is not None:
        row.status, row.reason = Status.SKIPPED, "the plain call has no time"
    elif comparison.verdict == Verdict.MISMATCH:
        row.status, row.reason = Status.MISMATCH, comparison.reason
    elif comparison.ratio and (plain_us := comparison.amounts[0]):
        _add_figures(row, comparison, plain_us, comparison.ratio)
    else:
        row.status, row.reason = Status.SKIPPED, comparison.reason or WITHHELD
    return row


def _add_figures(row: RungRow, comparison: Comparison, plain_us: float, ratio: float) -> None:
    """Fill in a rung's time, what it adds to the plain call, and their intervals.

    A rung's time is the plain call's times their paired ratio, so that rows add up whatever the machine did.
    """
    row.plain_us, row.ratio = tidy(plain_us), tidy(ratio)
    row.wall_us, row.added_us = tidy(plain_us * ratio), tidy(plain_us * (ratio - 1))
    row.slices = SavedSlice.all_of(comparison.passes[1].slices)
    if comparison.a is not comparison.b and comparison.evidence and (interval := comparison.interval):
        row.interval, row.interval_covers = tidy_interval(interval), f"{comparison.evidence.processes} processes"
        row.added_interval_us = tidy(plain_us * (interval[0] - 1)), tidy(plain_us * (interval[1] - 1))
