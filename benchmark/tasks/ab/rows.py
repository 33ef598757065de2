"""A paired measurement as rows of an `ab` result."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from benchmark.core.commands import public_text
from benchmark.core.messages import Agreement
from benchmark.core.metrics import INSTRUCTIONS, MEMORY, OP, WALL, Metric
from benchmark.core.model_cases import ModelCase
from benchmark.core.pairs import round_medians, round_ratios
from benchmark.core.results import environment_id
from benchmark.core.rows.comparison import ComparedSide, ComparisonRow, OperatorChange
from benchmark.core.rows.run import Pass
from benchmark.core.stats import across_layouts, paired, tidy
from benchmark.core.vocabulary import CHANGES, Flag, Status, Verdict
from benchmark.execute import guards
from benchmark.execute.jobs import Job, Measurement, PassRecord, Plan, SideRecord
from benchmark.tasks.common import judging
from benchmark.tasks.common.differences import underneath
from benchmark.tasks.common.judging import Outcome
from benchmark.tasks.run.rows import identity, is_busy, pass_of

_OF_THE_CALL = (Flag.MAKES_INPUTS, Flag.UNCONVERTED, Flag.TF32)
_UNBROKEN_US = 1000  # well within a scheduler's time slice


def usual_metric(job: Job) -> Metric:
    return WALL if any(side.settings.device == "cpu" for side in job.sides) else OP


def rows_of(
    measurement: Measurement,
    plan: Plan,
    metric: Metric,
    threshold: float,
    confidence: float,
    earlier: Sequence[ComparisonRow] = (),
) -> list[ComparisonRow]:
    """One for each pass that a side has. What is wrong in forward is not said again for backward.

    `earlier` rows of the job, from other interpreters, add their evidence.
    """
    a, b = measurement.sides
    case = a.side.subject
    rows: list[ComparisonRow] = []
    for direction in a.passes:
        ours, theirs = a.passes[direction], b.passes[direction]
        outcomes = _outcome(ours), _outcome(theirs)
        is_absent = all(status == Status.ABSENT or (status == Status.SKIPPED and rows) for status, _ in outcomes)
        if is_absent or (rows and not all(side.passes["forward"].slices for side in (a, b))):
            continue
        row = ComparisonRow(
            case=case.text,
            op=case.op,
            category=case.category,
            count=case.count,
            environment=environment_id(b.environment),
            machine=measurement.job.machine,
            direction=direction,
            metric=metric.name,
            verdict=Verdict.UNSURE,
            **judging.amounts(metric, _value(ours, metric), _value(theirs, metric)),
            flags=list(dict.fromkeys([*a.flags, *b.flags])),
            a=_side(a),
            b=_side(b),
            statuses=[status for status, _ in outcomes],
        )
        if any(side.side.subject.is_from_python for side in (a, b)):
            row.flags.append(Flag.FROM_PYTHON)
        facts = [side.facts for side in (a, b) if side.facts]
        row.flags += [flag for flag in _OF_THE_CALL if any(flag in one.flags for one in facts)]
        if measurement.job.check and any(one.agreement == Agreement.SHAPE for one in facts):
            row.flags.append(Flag.SHAPES_ONLY)
        if unmeasured := judging.unmeasured(*outcomes):
            row.verdict, row.reason = unmeasured
        else:
            if measurement.job.has_two_interpreters and not metric.is_counted:
                known = [one for one in earlier if one.direction == direction]
                row.round_ratios = [ratio for one in known for ratio in one.round_ratios or ()]
                row.layout_ratios = [ratio for one in known for ratio in one.layout_ratios or ()]
            _judge(row, ours, theirs, metric, threshold, confidence)
        if is_busy(ours) or is_busy(theirs):
            _withhold(row, (a, b))
        if outcomes[1].status == Status.TIMEOUT and a.seconds > plan.timeout / 2:
            row.verdict = Verdict.UNSURE  # A came close to the limit too
        if row.ratio and not metric.is_counted and (doubt := guards.doubt_of(ours, theirs, "AB")):
            row.verdict, row.reason, row.ratio, row.interval = Verdict.UNSURE, doubt.reason, None, None
            row.flags.append(doubt.flag)
        row.max_error, problem = theirs.difference or (None, None)
        if plan.guards and measurement.job.check and ours.slices and theirs.slices:
            problem = guards.fault_of(a, b, direction, "AB") or problem
        if problem or (rows and rows[0].verdict == Verdict.MISMATCH):
            row.verdict, row.reason = Verdict.MISMATCH, problem or "forward differs"
            row.ratio = row.interval = None
        if row.verdict in (*CHANGES, Verdict.MISMATCH):
            row.explanation = underneath(pass_of(ours, plan) or Pass(), pass_of(theirs, plan) or Pass())
        if isinstance(case, ModelCase):
            _account_for(row, ours, theirs)
        rows.append(row)
    return rows


def _account_for(row: ComparisonRow, a: PassRecord, b: PassRecord) -> None:
    """The sides are profiled at different moments, so each operator has its least time."""
    if None not in (peaks := (a.details.peak_bytes, b.details.peak_bytes)):
        for key, value in judging.amounts(MEMORY, *peaks).items():
            setattr(row, key, value)
    if row.ratio and (ours := a.least_by_op) and (theirs := b.least_by_op):
        changes = [OperatorChange(name, tidy(ours.get(name, 0)), tidy(theirs.get(name, 0))) for name in ours | theirs]
        row.operators = sorted(changes, key=lambda one: -abs(one.b_us - one.a_us))


def _withhold(row: ComparisonRow, sides: tuple[SideRecord, SideRecord]) -> None:
    """Lone threads suffer alike, which spares the ratio, and a short call mostly runs unbroken. Several do neither."""
    row.flags.append(Flag.BUSY)
    if not row.a_us or any(side.is_oversubscribed for side in sides):
        return
    if any(side.side.settings.threads != 1 for side in sides):
        row.verdict, row.reason = Verdict.UNSURE, "withheld, since other work held the cores"
        row.a_us = row.b_us = row.ratio = row.interval = None
    elif max(row.a_us, row.b_us or 0) > _UNBROKEN_US:
        row.a_us = row.b_us = None


def _side(record: SideRecord) -> ComparedSide:
    resolved = record.facts.resolved if record.facts else None
    return ComparedSide(**identity(record.side), resolved=resolved, environment=environment_id(record.environment))


def _outcome(record: PassRecord) -> Outcome:
    if record.failure is not None:
        return Outcome(record.failure.status, public_text(record.failure.reason))
    return Outcome(Status.OK if record.slices else Status.ABSENT)


def _value(record: PassRecord, metric: Metric) -> float | None:
    if metric is INSTRUCTIONS:
        return record.counted.instructions if record.counted else None
    if metric.is_counted:
        return getattr(record.details, metric.field)
    samples = round_medians(record.slices) if metric is WALL else getattr(record, metric.field).values()
    return statistics.median(samples) if samples else None


def _ratios(a: PassRecord, b: PassRecord, metric: Metric, process: int | None = None) -> list[float]:
    """One a round: of all, or of one process."""
    slices = [piece for piece in a.slices if process in (None, piece.process)]
    if metric is WALL:
        return round_ratios(slices, b.slices)
    ours, theirs, rounds = getattr(a, metric.field), getattr(b, metric.field), {piece.round for piece in slices}
    return [theirs[number] / value for number, value in ours.items() if number in theirs.keys() & rounds and value]


def _judge(
    row: ComparisonRow, a: PassRecord, b: PassRecord, metric: Metric, threshold: float, confidence: float
) -> None:
    """Ratios that the row has already count too."""
    x, y = _value(a, metric), _value(b, metric)
    if metric is INSTRUCTIONS and None in (x, y):
        row.reason = f"not counted: {public_text(a.why_uncounted or b.why_uncounted or 'the run was interrupted')}"
    elif x is None or y is None:
        row.reason = f"the profiler gives no {'time' if metric.unit == 'us' else metric.name} here; try --metric wall"
    elif metric.is_counted:
        judging.judge_counts(row, x, y, threshold)
    elif ratios := _ratios(a, b, metric):
        each = [found for one in {piece.process for piece in a.slices} if (found := _ratios(a, b, metric, one))]
        row.round_ratios = [*(row.round_ratios or ()), *(round(ratio, 5) for ratio in ratios)]
        estimate, where = paired(ratios), f"{len(each)} processes"
        if row.layout_ratios is not None:
            row.layout_ratios += [round(statistics.median(found), 5) for found in each]
            estimate, where = across_layouts(row.layout_ratios), f"{len(row.layout_ratios)} pairs of interpreters"
        judging.judge_ratio(row, estimate, threshold, confidence)
        row.b_us = tidy(x * estimate.ratio)  # a median of its own could be from moments of another speed
        row.interval_covers = f"{len(row.round_ratios)} rounds in {where}"
    else:
        row.reason = "the sides have no round in common"
