"""Turns a comparison into a row of an `ab` result."""

from __future__ import annotations

from benchmark.analysis.metrics import MEMORY
from benchmark.analysis.stats import tidy, tidy_interval
from benchmark.base.publishing import environment_id
from benchmark.base.vocabulary import CHANGES, Verdict
from benchmark.commands.shared import judging
from benchmark.commands.shared.differences import underneath
from benchmark.commands.shared.passes import key_fields, pass_of
from benchmark.comparison.judging import Comparison
from benchmark.measure.jobs import SideRecord
from benchmark.models.cases import ModelCase
from benchmark.results.rows.comparison import ComparedSide, ComparisonRow, OperatorChange, OtherTime
from benchmark.results.rows.run import Pass


def row_of(comparison: Comparison, machine: str | None = None) -> ComparisonRow:
    """Return the row for one pass's comparison. `machine` is where a cluster has measured it."""
    a, b = comparison.a, comparison.b
    direction = comparison.direction
    criteria = comparison.criteria
    case = a.side.subject
    row = ComparisonRow(
        case=case.text,
        op=case.op,
        category=case.category,
        count=case.count,
        environment=environment_id(b.environment),
        machine=machine,
        direction=direction,
        metric=criteria.metric.name,
        verdict=comparison.verdict,
        reason=comparison.reason,
        **judging.amounts(criteria.metric, *comparison.amounts),
        ratio=comparison.ratio and tidy(comparison.ratio),
        interval=tidy_interval(comparison.interval),
        confidence=criteria.confidence if comparison.interval else None,
        heap_verdicts=comparison.heap_verdicts,
        max_error=comparison.max_error,
        confirmed=comparison.confirmed,
        flags=list(dict.fromkeys(comparison.flags)),
        a=_compared_side(a),
        b=_compared_side(b),
        statuses=list(comparison.statuses),
    )
    if (other := comparison.other_time) and other.ratio:
        row.other_time = OtherTime(
            metric=other.criteria.metric.name,
            verdict=other.verdict,
            **judging.amounts(other.criteria.metric, *other.amounts),
            ratio=tidy(other.ratio),
            interval=tidy_interval(other.interval),
        )
    if evidence := comparison.evidence:
        row.round_ratios = [round(ratio, 5) for ratio in evidence.round_ratios]
        row.interval_covers = evidence.covers
        row.layout_ratios = [round(ratio, 5) for ratio in evidence.group_ratios] if evidence.is_by_layout else None
    if returned := comparison.returned_estimate:
        row.returned_ratio = tidy(returned.ratio)
        row.returned_interval = tidy_interval(returned.interval(criteria.confidence))
    if row.verdict in (*CHANGES, Verdict.MISMATCH) or row.heap_verdicts:
        row.explanation = underneath(pass_of(a, direction) or Pass(), pass_of(b, direction) or Pass())
    if isinstance(case, ModelCase):
        _add_model_details(row, comparison)
    return row


def _add_model_details(row: ComparisonRow, comparison: Comparison) -> None:
    """Add a model's peak memory, and the time of each of its operators.

    The sides are profiled at different moments, so each operator has its least time.
    """
    a, b = comparison.passes
    if None not in (peaks := (a.details.peak_bytes, b.details.peak_bytes)):
        for key, value in judging.amounts(MEMORY, *peaks).items():
            setattr(row, key, value)
    if row.ratio and (a_us := a.profile.least_by_op) and (b_us := b.profile.least_by_op):
        changes = [OperatorChange(name, tidy(a_us.get(name, 0)), tidy(b_us.get(name, 0))) for name in a_us | b_us]
        row.operators = sorted(changes, key=lambda change: -abs(change.b_us - change.a_us))


def _compared_side(record: SideRecord) -> ComparedSide:
    """Return a side's case, settings and environment."""
    resolved = record.facts.resolved if record.facts else None
    return ComparedSide(**key_fields(record.side), resolved=resolved, environment=environment_id(record.environment))
