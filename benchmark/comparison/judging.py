"""Turns the paired samples of two sides into a comparison.

A round gives one ratio, the median over its pairs of slices, and the rounds give the estimate and its interval. The
ratio is then withheld if other work has spoilt it, and dropped if a guard shows it to be false.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmark.analysis import noise
from benchmark.analysis.metrics import CPU, INSTRUCTIONS, METRICS, OP, WALL, Metric
from benchmark.analysis.slices import by_round, round_ratios
from benchmark.analysis.stats import CONFIDENCE, LogRatio, log, paired_ratio, ratio_across_layouts
from benchmark.analysis.verdicts import NO_INTERVAL, verdict, verdict_on_counts
from benchmark.base.publishing import public_text
from benchmark.base.vocabulary import Agreement, Flag, Status, Verdict
from benchmark.comparison import guards
from benchmark.comparison.heap_states import verdict_in_both
from benchmark.comparison.outcomes import SideStatus, verdict_without_time
from benchmark.comparison.two_times import JudgedTime, disagreement, precedence
from benchmark.measure.conditions import allocate_alike
from benchmark.measure.jobs import Check, Counted, Job, Measurement, PassRecord, SideRecord
from benchmark.measure.plan import Plan
from benchmark.measure.trust import WITHHELD

_FLAGS_OF_THE_CALL = (Flag.MAKES_INPUTS, Flag.UNCONVERTED, Flag.TF32)
_LEAST_PROCESSES = 3  # that an interval can rest on


class Criteria(NamedTuple):
    threshold: float = 0.0  # the least change that counts
    metric: Metric = WALL
    confidence: float = CONFIDENCE
    names: tuple[str, str] = ("A", "B")  # of the sides, in reasons
    with_kernels: bool = False  # the kernels' time is judged beside `metric`, where both sides have one


@dataclass(frozen=True)
class Evidence:
    """B over A in one state of the heap."""

    round_ratios: tuple[float, ...]
    # One ratio for each independent process or pair of interpreters, where the rounds within one are not independent.
    group_ratios: tuple[float, ...] = ()
    is_by_layout: bool = False  # the groups are pairs of interpreters
    processes: int = 0
    is_on_accelerator: bool = False  # the groups are processes, and few

    @property
    def estimate(self) -> LogRatio:
        if self.is_by_layout or (self.is_on_accelerator and self.group_ratios):
            return ratio_across_layouts(self.group_ratios)
        return paired_ratio(self.group_ratios or self.round_ratios)

    @property
    def covers(self) -> str:
        where = f"{self.processes} processes" if self.processes > 1 else "one process"
        where = f"{len(self.group_ratios)} pairs of interpreters" if self.is_by_layout else where
        return f"{len(self.round_ratios)} rounds in {where}"

    def joined(self, earlier: Evidence | None) -> Evidence:
        """Return it with the evidence of other interpreters."""
        if earlier is None or not self.is_by_layout:
            return self
        return replace(
            self,
            round_ratios=earlier.round_ratios + self.round_ratios,
            group_ratios=earlier.group_ratios + self.group_ratios,
        )


@dataclass(frozen=True)
class Comparison:
    """One pass of two sides, judged."""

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
    max_error: float | None = None
    confirmed: bool | None = None  # False: the screening suspects a change, and fresh data has not judged it
    other_time: Comparison | None = None  # on an accelerator, by the time that has not given the verdict

    def by_metric(self, metric: Metric) -> Comparison | None:
        """Return the comparison by one of an accelerator's two times."""
        return next((one for one in (self, self.other_time) if one and one.criteria.metric is metric), None)

    @property
    def judged_time(self) -> JudgedTime:
        return JudgedTime(self.criteria.metric.name, self.verdict, self.ratio)

    @property
    def ratio(self) -> float | None:
        return self.estimate.ratio if self.estimate else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.estimate.interval(self.criteria.confidence) if self.estimate else None

    @property
    def returned_estimate(self) -> LogRatio | None:
        return self.returned.estimate if self.returned and self.estimate else None

    @property
    def ratios(self) -> list[float]:
        """B over A in each state of the heap that was measured."""
        return [estimate.ratio for estimate in (self.estimate, self.returned_estimate) if estimate]

    @property
    def passes(self) -> tuple[PassRecord, PassRecord]:
        return self.a.passes[self.direction], self.b.passes[self.direction]

    def without_ratio(self, found: Verdict, reason: str, *flags: Flag) -> Comparison:
        return replace(
            self,
            verdict=found,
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
    """Judge each pass that `side` or the first side has. What is wrong in forward is not said again for backward.

    `earlier` comparisons of the job, from other interpreters, add their evidence.
    """
    a, b = measurement.sides[0], measurement.sides[side]
    found: list[Comparison] = []
    for direction in a.passes:
        statuses = _outcome(a.passes[direction]).status, _outcome(b.passes[direction]).status
        is_absent = all(status == Status.ABSENT or (status == Status.SKIPPED and found) for status in statuses)
        if is_absent or (found and not all(record.slices for record in found[0].passes)):
            continue
        blank = Comparison(a, b, direction, criteria, statuses, flags=_flags(measurement.job, a, b))
        known = next((one for one in earlier if one.direction == direction), None)
        judged = _checked(
            _guarded(_judged_by_each_time(blank, measurement.job, plan, known), plan), measurement.job, plan
        )
        if found and found[0].verdict == Verdict.MISMATCH and judged.verdict != Verdict.MISMATCH:
            judged = judged.without_ratio(Verdict.MISMATCH, "forward differs")
        found.append(judged)
    return found


def unreached_comparison(
    job: Job, plan: Plan, criteria: Criteria, environments: Sequence[dict[str, Any]]
) -> Comparison:
    """Return the one comparison that stands for a job which was never measured."""
    a, b = Measurement.of(job, plan.passes).sides
    a.environment, b.environment = environments
    statuses = Status.UNREACHED, Status.UNREACHED
    return Comparison(a, b, next(iter(a.passes)), criteria, statuses, reason="the run ended before its turn")


def is_busy(record: PassRecord) -> bool:
    """Return whether the pass's threads had to wait for a core in half of its rounds."""
    rounds = {piece.round for piece in record.slices}
    return bool(rounds) and 2 * len(record.disturbances.contended & rounds) >= len(rounds)


def amounts_by_round(record: PassRecord, metric: Metric) -> Mapping[int, float]:
    if metric is WALL:
        return {number: statistics.median(times) for number, times in by_round(record.slices).items()}
    return record.profile.op_us if metric is OP else record.cpu.cpu_us if metric is CPU else record.first_us


def _outcome(record: PassRecord) -> SideStatus:
    if record.failure is not None:
        return SideStatus(record.failure.status, public_text(record.failure.reason))
    return SideStatus(Status.OK if record.slices else Status.ABSENT)


def _flags(job: Job, a: SideRecord, b: SideRecord) -> tuple[Flag, ...]:
    flags, facts = [*a.flags, *b.flags], [side.facts for side in (a, b) if side.facts]
    if a.side.subject.is_from_python or b.side.subject.is_from_python:
        flags.append(Flag.FROM_PYTHON)
    flags += [flag for flag in _FLAGS_OF_THE_CALL if any(flag in found.flags for found in facts)]
    if job.check == Check.FLOAT64 and any(found.agreement == Agreement.SHAPE for found in facts):
        flags.append(Flag.SHAPES_ONLY)
    return tuple(dict.fromkeys(flags))


def _amount(record: PassRecord, metric: Metric) -> float | None:
    if metric is INSTRUCTIONS:
        return record.counted.instructions if isinstance(record.counted, Counted) else None
    if metric.is_counted:
        return getattr(record.details, metric.field)
    amounts = amounts_by_round(record, metric).values()
    return statistics.median(amounts) if amounts else None


def _judged_by_each_time(blank: Comparison, job: Job, plan: Plan, earlier: Comparison | None) -> Comparison:
    criteria = blank.criteria
    elapsed = _judged(blank, job, plan, earlier and earlier.by_metric(criteria.metric))
    if not (criteria.with_kernels and elapsed.ratio and all(one.profile.has_device_time for one in blank.passes)):
        return elapsed
    kernels = _judged(
        replace(blank, criteria=criteria._replace(metric=OP)), job, plan, earlier and earlier.by_metric(OP)
    )
    if not kernels.ratio:
        return elapsed
    deciding, other = sorted([kernels, elapsed], key=lambda one: -precedence(one.judged_time, criteria.threshold))
    reason = disagreement(deciding.judged_time, other.judged_time)
    flags = (*deciding.flags, Flag.TIMES_DISAGREE) if reason else deciding.flags
    return replace(deciding, other_time=other, reason=reason or deciding.reason, flags=flags)


def _judged(blank: Comparison, job: Job, plan: Plan, earlier: Comparison | None) -> Comparison:
    (ours, theirs), (threshold, metric, confidence, names, _) = blank.passes, blank.criteria
    x, y = _amount(ours, metric), _amount(theirs, metric)
    blank = replace(blank, amounts=(x, y))
    if problem := verdict_without_time(_outcome(ours), _outcome(theirs), names, blank.direction):
        is_near_limit = blank.statuses[1] == Status.TIMEOUT and blank.a.seconds > plan.limits.timeout / 2
        return replace(blank, verdict=Verdict.UNSURE if is_near_limit else problem[0], reason=problem[1])
    if x is None or y is None:
        return replace(blank, reason=_why_no_amount(ours, theirs, metric))
    if metric.is_counted:
        exact = LogRatio(log(y) - log(x), 0.0) if x and y else None
        return replace(blank, verdict=verdict_on_counts(x, y, threshold), estimate=exact)
    if not (ratios := _ratios_by_round(ours, theirs, metric)):
        return replace(blank, reason="the sides have no round in common")
    evidence = _evidence(ratios, ours, job, plan).joined(earlier.evidence if earlier else None)
    estimate = evidence.estimate
    found, reason = verdict(estimate.ratio, estimate.interval(confidence), threshold), None
    # B is A times the ratio, since a median of its own could be from moments of another speed.
    judged = replace(blank, amounts=(x, x * estimate.ratio), estimate=estimate, evidence=evidence)
    if metric is WALL and (when_returned := _ratios_when_returned(ours, theirs)):
        returned = _evidence(when_returned, ours, job, plan).joined(earlier.returned if earlier else None)
        found, reason, in_each_state = verdict_in_both(estimate, returned.estimate, threshold, confidence)
        judged = replace(
            judged, returned=returned, heap_verdicts=in_each_state, flags=(*judged.flags, Flag.HEAP_STATES)
        )
    return replace(judged, verdict=found, reason=reason if estimate.error is not None else NO_INTERVAL)


def _why_no_amount(a: PassRecord, b: PassRecord, metric: Metric) -> str:
    if metric is INSTRUCTIONS:
        causes = (record.counted for record in (a, b) if isinstance(record.counted, str))
        return f"not counted: {public_text(next(causes, 'the run was interrupted'))}"
    return f"the profiler gives no {'time' if metric.unit == 'us' else metric.name} here; try --metric wall"


def _ratios_by_round(a: PassRecord, b: PassRecord, metric: Metric) -> dict[int, float]:
    if metric is WALL:
        return round_ratios(a.slices, b.slices)
    ours, theirs, rounds = amounts_by_round(a, metric), amounts_by_round(b, metric), {piece.round for piece in a.slices}
    return {
        number: theirs[number] / value for number, value in ours.items() if number in theirs.keys() & rounds and value
    }


def _ratios_when_returned(a: PassRecord, b: PassRecord) -> dict[int, float]:
    """Return each round's ratio in the second state of the heap. A side that has only one state keeps its time."""
    if allocate_alike([a, b]):
        return {}
    ours, theirs = (by_round(record.returned if record.heap.has_two_states else record.slices) for record in (a, b))
    return {
        number: statistics.median(theirs[number]) / max(statistics.median(times), 1e-9)
        for number, times in ours.items()
        if number in theirs
    }


def _evidence(ratios: Mapping[int, float], a: PassRecord, job: Job, plan: Plan) -> Evidence:
    process_of = {piece.round: piece.process for piece in a.slices}
    by_process = defaultdict(list)
    for number, ratio in ratios.items():
        by_process[process_of.get(number)].append(ratio)
    # Kept subjects share their code and tensors within a process, so its rounds count once.
    is_grouped = job.has_two_interpreters or (plan.rounds.keeps_subjects and len(by_process) >= _LEAST_PROCESSES)
    is_grouped |= job.is_on_accelerator and len(by_process) > 1
    groups = tuple(map(statistics.median, by_process.values())) if is_grouped else ()
    return Evidence(tuple(ratios.values()), groups, job.has_two_interpreters, len(by_process), job.is_on_accelerator)


def _guarded(comparison: Comparison, plan: Plan) -> Comparison:
    """Withhold what other work has spoilt, and drop a ratio that is not the cost of the calls."""
    if any(map(is_busy, comparison.passes)):
        comparison = _withheld(replace(comparison, flags=(*comparison.flags, Flag.BUSY)))
    is_timed = comparison.estimate is not None and not comparison.criteria.metric.is_counted
    may_keep = [guards.may_keep_answers(side) for side in (comparison.a, comparison.b)]
    if (
        is_timed
        and plan.guards
        and (doubt := guards.find_doubt(*comparison.passes, comparison.criteria.names, may_keep))
    ):
        return comparison.without_ratio(Verdict.UNSURE, doubt.reason, doubt.flag)
    return comparison


def _withheld(comparison: Comparison) -> Comparison:
    """Lone threads suffer alike, which spares the ratio, and a short call mostly runs unbroken. Several do neither."""
    if comparison.other_time and comparison.criteria.metric is OP:  # a busy host spoils only the elapsed time
        elapsed = _withheld(comparison.other_time)
        return replace(comparison, other_time=elapsed) if elapsed.ratio else elapsed
    sides, (x, y) = (comparison.a, comparison.b), comparison.amounts
    if not x or comparison.criteria.metric.is_counted or any(side.is_oversubscribed for side in sides):
        return comparison
    if any(side.side.settings.threads != 1 for side in sides):
        return replace(comparison.without_ratio(Verdict.UNSURE, WITHHELD), amounts=(None, None))
    return replace(comparison, amounts=(None, None)) if max(x, y or 0) > noise.UNBROKEN_CALL_US else comparison


def _checked(comparison: Comparison, job: Job, plan: Plan) -> Comparison:
    """A wrong answer is never a speed-up."""
    ours, theirs = comparison.passes
    max_error, problem = theirs.checks.difference or (None, None)
    if job.excuses_rounding and max_error is not None and math.isfinite(max_error):
        problem = None
    if ours.checks.difference:  # both sides were checked against float64
        problem = problem or ours.checks.difference.problem
    if plan.guards and job.check and ours.slices and theirs.slices:
        problem = (
            guards.find_mismatch(comparison.a, comparison.b, comparison.direction, comparison.criteria.names) or problem
        )
    comparison = replace(comparison, max_error=max_error)
    return comparison.without_ratio(Verdict.MISMATCH, problem) if problem else comparison
