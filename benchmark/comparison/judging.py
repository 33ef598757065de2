"""Turns the paired samples of two sides into a comparison: a ratio of B over A, its interval and a verdict.

Each pass goes through four steps, and each later one can overrule those before:

1. The rounds' ratios give an estimate (`evidence`), and that gives a verdict (`analysis.verdicts`). It must hold in
   both states of the heap (`heap_states`) and, on an accelerator, for both of a call's times (`two_times`).
2. Whatever other work on the machine has distorted is withheld.
3. A ratio that is not the cost of the calls, as when a side caches its answers, is dropped (`guards`).
4. If the sides' outputs differ, the verdict is `mismatch`: a wrong answer is never a speed-up.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmark.analysis import noise
from benchmark.analysis.metrics import INSTRUCTIONS, METRICS, OP, WALL, Metric
from benchmark.analysis.stats import CONFIDENCE, LogRatio, log
from benchmark.analysis.verdicts import NO_INTERVAL, verdict, verdict_on_counts
from benchmark.base.publishing import public_text
from benchmark.base.vocabulary import Agreement, Flag, Status, Verdict
from benchmark.comparison import guards
from benchmark.comparison.evidence import (
    Evidence,
    amounts_by_round,
    evidence_from,
    ratios_by_round,
    ratios_when_returned,
)
from benchmark.comparison.heap_states import verdict_in_both
from benchmark.comparison.outcomes import SideStatus, verdict_without_time
from benchmark.comparison.two_times import JudgedTime, disagreement, precedence
from benchmark.measure.jobs import Check, Counted, Job, Measurement, PassRecord, SideRecord
from benchmark.measure.plan import Plan
from benchmark.measure.trust import WITHHELD
from benchmark.measure.verbose import explain

# Those among the flags of a side's first call that bear on a ratio.
_FLAGS_OF_THE_CALL = (Flag.MAKES_INPUTS, Flag.UNCONVERTED, Flag.WHOLE_STEP, Flag.TF32, Flag.REWOUND)


class Criteria(NamedTuple):
    """What two sides are judged by, and how strictly."""

    threshold: float = 0.0  # the least change that counts
    metric: Metric = WALL
    confidence: float = CONFIDENCE
    names: tuple[str, str] = ("A", "B")  # of the sides, in reasons
    with_kernels: bool = False  # the kernels' time is judged beside `metric`, where both sides have one


@dataclass(frozen=True)
class Comparison:
    """One pass of two sides, with its verdict and all that the verdict rests on."""

    a: SideRecord
    b: SideRecord
    direction: str
    criteria: Criteria
    statuses: tuple[str, str]
    verdict: Verdict = Verdict.UNSURE
    reason: str | None = None
    flags: tuple[Flag, ...] = ()
    amounts: tuple[float | None, float | None] = (None, None)  # of each side, in the metric's unit
    estimate: LogRatio | None = None  # B over A; None if there is no ratio that can be trusted
    evidence: Evidence | None = None
    returned: Evidence | None = None  # while glibc returns the memory of each call, where that changes the ratio
    heap_verdicts: tuple[Verdict, Verdict] | None = None  # in each state of the heap, where they differ
    max_error: float | None = None  # the largest absolute difference between the outputs
    confirmed: bool | None = None  # False: the screening suspects a change, and fresh data has not judged it
    other_time: Comparison | None = None  # on an accelerator, by the time that has not given the verdict

    def by_metric(self, metric: Metric) -> Comparison | None:
        """Return the comparison by this metric: this one, that by an accelerator's other time, or None."""
        for comparison in (self, self.other_time):
            if comparison and comparison.criteria.metric is metric:
                return comparison
        return None

    @property
    def judged_time(self) -> JudgedTime:
        """The verdict and ratio alone, for weighing against those of an accelerator's other time."""
        return JudgedTime(self.criteria.metric.name, self.verdict, self.ratio)

    @property
    def ratio(self) -> float | None:
        """B over A, so above 1 means that B is slower."""
        return self.estimate.ratio if self.estimate else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The ratio's interval, at the criteria's confidence."""
        return self.estimate.interval(self.criteria.confidence) if self.estimate else None

    @property
    def returned_estimate(self) -> LogRatio | None:
        """B over A while glibc returns the memory of each call, if that was measured and the ratio is trusted."""
        return self.returned.estimate if self.returned and self.estimate else None

    @property
    def ratios(self) -> list[float]:
        """B over A in each state of the heap that was measured."""
        return [estimate.ratio for estimate in (self.estimate, self.returned_estimate) if estimate]

    @property
    def passes(self) -> tuple[PassRecord, PassRecord]:
        """The samples of A and of B for this pass."""
        return self.a.passes[self.direction], self.b.passes[self.direction]

    def without_ratio(self, new_verdict: Verdict, reason: str, *flags: Flag) -> Comparison:
        """Return the comparison with its ratio dropped, and with this verdict, reason and further flags."""
        return replace(
            self,
            verdict=new_verdict,
            reason=reason,
            flags=(*self.flags, *flags),
            estimate=None,
            heap_verdicts=None,
            other_time=None,
        )


def criteria_for(job: Job, metric: str | None, threshold: float, confidence: float = CONFIDENCE) -> Criteria:
    """Return the criteria for a named metric. Without one, sides on accelerators are judged by both of their times."""
    with_kernels = metric is None and all(side.settings.device != "cpu" for side in job.sides)
    return Criteria(threshold, METRICS[metric or WALL.name], confidence, with_kernels=with_kernels)


def compare_passes(
    measurement: Measurement, plan: Plan, criteria: Criteria, side: int = 1, earlier: Sequence[Comparison] = ()
) -> list[Comparison]:
    """Compare the side numbered `side` with the first side, and return a comparison for each pass that either has.

    A failure in forward is not reported again for backward. `earlier` comparisons of the job, from other interpreters,
    add their evidence.
    """
    job = measurement.job
    a, b = measurement.sides[0], measurement.sides[side]
    earlier_by_pass = {comparison.direction: comparison for comparison in earlier}
    comparisons: list[Comparison] = []
    for direction in a.passes:
        first = comparisons[0] if comparisons else None
        statuses = _side_status(a.passes[direction]).status, _side_status(b.passes[direction]).status
        is_absent = all(status == Status.ABSENT or (status == Status.SKIPPED and first) for status in statuses)
        if is_absent or (first and not all(record.slices for record in first.passes)):
            continue
        blank = Comparison(a, b, direction, criteria, statuses, flags=_flags_of_sides(job, a, b))
        comparison = _judge_each_time(blank, job, plan, earlier_by_pass.get(direction))
        comparison = _withhold_if_busy(comparison, job)
        comparison = _drop_false_ratio(comparison, job, plan)
        comparison = _check_outputs(comparison, job, plan)
        if first and first.verdict == Verdict.MISMATCH and comparison.verdict != Verdict.MISMATCH:
            comparison = comparison.without_ratio(Verdict.MISMATCH, "the sides already differ in the forward pass")
        comparisons.append(comparison)
    return comparisons


def unreached_comparison(
    job: Job, plan: Plan, criteria: Criteria, environments: Sequence[dict[str, Any]]
) -> Comparison:
    """Return the one comparison that stands for a job which was never measured."""
    a, b = Measurement.of(job, plan.passes).sides
    a.environment, b.environment = environments
    statuses = Status.UNREACHED, Status.UNREACHED
    reason = "the run ended before it reached this case"
    return Comparison(a, b, next(iter(a.passes)), criteria, statuses, reason=reason)


def _side_status(record: PassRecord) -> SideStatus:
    """Return whether one side's pass has a time, has failed or does not exist."""
    if record.failure is not None:
        return SideStatus(record.failure.status, public_text(record.failure.reason))
    return SideStatus(Status.OK if record.slices else Status.ABSENT)


def _flags_of_sides(job: Job, a: SideRecord, b: SideRecord) -> tuple[Flag, ...]:
    """Return the flags that a comparison takes over from its two sides, each once."""
    flags = [*a.flags, *b.flags]
    known_facts = [side.facts for side in (a, b) if side.facts]
    if a.side.subject.is_from_python or b.side.subject.is_from_python:
        flags.append(Flag.FROM_PYTHON)
    flags += [flag for flag in _FLAGS_OF_THE_CALL if any(flag in facts.flags for facts in known_facts)]
    if job.check == Check.FLOAT64 and any(facts.agreement == Agreement.SHAPE for facts in known_facts):
        flags.append(Flag.SHAPES_ONLY)
    return tuple(dict.fromkeys(flags))


# Step 1: the ratio and its verdict


def _judge_each_time(blank: Comparison, job: Job, plan: Plan, earlier: Comparison | None) -> Comparison:
    """Judge by the criteria's metric and, where they ask for it, by the kernels' time. The less favourable decides."""
    criteria = blank.criteria
    elapsed = _judge(blank, job, plan, earlier)
    has_kernel_times = all(record.profile.has_device_time for record in blank.passes)
    if not (criteria.with_kernels and elapsed.ratio and has_kernel_times):
        return elapsed
    kernels = _judge(replace(blank, criteria=criteria._replace(metric=OP)), job, plan, earlier)
    if not kernels.ratio:
        return elapsed
    deciding, other = kernels, elapsed
    if precedence(elapsed.judged_time, criteria.threshold) > precedence(kernels.judged_time, criteria.threshold):
        deciding, other = elapsed, kernels
    if reason := disagreement(deciding.judged_time, other.judged_time):
        return replace(deciding, other_time=other, reason=reason, flags=(*deciding.flags, Flag.TIMES_DISAGREE))
    return replace(deciding, other_time=other)


def _judge(blank: Comparison, job: Job, plan: Plan, earlier: Comparison | None) -> Comparison:
    """Fill in the amounts, the ratio and the verdict by one metric, or the reason why there are none."""
    a, b = blank.passes
    criteria = blank.criteria
    amount_a, amount_b = _typical_amount(a, criteria.metric), _typical_amount(b, criteria.metric)
    blank = replace(blank, amounts=(amount_a, amount_b))
    if without_time := verdict_without_time(_side_status(a), _side_status(b), criteria.names, blank.direction):
        outcome, reason = without_time
        # B's time-out shows no slowdown if A has used most of its own time too.
        if blank.statuses[1] == Status.TIMEOUT and blank.a.seconds > plan.limits.timeout / 2:
            outcome = Verdict.UNSURE
        return replace(blank, verdict=outcome, reason=reason)
    if amount_a is None or amount_b is None:
        return replace(blank, reason=_why_no_amount(a, b, criteria.metric))
    if criteria.metric.is_counted:
        exact = LogRatio(log(amount_b) - log(amount_a), 0.0) if amount_a and amount_b else None
        return replace(blank, verdict=verdict_on_counts(amount_a, amount_b, criteria.threshold), estimate=exact)
    return _judge_rounds(blank, amount_a, job, plan, earlier.by_metric(criteria.metric) if earlier else None)


def _judge_rounds(blank: Comparison, amount_a: float, job: Job, plan: Plan, earlier: Comparison | None) -> Comparison:
    """Fill in the ratio and the verdict from paired rounds, in both states of the heap where those differ."""
    a, b = blank.passes
    criteria = blank.criteria
    if not (ratios := ratios_by_round(a, b, criteria.metric)):
        return replace(blank, reason="the two sides were never timed in the same round, so there is no ratio")
    evidence = evidence_from(ratios, a, job, plan).joined(earlier.evidence if earlier else None)
    estimate = evidence.estimate
    outcome = verdict(estimate.ratio, estimate.interval(criteria.confidence), criteria.threshold)
    reason = None
    # B is A times the ratio, since a median of its own could be from moments of another speed.
    judged = replace(blank, amounts=(amount_a, amount_a * estimate.ratio), estimate=estimate, evidence=evidence)
    if criteria.metric is WALL and (returned_ratios := ratios_when_returned(a, b)):
        returned = evidence_from(returned_ratios, a, job, plan).joined(earlier.returned if earlier else None)
        outcome, reason, in_each_state = verdict_in_both(
            estimate, returned.estimate, criteria.threshold, criteria.confidence
        )
        flags = (*judged.flags, Flag.HEAP_STATES)
        judged = replace(judged, returned=returned, heap_verdicts=in_each_state, flags=flags)
    return replace(judged, verdict=outcome, reason=NO_INTERVAL if estimate.error is None else reason)


def _typical_amount(record: PassRecord, metric: Metric) -> float | None:
    """Return a pass's count, or the median of its rounds' times, or None if the metric was not measured."""
    if metric is INSTRUCTIONS:
        return record.counted.instructions if isinstance(record.counted, Counted) else None
    if metric.is_counted:
        return getattr(record.details, metric.field)
    amounts = amounts_by_round(record, metric).values()
    return statistics.median(amounts) if amounts else None


def _why_no_amount(a: PassRecord, b: PassRecord, metric: Metric) -> str:
    """Return the reason for a comparison whose sides both ran, but did not both give the metric."""
    if metric is INSTRUCTIONS:
        causes = (record.counted for record in (a, b) if isinstance(record.counted, str))
        return f"the instructions were not counted: {public_text(next(causes, 'the run was interrupted'))}"
    missing = "time" if metric.unit == "us" else metric.name
    return f"the profiler reported no {missing} for this case; try --metric wall"


# Step 2: other work


def _is_busy(record: PassRecord) -> bool:
    """Return whether the pass's threads had to wait for a core in at least half of its rounds."""
    rounds = {piece.round for piece in record.slices}
    return bool(rounds) and 2 * len(record.disturbances.contended & rounds) >= len(rounds)


def _withhold_if_busy(comparison: Comparison, job: Job) -> Comparison:
    """Flag the comparison `busy` if either side kept waiting for a core, and withhold what that has distorted."""
    busy = [record for record in comparison.passes if _is_busy(record)]
    if not busy:
        return comparison
    remaining = _withhold_distorted(replace(comparison, flags=(*comparison.flags, Flag.BUSY)))
    if comparison.ratio and not remaining.ratio:
        consequence = "The times and their ratio are withheld."
    elif remaining.amounts != comparison.amounts:
        consequence = "The times are withheld. Their ratio stands, since both sides were slowed alike."
    else:
        consequence = "The comparison is flagged busy."
    rounds = {piece.round for piece in busy[0].slices}
    disturbed = busy[0].disturbances.contended & rounds
    explain(
        job,
        comparison.direction,
        f"Other processes were using the CPU in {len(disturbed)} of {len(rounds)} rounds. {consequence}",
    )
    return remaining


def _withhold_distorted(comparison: Comparison) -> Comparison:
    """Return a comparison that was measured beside other work, without the figures that cannot be trusted.

    Sides on one thread are slowed alike, which spares their ratio. Short calls mostly run unbroken, which spares their
    times too. Neither holds for a side on several threads.
    """
    if comparison.other_time and comparison.criteria.metric is OP:  # a busy host distorts only the elapsed time
        elapsed = _withhold_distorted(comparison.other_time)
        return replace(comparison, other_time=elapsed) if elapsed.ratio else elapsed
    sides = comparison.a, comparison.b
    amount_a, amount_b = comparison.amounts
    if not amount_a or comparison.criteria.metric.is_counted or any(side.is_oversubscribed for side in sides):
        return comparison
    if any(side.side.settings.threads != 1 for side in sides):
        return replace(comparison.without_ratio(Verdict.UNSURE, WITHHELD), amounts=(None, None))
    if max(amount_a, amount_b or 0) > noise.UNBROKEN_CALL_US:
        return replace(comparison, amounts=(None, None))
    return comparison


# Steps 3 and 4: false speed-ups and wrong answers


def _drop_false_ratio(comparison: Comparison, job: Job, plan: Plan) -> Comparison:
    """Drop a ratio of times if a guard shows that one of them is not what the call costs."""
    is_timed = comparison.estimate is not None and not comparison.criteria.metric.is_counted
    if not (is_timed and plan.guards):
        return comparison
    may_keep = [guards.may_keep_answers(side) for side in (comparison.a, comparison.b)]
    if doubt := guards.find_doubt(*comparison.passes, comparison.criteria.names, may_keep):
        explain(job, comparison.direction, f"The ratio is withheld, because {doubt.reason}.")
        return comparison.without_ratio(Verdict.UNSURE, doubt.reason, doubt.flag)
    return comparison


def _check_outputs(comparison: Comparison, job: Job, plan: Plan) -> Comparison:
    """Add the outputs' largest error, and make the verdict `mismatch` if the sides do not compute the same."""
    a, b = comparison.passes
    max_error, problem = b.checks.difference or (None, None)
    if job.excuses_rounding and max_error is not None and math.isfinite(max_error):
        problem = None
    if a.checks.difference:  # both sides were checked against float64
        problem = problem or a.checks.difference.problem
    if plan.guards and job.check and a.slices and b.slices:
        mismatch = guards.find_mismatch(comparison.a, comparison.b, comparison.direction, comparison.criteria.names)
        problem = mismatch or problem
    comparison = replace(comparison, max_error=max_error)
    return comparison.without_ratio(Verdict.MISMATCH, problem) if problem else comparison
