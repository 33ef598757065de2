"""Comparisons as the rows of an `ab` result."""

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
    a, b, direction, criteria = comparison.a, comparison.b, comparison.direction, comparison.criteria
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
        a=_side(a),
        b=_side(b),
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
        row.round_ratios, row.interval_covers = [round(ratio, 5) for ratio in evidence.round_ratios], evidence.covers
        row.layout_ratios = [round(ratio, 5) for ratio in evidence.group_ratios] if evidence.is_by_layout else None
    if returned := comparison.returned_estimate:
        row.returned_ratio = tidy(returned.ratio)
        row.returned_interval = tidy_interval(returned.interval(criteria.confidence))
    if row.verdict in (*CHANGES, Verdict.MISMATCH) or row.heap_verdicts:
        row.explanation = underneath(pass_of(a, direction) or Pass(), pass_of(b, direction) or Pass())
    if isinstance(case, ModelCase):
        _account_for(row, comparison)
    return row


def _account_for(row: ComparisonRow, comparison: Comparison) -> None:
    """Add a model's memory and operators. The sides are profiled at different moments, so each has its least time."""
    a, b = comparison.passes
    if None not in (peaks := (a.details.peak_bytes, b.details.peak_bytes)):
        for key, value in judging.amounts(MEMORY, *peaks).items():
            setattr(row, key, value)
    if row.ratio and (ours := a.profile.least_by_op) and (theirs := b.profile.least_by_op):
        changes = [OperatorChange(name, tidy(ours.get(name, 0)), tidy(theirs.get(name, 0))) for name in ours | theirs]
        row.operators = sorted(changes, key=lambda change: -abs(change.b_us - change.a_us))


def _side(record: SideRecord) -> ComparedSide:
    resolved = record.facts.resolved if record.facts else None
    return ComparedSide(**key_fields(record.side), resolved=resolved, environment=environment_id(record.environment))
