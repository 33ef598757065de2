"""Compares the two sides of many jobs in two stages: every job is screened, and the suspects are judged on fresh data.

Among a thousand unchanged cases, a 95% interval misses 1 for fifty. Measuring all of them long enough to tell would
take too long. So:

1. *Screening* measures every job in a few rounds. A pass that may have changed becomes a *suspect*.
2. *Confirming* measures only the suspects again, in more rounds.

Picking a suspect for its noise would bias its ratio, so only the second stage's samples give its verdict, at a
confidence that is corrected for the number of suspects (Bonferroni). With 50 suspects, each gets 12 rounds and a 99.9%
interval. The size of that stage never depends on its own data, since stopping once it looks clear would bias it too.

Sides that need two interpreters, such as two builds of torch, differ also by each interpreter's *layout* in memory.
Their rounds are spread over several pairs of interpreters, and a close call gets further pairs.
"""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from benchmark.analysis.metrics import CPU, INSTRUCTIONS, METRICS, OP
from benchmark.analysis.stats import CONFIDENCE, bonferroni_confidence, log
from benchmark.analysis.verdicts import is_plain_noise
from benchmark.base.units import plural
from benchmark.base.vocabulary import Verdict
from benchmark.comparison.judging import Comparison, Criteria, compare_passes, criteria_for
from benchmark.measure.jobs import Job, Measurement
from benchmark.measure.measuring import measure
from benchmark.measure.plan import Plan
from benchmark.measure.probes import CpuTime, Instructions, MemoryAndWork
from benchmark.measure.profiles import OperatorTimes
from benchmark.measure.sampling import Rounds, Slices
from benchmark.measure.verbose import LOGGER, explain
from benchmark.models.cases import ModelCase
from benchmark.process.pool import Pool

THRESHOLD = 0.03  # the least change that counts, by default

# Screening
SCREENING = Plan(
    rounds=Rounds(count=5, slow_count=None, per_process=3, device_processes=2),
    # A call of a millisecond needs as many pairs as a short one, hence the long paired rounds.
    slices=Slices(round_us=5000, least=4, paired_round_us=50_000),
    guards=True,
)
LEAST_ROUNDS = 3  # that a verdict may rest on
_FEW_JOBS = 8  # with no more jobs than this, every pass that is not clearly the same is worth confirming

# Confirming
_CONFIRMING_ROUNDS = 8  # and two more for each tenfold of suspects, to make up for the correction
_MOST_ROUNDS = 48  # however noisy a suspect is
_CONFIRMING_DEVICE_PROCESSES = 4  # on an accelerator, where only processes count as independent
_AIMED_HALF_WIDTH = 0.6  # of a suspect's interval, as a share of the threshold
_EXTRA_ROUNDS_SECONDS = 6  # that rounds beyond the usual ones may take, without a budget
_LONGER_ROUND_US = 16_000  # see `_with_longer_rounds`
_LONGER_SLICE_US = 800

# Sides in two interpreters. A layout is one pair of them.
SCREENING_LAYOUTS = 2  # for screening a few jobs
_CONFIRMING_LAYOUTS = 3  # for confirming a few jobs, and for screening many
_MOST_LAYOUTS = 6  # for confirming many jobs
_ROUNDS_PER_LAYOUT = 2  # at least
_FURTHER_STAGES = 2  # for a close call, each with new interpreters, whose evidence is added

# Budgets
_SECONDS_PER_LAYOUT = 12  # of a budget; the imports take a quarter of that
_BATCH_SHARE = 0.25  # of the budget that is left, for all rounds of one batch
_CONFIRMING_COST = 2  # a round of the second stage takes up to this many times as long as one of the first
_LEAST_ROUND_SECONDS = 1e-3  # assumed for one round of one pass

# Explaining a change
_PROFILED_ROUNDS = 5  # of a model, whose operators are compared by their least times
_ONE_PROFILE = OperatorTimes(rounds=1, rounds_on_accelerator=1)

Suspect = tuple[int, Comparison]  # with its job's number


def plan_for_criteria(plan: Plan, criteria: Criteria) -> Plan:
    """Return the plan with the probes that the criteria's metric needs. A counted metric needs only one round."""
    metric = criteria.metric
    if metric.is_counted:
        plan = plan.with_rounds(count=1).with_probes(_ONE_PROFILE, MemoryAndWork())
        plan = replace(plan, conditions=None)
        return plan.with_probes(Instructions()) if metric is INSTRUCTIONS else plan
    if metric is OP or criteria.with_kernels:
        return plan.with_probes(OperatorTimes(rounds=math.inf))
    if metric is CPU:
        return plan.with_probes(CpuTime(in_every_round=True))
    return plan


@dataclass
class Stages:
    """Screens and confirms a list of jobs. Call `run`, or `screen` and then `confirm`, and read `comparisons`."""

    pool: Pool
    plan: Plan = SCREENING
    threshold: float = THRESHOLD
    metric: str | None = None  # None: the elapsed time and, on accelerators, the kernels' time too
    shows_progress: bool = False
    candidates: int = 1  # that are set against one call; the intervals hold for all of them at once
    spends_budget: bool = False  # a deadline buys narrower intervals, and is not only a limit
    explains: bool = True  # changes and models also get their operators and memory
    # By the job's number, one for each pass. They are filled in as they come, so an interrupted run keeps them.
    comparisons: dict[int, list[Comparison]] = field(default_factory=dict)
    # The jobs with what measuring has shown: whether their sides must run apart, their machine and their behaviour.
    jobs: list[Job] = field(default_factory=list)

    def run(self, jobs: Sequence[Job]) -> None:
        """Screen and confirm. If a deadline is too near for both, the suspects come before the jobs that are left."""
        self._begin(jobs)
        waiting = list(range(len(jobs)))
        while waiting:
            self._screen(waiting, is_last_stage=False)
            self.confirm(lambda comparison: comparison.confirmed is False)
            unscreened = [number for number in waiting if number not in self.comparisons]
            if len(unscreened) == len(waiting) or self._seconds_left <= 0:
                break
            waiting = unscreened

    def screen(self, jobs: Sequence[Job], is_last_stage: bool = True) -> None:
        """Measure every job briefly. Unless this `is_last_stage`, no suspected change counts until it is confirmed."""
        self._begin(jobs)
        self._screen(range(len(jobs)), is_last_stage, stops_for_suspects=False)

    def confirm(self, is_wanted: Callable[[Comparison], bool]) -> None:
        """Judge the wanted ones among the screened comparisons again, on fresh data alone. The slowest go first."""
        suspects = sorted(self._select(is_wanted), key=lambda suspect: -max(suspect[1].ratios, default=0))
        if not suspects:
            return
        layouts = self._confirming_layouts()
        confirmed_before = self._select(lambda comparison: bool(comparison.confirmed) and not is_wanted(comparison))
        confidence = bonferroni_confidence(max(len(suspects) + len(confirmed_before), self.candidates))
        self._confirm(suspects, layouts, confidence, stage=1)
        if self._is_by_layout and not self.spends_budget:
            for stage in range(2, 2 + _FURTHER_STAGES):
                if close_calls := self._select(self._needs_more_layouts):
                    self.pool.retire_interpreters()
                    self._confirm(close_calls, layouts, confidence, stage)

    # What both stages use

    def _begin(self, jobs: Sequence[Job]) -> None:
        """Take these jobs, and forget any earlier ones."""
        self.jobs = [replace(job, apart=True) if self._criteria_for(job).metric.apart else job for job in jobs]
        self.comparisons = {}
        self._round_seconds = _LEAST_ROUND_SECONDS  # what one round of one pass has taken in the screening

    @property
    def _has_few_jobs(self) -> bool:
        return len(self.jobs) <= _FEW_JOBS * self.candidates

    @property
    def _is_counted(self) -> bool:
        """True if the metric is an exact count, which needs no second stage."""
        return self.metric is not None and METRICS[self.metric].is_counted

    @property
    def _is_by_layout(self) -> bool:
        """True if the evidence has to come from several pairs of interpreters."""
        return any(job.has_two_interpreters for job in self.jobs) and not self._is_counted

    @property
    def _seconds_left(self) -> float:
        return self.plan.limits.deadline - self.pool.clock()

    def _criteria_for(self, job: Job, confidence: float = CONFIDENCE) -> Criteria:
        return criteria_for(job, self.metric, self.threshold, confidence)

    def _base_plan(self) -> Plan:
        """Return the given plan with the probes that the jobs' metrics need, and that explain a model's change."""
        plan = self.plan
        if self.explains and any(isinstance(job.sides[0].subject, ModelCase) for job in self.jobs):
            plan = plan.with_probes(OperatorTimes(_PROFILED_ROUNDS, _PROFILED_ROUNDS), MemoryAndWork())
        for criteria in dict.fromkeys(map(self._criteria_for, self.jobs)):
            plan = plan_for_criteria(plan, criteria)
        return plan

    def _in_small_batches(self, plan: Plan) -> Plan:
        """Return the plan with batches that, under a budget, end early enough for their suspects to be confirmed."""
        if not self.spends_budget:
            return plan
        return plan.with_rounds(most_batch_seconds=self._seconds_left * _BATCH_SHARE / plan.rounds.count)

    def _select(self, is_wanted: Callable[[Comparison], bool]) -> list[Suspect]:
        """Return the wanted comparisons with their jobs' numbers, in the order of the jobs."""
        return [
            (number, comparison)
            for number, comparisons in sorted(self.comparisons.items())
            for comparison in comparisons
            if is_wanted(comparison)
        ]

    def _compare(
        self, measurement: Measurement, plan: Plan, confidence: float, earlier: Sequence[Comparison] = ()
    ) -> list[Comparison]:
        """Judge each pass of a measurement, and then free all but the last slice of each of its rounds.

        A comparison outlives its samples, of which a catalogue has millions. One of each round explains a change.
        """
        criteria = self._criteria_for(measurement.job, confidence)
        comparisons = compare_passes(measurement, plan, criteria, earlier=earlier)
        for side in measurement.sides:
            for record in side.passes.values():
                record.slices = list({piece.round: piece for piece in record.slices}.values())
        return comparisons

    # Screening

    def _screening_plan(self) -> Plan:
        """Return the plan of the first stage, which depends on the number of jobs and on whether there is a budget."""
        plan = self._base_plan()
        if self._has_few_jobs and self.spends_budget and not self._is_counted:  # it is the second stage that judges
            plan = plan.with_rounds(count=LEAST_ROUNDS)
        if self._is_by_layout and self._has_few_jobs:
            plan = _with_layouts(plan.with_rounds(count=LEAST_ROUNDS), SCREENING_LAYOUTS)
        elif self._is_by_layout:  # many cases share the imports
            plan = _with_layouts(plan, _CONFIRMING_LAYOUTS)
        return _with_longer_rounds(plan) if self._has_few_jobs else self._in_small_batches(plan)

    def _screen(self, numbers: Sequence[int], is_last_stage: bool, stops_for_suspects: bool = True) -> None:
        """Screen the jobs with these numbers, batch by batch. It may stop early, to leave the suspects their time."""
        plan = self._screening_plan()
        jobs = [self.jobs[number] for number in numbers]
        label = "screening" if self.shows_progress else None
        rounds = 0
        start = batch_start = self.pool.clock()
        with contextlib.closing(measure(self.pool, jobs, plan, label)) as batches:
            for finished in batches:
                for measurement in finished:
                    if measurement.rounds:
                        rounds += self._keep_screened(numbers[measurement.number], measurement, plan, is_last_stage)
                now = self.pool.clock()
                self._round_seconds = max((now - start) / max(rounds, 1), _LEAST_ROUND_SECONDS)
                if stops_for_suspects and self._must_confirm_within(now - batch_start):
                    if unscreened := len(self.jobs) - len(self.comparisons):
                        LOGGER.info(
                            f"Only {max(self._seconds_left, 0):.1f} s of the budget are left, so the suspects are"
                            f" confirmed first, with {plural(unscreened, 'case')} not yet screened."
                        )
                    return
                batch_start = now

    def _keep_screened(self, number: int, measurement: Measurement, plan: Plan, is_last_stage: bool) -> int:
        """Keep a screened job's comparisons, with its suspects marked. Return the rounds of all its passes together."""
        self.jobs[number] = measurement.job_again()
        self.comparisons[number] = []
        rounds = 0
        for comparison in self._compare(measurement, plan, bonferroni_confidence(self.candidates)):
            if comparison.evidence:
                rounds += len(comparison.evidence.round_ratios)
            if not is_last_stage and (self._is_suspect(comparison) or _is_cut_short(measurement, comparison)):
                comparison = _as_unconfirmed(comparison)
            self.comparisons[number].append(comparison)
        return rounds

    def _is_suspect(self, comparison: Comparison) -> bool:
        """Return whether a screened pass may have changed, and so is worth measuring again."""
        if comparison.other_time and self._is_suspect(comparison.other_time):
            return True
        if comparison.verdict == Verdict.SAME or not (comparison.interval and comparison.evidence):
            return False
        layout_ratios = comparison.evidence.group_ratios if comparison.evidence.is_by_layout else ()
        is_far_in_a_layout = any(max(ratio, 1 / ratio) > 1 + self.threshold * 2 for ratio in layout_ratios)
        nears_threshold = any(max(ratio, 1 / ratio) > 1 + self.threshold * 2 / 3 for ratio in comparison.ratios)
        is_vague = not is_plain_noise(max(comparison.ratios), comparison.interval, self.threshold)
        return self._has_few_jobs or is_far_in_a_layout or nears_threshold or is_vague

    def _must_confirm_within(self, seconds: float) -> bool:
        """Return whether screening for so much longer would leave too little time for the suspects of a slowdown."""
        if not self.spends_budget or self._is_counted:
            return False
        suspects = self._select(
            lambda comparison: comparison.confirmed is False and max(comparison.ratios, default=0) > 1 + self.threshold
        )
        needed_seconds = len(suspects) * _CONFIRMING_ROUNDS * self._round_seconds * _CONFIRMING_COST
        return bool(suspects) and self._seconds_left < 2 * seconds + needed_seconds

    # Confirming

    def _confirming_layouts(self) -> int:
        """Return the pairs of interpreters for the second stage, or 1 if the sides share an interpreter."""
        if not self._is_by_layout:
            return 1
        if self.spends_budget:
            return max(int(min(self._seconds_left / _SECONDS_PER_LAYOUT, _MOST_LAYOUTS)), SCREENING_LAYOUTS)
        return _CONFIRMING_LAYOUTS if self._has_few_jobs else _MOST_LAYOUTS

    def _confirming_rounds(self, suspects: Sequence[Comparison]) -> int:
        """Return the rounds of the second stage.

        A few suspects get enough for an interval that is narrow beside the threshold or, unless there is a budget to
        spend, beside their change.
        """
        usual = _CONFIRMING_ROUNDS + 2 * round(math.log10(len(suspects)))
        seconds = self._seconds_left if self.plan.has_deadline else _EXTRA_ROUNDS_SECONDS
        affordable = int(seconds / self._round_seconds / len(suspects))
        if not self._has_few_jobs:
            return min(usual, max(affordable, LEAST_ROUNDS)) if self.plan.has_deadline else usual
        needed = max(usual, *map(self._rounds_for_narrow_interval, suspects))
        if self.spends_budget:
            return min(needed, _MOST_ROUNDS)
        return min(needed, _MOST_ROUNDS, max(affordable, usual))

    def _rounds_for_narrow_interval(self, suspect: Comparison) -> int:
        """Return the rounds that would make a suspect's interval narrow enough, or 0 if its spread is unknown.

        The half width of an interval is about 2 * standard deviation / sqrt(rounds).
        """
        if not suspect.evidence or len(suspect.evidence.round_ratios) < 2:
            return 0
        half_of_change = 0 if self.spends_budget else abs(log(suspect.ratio or 1)) / 2
        half_width = max(math.log1p(self.threshold) * _AIMED_HALF_WIDTH, half_of_change, 1e-3)
        return math.ceil((2 * statistics.stdev(map(log, suspect.evidence.round_ratios)) / half_width) ** 2)

    def _confirming_plan(self, suspects: Sequence[Comparison], layouts: int, stage: int) -> Plan:
        """Return the plan for measuring these suspects again, with the probes that explain a change."""
        # Without a budget, further pairs of interpreters are worth more than further rounds in the same ones.
        is_fixed = layouts > 1 and not self.spends_budget
        rounds = layouts * _ROUNDS_PER_LAYOUT if is_fixed else self._confirming_rounds(suspects)
        plan = replace(_with_longer_rounds(self._base_plan()), stage=self.plan.stage + stage)
        plan = plan.with_rounds(count=rounds, device_processes=_CONFIRMING_DEVICE_PROCESSES)
        if self.explains and not plan.probe(OperatorTimes):
            plan = plan.with_probes(_ONE_PROFILE)
        plan = plan.with_probes(MemoryAndWork())
        if plan.rounds.keeps_subjects:  # two processes at least, however long it takes to make the subjects
            plan = plan.with_rounds(per_process=math.ceil(rounds / 2))
        if self._has_few_jobs and self.spends_budget:  # one batch, so that all are measured before the deadline comes
            plan = plan.with_rounds(batch_seconds=math.inf)
        else:
            plan = self._in_small_batches(plan)
        return _with_layouts(plan, layouts) if layouts > 1 else plan

    def _confirm(self, suspects: Sequence[Suspect], layouts: int, confidence: float, stage: int) -> None:
        """Measure the suspects afresh, and replace their comparisons. From stage 2 on, the evidence adds up."""
        plan = self._confirming_plan([comparison for _, comparison in suspects], layouts, stage)
        passes_by_job: dict[int, list[str]] = {}
        for number, comparison in suspects:
            passes_by_job.setdefault(number, []).append(comparison.direction)
            explain(self.jobs[number], comparison.direction, _why_measured_again(comparison, plan, stage))
        numbers = list(passes_by_job)
        jobs = [replace(self.jobs[number], passes=tuple(passes)) for number, passes in passes_by_job.items()]
        if plan.rounds.keeps_subjects:
            self.pool.retire_workers()
        for finished in measure(self.pool, jobs, plan, "confirming" if self.shows_progress else None):
            for measurement in finished:
                if measurement.is_finished or measurement.rounds >= LEAST_ROUNDS:
                    self._keep_confirmed(numbers[measurement.number], measurement, plan, confidence, stage)

    def _keep_confirmed(self, number: int, measurement: Measurement, plan: Plan, confidence: float, stage: int) -> None:
        """Replace the comparisons of a job's suspected passes with those that its fresh measurement gives."""
        comparisons = self.comparisons[number]
        earlier = comparisons if stage > 1 else []
        for fresh in self._compare(measurement, plan, confidence, earlier):
            place = [comparison.direction for comparison in comparisons].index(fresh.direction)
            max_error = fresh.max_error if fresh.verdict == Verdict.MISMATCH else comparisons[place].max_error
            comparisons[place] = replace(fresh, max_error=max_error, confirmed=True)
            message = f"The fresh rounds gave {_describe_ratio(fresh)}, so the verdict is {fresh.verdict}."
            explain(measurement.job, fresh.direction, message)

    def _needs_more_layouts(self, comparison: Comparison) -> bool:
        """Return whether only other interpreters can tell if a confirmed ratio really lies beyond the threshold."""
        if not (comparison.confirmed and comparison.ratio and comparison.interval and comparison.evidence):
            return False
        limit = 1 + self.threshold
        low, high = comparison.interval
        is_open = comparison.verdict == Verdict.UNSURE or len(comparison.evidence.group_ratios) < _MOST_LAYOUTS
        return is_open and (low < limit < comparison.ratio or comparison.ratio < 1 / limit < high)


def _is_cut_short(measurement: Measurement, comparison: Comparison) -> bool:
    """Return whether the deadline has left a comparison with a ratio, but too few rounds for a verdict."""
    return comparison.evidence is not None and not measurement.is_finished and measurement.rounds < LEAST_ROUNDS


def _as_unconfirmed(comparison: Comparison) -> Comparison:
    """Return a screened comparison as a suspect: it keeps its ratio, and is `unsure` until it is confirmed."""
    reason = "a short first measurement left room for a change, and no second one has checked it"
    return replace(comparison, verdict=Verdict.UNSURE, heap_verdicts=None, confirmed=False, reason=reason)


def _with_longer_rounds(plan: Plan) -> Plan:
    """Return the plan with longer rounds for sides in two processes.

    That halves a round's error, at under twice its cost.
    """
    return plan.with_slices(
        round_us=max(plan.slices.round_us, _LONGER_ROUND_US), slice_us=max(plan.slices.slice_us, _LONGER_SLICE_US)
    )


def _with_layouts(plan: Plan, layouts: int) -> Plan:
    """Return the plan with its rounds spread evenly over so many pairs of interpreters."""
    rounds = layouts * max(math.ceil(plan.rounds.count / layouts), _ROUNDS_PER_LAYOUT)
    return plan.with_rounds(layouts=layouts, count=rounds)


def _describe_ratio(comparison: Comparison) -> str:
    """Return words such as "a ratio of 1.050 (1.010 to 1.090)", for the log."""
    if comparison.ratio is None:
        return "no ratio"
    if comparison.interval is None:
        return f"a ratio of {comparison.ratio:.3f}"
    low, high = comparison.interval
    return f"a ratio of {comparison.ratio:.3f} ({low:.3f} to {high:.3f})"


def _why_measured_again(suspect: Comparison, plan: Plan, stage: int) -> str:
    """Return the log's sentences on a suspect that is about to be measured by this plan."""
    if stage > 1:
        return (
            f"The interpreters so far gave {_describe_ratio(suspect)}, which is too near the threshold."
            f" Adding {plan.rounds.count} rounds in {plan.rounds.layouts} new pairs of interpreters."
        )
    return f"Screening gave {_describe_ratio(suspect)}. Checking that in {plural(plan.rounds.count, 'fresh round')}."
