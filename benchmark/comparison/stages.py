"""Compares the two sides of many jobs in two stages: every job is screened, and the suspects are judged on fresh data.

Picking a suspect for its noise would bias its ratio, so only the second stage's samples give its verdict, at a
confidence that is corrected for the number of suspects. The size of that stage never depends on its own data.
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
from benchmark.base.vocabulary import Verdict
from benchmark.comparison.judging import Comparison, Criteria, compare_passes, criteria_for
from benchmark.measure.jobs import Job, Measurement
from benchmark.measure.measuring import measure
from benchmark.measure.plan import Plan
from benchmark.measure.probes import CpuTime, Instructions, MemoryAndWork
from benchmark.measure.profiles import OperatorTimes
from benchmark.measure.sampling import Rounds, Slices
from benchmark.models.cases import ModelCase
from benchmark.process.pool import Pool

THRESHOLD = 0.03
SCREENING = Plan(
    rounds=Rounds(count=5, slow_count=None, per_process=3, device_processes=2),
    # A call of a millisecond needs as many pairs as a short one, hence the long paired rounds.
    slices=Slices(round_us=5000, least=4, paired_round_us=50_000),
    guards=True,
)
SCREENING_LAYOUTS = 2  # pairs of interpreters, where the sides cannot share one
LEAST_ROUNDS = 3
_CONFIRMING_LAYOUTS = 3
_MOST_LAYOUTS = 6
_ROUNDS_A_LAYOUT = 2
_FURTHER_STAGES = 2  # each with new interpreters, whose evidence is added
_BUDGET_A_LAYOUT = 12  # seconds; the imports take a quarter of that
_CONFIRMING_ROUNDS = 8  # and two more for each tenfold of suspects, to make up for the correction
_MOST_ROUNDS = 48
_CONFIRMING_DEVICE_PROCESSES = 4
_AIM = 0.6  # of the threshold, for half of an interval
_WORTH_SECONDS = 6  # on rounds beyond the usual ones, without a budget
_BATCH_SHARE = 0.25  # of the budget that is left, for all rounds of one batch
_CLOSER_COST = 2  # a round of the second stage takes up to this many times as long as one of the first
_LEAST_ROUND_SECONDS = 1e-3
_FEW = 8  # with no more cases than this, every open question is worth a second look
_PROFILED_ROUNDS = 5  # of a model, whose operators are compared by their least times
_ONE_PROFILE = OperatorTimes(rounds=1, rounds_on_accelerator=1)

Suspect = tuple[int, Comparison]  # with its job's number


def plan_for_criteria(plan: Plan, criteria: Criteria) -> Plan:
    """Return the plan with what it takes to measure what the criteria judge."""
    metric = criteria.metric
    if metric.is_counted:
        plan = plan.with_rounds(count=1).with_probes(_ONE_PROFILE, MemoryAndWork())
        plan = replace(plan, conditions=None)
        return plan.with_probes(Instructions()) if metric is INSTRUCTIONS else plan
    if metric is OP or criteria.with_kernels:
        return plan.with_probes(OperatorTimes(rounds=math.inf))
    return plan.with_probes(CpuTime(in_every_round=True)) if metric is CPU else plan


@dataclass
class Stages:
    pool: Pool
    plan: Plan = SCREENING
    threshold: float = THRESHOLD
    metric: str | None = None  # None: the elapsed time and, on accelerators, the kernels' time too
    shows_progress: bool = False
    candidates: int = 1  # that are set against one call; the intervals hold for all of them at once
    spends_budget: bool = False  # a deadline buys narrower intervals, and is not only a limit
    explains: bool = True  # changes and models also get their operators and memory
    comparisons: dict[int, list[Comparison]] = field(default_factory=dict)  # by the job's number, as they come
    jobs: list[Job] = field(default_factory=list)  # as they have turned out: apart, on some machine, and examined

    def run(self, jobs: Sequence[Job]) -> None:
        """Screen and confirm. If a deadline is too near for both, the suspects come before the jobs that are left."""
        self._begin(jobs)
        waiting = list(range(len(jobs)))
        while waiting:
            self._screen(waiting, is_last_stage=False)
            self.confirm(lambda comparison: comparison.confirmed is False)
            left = [number for number in waiting if number not in self.comparisons]
            waiting = left if len(left) < len(waiting) and self._seconds_left > 0 else []

    def screen(self, jobs: Sequence[Job], is_last_stage: bool = True) -> None:
        """Measure every job briefly. Unless this `is_last_stage`, no suspected change counts until it is confirmed."""
        self._begin(jobs)
        self._screen(range(len(jobs)), is_last_stage, stops_for_suspects=False)

    def _begin(self, jobs: Sequence[Job]) -> None:
        self.jobs = [replace(job, apart=True) if self._criteria_of(job).metric.apart else job for job in jobs]
        self.comparisons, self._round_seconds = {}, _LEAST_ROUND_SECONDS

    def _screening_plan(self) -> Plan:
        plan = self._base_plan()
        if self._is_few and self.spends_budget and not self._is_counted:  # it is the second stage that judges
            plan = plan.with_rounds(count=LEAST_ROUNDS)
        if self._is_by_layout and self._is_few:
            plan = _with_layouts(plan.with_rounds(count=LEAST_ROUNDS), SCREENING_LAYOUTS)
        elif self._is_by_layout:  # many cases share the imports
            plan = _with_layouts(plan, _CONFIRMING_LAYOUTS)
        return _closer(plan) if self._is_few else self._in_small_batches(plan)

    def _in_small_batches(self, plan: Plan) -> Plan:
        """Under a budget, a batch must end early enough for its suspects to be confirmed."""
        if not self.spends_budget:
            return plan
        return plan.with_rounds(most_batch_seconds=self._seconds_left * _BATCH_SHARE / plan.rounds.count)

    def _screen(self, numbers: Sequence[int], is_last_stage: bool, stops_for_suspects: bool = True) -> None:
        plan, rounds, label = self._screening_plan(), 0, "screening" if self.shows_progress else None
        start = batch_start = self.pool.clock()
        with contextlib.closing(measure(self.pool, [self.jobs[n] for n in numbers], plan, label)) as batches:
            for finished in batches:
                for measurement in finished:
                    if not measurement.rounds:
                        continue
                    number = numbers[measurement.number]
                    self.jobs[number], self.comparisons[number] = measurement.job_again(), []
                    for comparison in self._compare(measurement, plan, bonferroni_confidence(self.candidates)):
                        is_open = self._is_suspect(comparison) or _is_cut_short(measurement, comparison)
                        self.comparisons[number].append(
                            _unconfirmed(comparison) if is_open and not is_last_stage else comparison
                        )
                        rounds += len(comparison.evidence.round_ratios) if comparison.evidence else 0
                now = self.pool.clock()
                self._round_seconds = max((now - start) / max(rounds, 1), _LEAST_ROUND_SECONDS)  # of one pass
                if stops_for_suspects and self._must_confirm_within(now - batch_start):
                    return
                batch_start = now

    def _must_confirm_within(self, seconds: float) -> bool:
        """Return whether screening for so much longer would leave too little time for the suspects of a slowdown."""
        if not self.spends_budget or self._is_counted:
            return False
        suspects = self._where(lambda one: one.confirmed is False and max(one.ratios, default=0) > 1 + self.threshold)
        needed = len(suspects) * _CONFIRMING_ROUNDS * self._round_seconds * _CLOSER_COST
        return bool(suspects) and self._seconds_left < 2 * seconds + needed

    def confirm(self, is_wanted: Callable[[Comparison], bool]) -> None:
        """Judge the wanted ones among the screened comparisons again, on fresh data alone. The slowest go first."""
        if not (suspects := sorted(self._where(is_wanted), key=lambda suspect: -max(suspect[1].ratios, default=0))):
            return
        layouts = _CONFIRMING_LAYOUTS if self._is_few else _MOST_LAYOUTS
        if self.spends_budget:
            layouts = max(int(min(self._seconds_left / _BUDGET_A_LAYOUT, _MOST_LAYOUTS)), SCREENING_LAYOUTS)
        earlier = len(self._where(lambda comparison: bool(comparison.confirmed) and not is_wanted(comparison)))
        confidence = bonferroni_confidence(max(len(suspects) + earlier, self.candidates))
        self._confirm(suspects, layouts if self._is_by_layout else 1, confidence, stage=1)
        if self._is_by_layout and not self.spends_budget:
            for stage in range(2, 2 + _FURTHER_STAGES):
                if doubts := self._where(self._may_be_luck):
                    self.pool.retire_interpreters()
                    self._confirm(doubts, layouts, confidence, stage)

    @property
    def _is_few(self) -> bool:
        return len(self.jobs) <= _FEW * self.candidates

    @property
    def _is_counted(self) -> bool:
        return self.metric is not None and METRICS[self.metric].is_counted

    @property
    def _is_by_layout(self) -> bool:
        return any(job.has_two_interpreters for job in self.jobs) and not self._is_counted

    @property
    def _seconds_left(self) -> float:
        return self.plan.limits.deadline - self.pool.clock()

    def _criteria_of(self, job: Job, confidence: float = CONFIDENCE) -> Criteria:
        return criteria_for(job, self.metric, self.threshold, confidence)

    def _base_plan(self) -> Plan:
        plan = self.plan
        if self.explains and any(isinstance(job.sides[0].subject, ModelCase) for job in self.jobs):
            plan = plan.with_probes(OperatorTimes(_PROFILED_ROUNDS, _PROFILED_ROUNDS), MemoryAndWork())
        for criteria in dict.fromkeys(map(self._criteria_of, self.jobs)):
            plan = plan_for_criteria(plan, criteria)
        return plan

    def _where(self, holds: Callable[[Comparison], bool]) -> list[Suspect]:
        return [(number, one) for number, found in sorted(self.comparisons.items()) for one in found if holds(one)]

    def _compare(
        self, measurement: Measurement, plan: Plan, confidence: float, earlier: Sequence[Comparison] = ()
    ) -> list[Comparison]:
        found = compare_passes(measurement, plan, self._criteria_of(measurement.job, confidence), earlier=earlier)
        # A comparison outlives its samples, of which a catalogue has millions. One of each round explains a change.
        for record in (record for side in measurement.sides for record in side.passes.values()):
            record.slices = [*{piece.round: piece for piece in record.slices}.values()]
        return found

    def _is_suspect(self, comparison: Comparison) -> bool:
        if comparison.other_time and self._is_suspect(comparison.other_time):
            return True
        if comparison.verdict == Verdict.SAME or not (comparison.interval and comparison.evidence):
            return False
        in_layouts = comparison.evidence.group_ratios if comparison.evidence.is_by_layout else ()
        hides = any(max(ratio, 1 / ratio) > 1 + self.threshold * 2 for ratio in in_layouts)
        is_off = any(max(ratio, 1 / ratio) > 1 + self.threshold * 2 / 3 for ratio in comparison.ratios)
        is_vague = not is_plain_noise(max(comparison.ratios), comparison.interval, self.threshold)
        return self._is_few or hides or is_off or is_vague

    def _may_be_luck(self, comparison: Comparison) -> bool:
        """Return whether only other interpreters can tell if its ratio really lies beyond the threshold."""
        if not (comparison.confirmed and comparison.ratio and comparison.interval and comparison.evidence):
            return False
        limit, ratio, (low, high) = 1 + self.threshold, comparison.ratio, comparison.interval
        is_open = comparison.verdict == Verdict.UNSURE or len(comparison.evidence.group_ratios) < _MOST_LAYOUTS
        return is_open and (low < limit < ratio or ratio < 1 / limit < high)

    def _rounds_for(self, suspects: Sequence[Comparison]) -> int:
        """Return the rounds of the second stage.

        A few suspects get enough for an interval that is narrow beside the threshold or, unless there is a budget to
        spend, beside their change.
        """
        usual = _CONFIRMING_ROUNDS + 2 * round(math.log10(len(suspects)))
        seconds = self._seconds_left if self.plan.has_deadline else _WORTH_SECONDS
        affordable = int(seconds / self._round_seconds / len(suspects))
        if not self._is_few:
            return min(usual, max(affordable, LEAST_ROUNDS)) if self.plan.has_deadline else usual
        needed = usual
        for suspect in suspects:
            if suspect.evidence and len(ratios := suspect.evidence.round_ratios) > 1:
                enough = 0 if self.spends_budget else abs(log(suspect.ratio or 1)) / 2
                aim = max(math.log1p(self.threshold) * _AIM, enough, 1e-3)
                needed = max(needed, math.ceil((2 * statistics.stdev(map(log, ratios)) / aim) ** 2))
        return min(needed, _MOST_ROUNDS, _MOST_ROUNDS if self.spends_budget else max(affordable, usual))

    def _confirming_plan(self, suspects: Sequence[Comparison], layouts: int, stage: int) -> Plan:
        # Without a budget, further pairs of interpreters are worth more than further rounds in the same ones.
        is_fixed = layouts > 1 and not self.spends_budget
        rounds = layouts * _ROUNDS_A_LAYOUT if is_fixed else self._rounds_for(suspects)
        plan = replace(_closer(self._base_plan()), stage=self.plan.stage + stage)
        plan = plan.with_rounds(count=rounds, device_processes=_CONFIRMING_DEVICE_PROCESSES)
        if self.explains and not plan.probe(OperatorTimes):
            plan = plan.with_probes(_ONE_PROFILE)
        plan = plan.with_probes(MemoryAndWork())
        if plan.rounds.keeps_subjects:  # two processes at least, however long it takes to make the subjects
            plan = plan.with_rounds(per_process=math.ceil(rounds / 2))
        if self._is_few and self.spends_budget:  # all get their turn before the deadline comes
            plan = plan.with_rounds(batch_seconds=math.inf)
        else:
            plan = self._in_small_batches(plan)
        return _with_layouts(plan, layouts) if layouts > 1 else plan

    def _confirm(self, suspects: Sequence[Suspect], layouts: int, confidence: float, stage: int) -> None:
        plan = self._confirming_plan([comparison for _, comparison in suspects], layouts, stage)
        passes: dict[int, list[str]] = {}
        for number, comparison in suspects:
            passes.setdefault(number, []).append(comparison.direction)
        numbers, jobs = list(passes), [replace(self.jobs[n], passes=tuple(names)) for n, names in passes.items()]
        if plan.rounds.keeps_subjects:
            self.pool.retire_workers()
        for finished in measure(self.pool, jobs, plan, "confirming" if self.shows_progress else None):
            for measurement in (one for one in finished if one.is_finished or one.rounds >= LEAST_ROUNDS):
                found = self.comparisons[numbers[measurement.number]]
                for again in self._compare(measurement, plan, confidence, found if stage > 1 else ()):
                    place = [one.direction for one in found].index(again.direction)
                    max_error = again.max_error if again.verdict == Verdict.MISMATCH else found[place].max_error
                    found[place] = replace(again, max_error=max_error, confirmed=True)


def _is_cut_short(measurement: Measurement, comparison: Comparison) -> bool:
    return comparison.evidence is not None and not measurement.is_finished and measurement.rounds < LEAST_ROUNDS


def _unconfirmed(comparison: Comparison) -> Comparison:
    return replace(
        comparison, verdict=Verdict.UNSURE, heap_verdicts=None, confirmed=False, reason="screened, but not confirmed"
    )


def _closer(plan: Plan) -> Plan:
    """Lengthen the rounds of sides in two processes. That halves a round's error, at under twice its cost."""
    return plan.with_slices(round_us=max(plan.slices.round_us, 16_000), slice_us=max(plan.slices.slice_us, 800))


def _with_layouts(plan: Plan, layouts: int) -> Plan:
    rounds = layouts * max(math.ceil(plan.rounds.count / layouts), _ROUNDS_A_LAYOUT)
    return plan.with_rounds(layouts=layouts, count=rounds)
