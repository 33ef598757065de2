"""Every case is screened; the suspects are then judged on fresh data alone."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchmark.core.metrics import METRICS, Metric
from benchmark.core.model_cases import ModelCase
from benchmark.core.results import environment_id
from benchmark.core.rows.comparison import ComparisonRow
from benchmark.core.stats import corrected, log
from benchmark.core.vocabulary import Verdict
from benchmark.execute.jobs import Job, Measurement, Plan
from benchmark.execute.measuring import measure
from benchmark.execute.pool import Pool
from benchmark.tasks.ab.rows import rows_of, usual_metric

THRESHOLD = 0.03
SCREENING = Plan(
    rounds=5,
    slow_rounds=5,
    round_us=5000,
    least_slices=4,
    paired_round_us=50_000,  # a call of a millisecond needs as many pairs as a short one
    rounds_per_process=3,
    profile="none",
    percentiles=False,
    details=False,
    guards=True,
)
SCREENING_LAYOUTS = 2  # pairs of interpreters, where the sides cannot share one
_CONFIRMING_LAYOUTS, _MOST_LAYOUTS, _ROUNDS_A_LAYOUT = 3, 6, 2
_FURTHER_STAGES = 2  # each with new interpreters, whose evidence is added
_BUDGET_A_LAYOUT = 12  # seconds; the imports take a quarter of that
_CONFIRMING_ROUNDS = 8  # and two more for each tenfold of suspects, to make up for the correction
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 48
_AIM = 0.6  # of the threshold, for half of an interval
_WORTH_SECONDS = 6  # on rounds beyond the usual ones, without a budget
_FEW = 8  # with no more cases than this, every open question is worth a second look


@dataclass
class Stages:
    pool: Pool
    plan: Plan = SCREENING
    threshold: float = THRESHOLD
    metric: str | None = None  # None: wall, or op if both sides are on accelerators
    shows_progress: bool = False
    candidates: int = 1  # that are set against one call; the intervals hold for all of them at once
    confirms: bool = True  # false: the screening's verdicts stand
    found: dict[int, list[ComparisonRow]] = field(default_factory=dict)  # each job's rows, by its number, as they come
    environments: dict[str | None, dict[str, Any]] = field(default_factory=dict)

    def run(self, jobs: Sequence[Job]) -> None:
        sampling = {key: value for job in jobs for key, value in self._metric_of(job).sampling.items()}
        plan = replace(self.plan, **sampling)
        self._jobs = [replace(job, apart=True) if self._metric_of(job).apart else job for job in jobs]
        self._is_few = len(jobs) <= _FEW * self.candidates
        is_counted = any(self._metric_of(job).is_counted for job in jobs)
        by_layout = any(job.has_two_interpreters for job in jobs) and not is_counted
        if self._is_few and plan.deadline < math.inf and not is_counted:  # it is the second stage that judges
            plan = replace(plan, rounds=_LEAST_ROUNDS, slow_rounds=_LEAST_ROUNDS)
        if by_layout and self._is_few:
            plan = _with_layouts(replace(plan, rounds=_LEAST_ROUNDS), SCREENING_LAYOUTS)
        elif by_layout:  # many cases share the imports
            plan = _with_layouts(plan, _CONFIRMING_LAYOUTS)
        if any(isinstance(job.sides[0].subject, ModelCase) for job in jobs) and not is_counted:
            plan = replace(plan, details=True, profile="all" if plan.profile == "all" else "several")
        self._screen(_closer(plan) if self._is_few else plan, self.confirms and not is_counted)
        if not (suspects := self._rows_where(lambda row: row.confirmed is False)):
            return
        has_budget = plan.deadline < math.inf
        layouts = _CONFIRMING_LAYOUTS if self._is_few else _MOST_LAYOUTS
        if has_budget:
            affordable = int(min((plan.deadline - self.pool.clock()) / _BUDGET_A_LAYOUT, _MOST_LAYOUTS))
            layouts = max(affordable, SCREENING_LAYOUTS)
        self._confidence = corrected(max(len(suspects), self.candidates))
        self._confirm(suspects, plan, layouts if by_layout else 1, stage=1)
        for stage in range(2, 2 + _FURTHER_STAGES) if by_layout and not has_budget else ():
            if doubts := self._rows_where(self._may_be_luck):
                self.pool.retire_interpreters()
                self._confirm(doubts, plan, layouts, stage)

    def _may_be_luck(self, row: ComparisonRow) -> bool:
        """Its ratio is beyond the threshold, and its interval is not. Only other interpreters can tell."""
        if not (row.confirmed and row.ratio and row.interval):
            return False
        limit, (low, high) = 1 + self.threshold, row.interval
        is_open = row.verdict == Verdict.UNSURE or len(row.layout_ratios or ()) < _MOST_LAYOUTS
        return is_open and (low < limit < row.ratio or row.ratio < 1 / limit < high)

    def _rows_where(self, holds: Callable[[ComparisonRow], bool]) -> list[tuple[int, ComparisonRow]]:
        return [(number, row) for number, rows in sorted(self.found.items()) for row in rows if holds(row)]

    def _screen(self, plan: Plan, has_second_stage: bool) -> None:
        start = self.pool.clock()
        for finished in measure(self.pool, [*self._jobs], plan, "screening" if self.shows_progress else None):
            for measurement in (one for one in finished if one.rounds):
                self.found[measurement.number] = rows = self._rows(measurement, plan, corrected(self.candidates))
                self._jobs[measurement.number] = measurement.job  # as it has turned out: apart, or on some machine
                for row in (row for row in rows if has_second_stage and self._is_suspect(row, self._is_few)):
                    row.verdict, row.confirmed, row.reason = Verdict.UNSURE, False, "screened, but not confirmed"
        rounds = sum(len(row.round_ratios or ()) for rows in self.found.values() for row in rows)
        self._seconds_each = max((self.pool.clock() - start) / max(rounds, 1), 1e-3)  # of one pass's round

    def _metric_of(self, job: Job) -> Metric:
        return METRICS[self.metric] if self.metric else usual_metric(job)

    def _rows(
        self, measurement: Measurement, plan: Plan, confidence: float, earlier: Sequence[ComparisonRow] = ()
    ) -> list[ComparisonRow]:
        self.environments |= {environment_id(side.environment): side.environment for side in measurement.sides}
        return rows_of(measurement, plan, self._metric_of(measurement.job), self.threshold, confidence, earlier)

    def _is_suspect(self, row: ComparisonRow, few: bool) -> bool:
        if row.verdict == Verdict.SAME or not (row.ratio and row.interval):
            return False
        hides = any(max(ratio, 1 / ratio) > 1 + self.threshold * 2 for ratio in row.layout_ratios or ())
        return few or hides or max(row.ratio, 1 / row.ratio) > 1 + self.threshold * 2 / 3

    def _rounds_for(self, suspects: Sequence[ComparisonRow], plan: Plan) -> int:
        """A few get enough for an interval that is narrow beside the threshold or, without a budget, their change."""
        usual = _CONFIRMING_ROUNDS + 2 * round(math.log10(len(suspects)))
        seconds = plan.deadline - self.pool.clock() if plan.deadline < math.inf else _WORTH_SECONDS
        affordable = int(seconds / self._seconds_each / len(suspects))
        if not self._is_few:
            return min(usual, max(affordable, _LEAST_ROUNDS)) if plan.deadline < math.inf else usual
        needed = usual
        for row in (row for row in suspects if len(row.round_ratios or ()) > 1):
            enough = abs(log(row.ratio or 1)) / 2 if plan.deadline == math.inf else 0
            aim = max(math.log1p(self.threshold) * _AIM, enough, 1e-3)
            needed = max(needed, math.ceil((2 * statistics.stdev(map(log, row.round_ratios or ())) / aim) ** 2))
        return min(needed, _MOST_ROUNDS, _MOST_ROUNDS if plan.deadline < math.inf else max(affordable, usual))

    def _confirm(self, suspects: Sequence[tuple[int, ComparisonRow]], plan: Plan, layouts: int, stage: int) -> None:
        """The size does not depend on its own data, and the confidence is corrected for the number of suspects."""
        # Without a budget, further pairs of interpreters are worth more than further rounds in the same ones.
        is_fixed = layouts > 1 and plan.deadline == math.inf
        rounds = layouts * _ROUNDS_A_LAYOUT if is_fixed else self._rounds_for([row for _, row in suspects], plan)
        plan = replace(_closer(plan), rounds=rounds, slow_rounds=rounds, details=True, stage=plan.stage + stage)
        plan = replace(plan, profile="first") if plan.profile == "none" else plan
        if self._is_few and plan.deadline < math.inf:  # all get their turn before it comes
            plan = replace(plan, batch_seconds=math.inf)
        passes: dict[int, list[str]] = {}
        for number, row in suspects:
            passes.setdefault(number, []).append(row.direction)
        numbers, jobs = list(passes), [replace(self._jobs[n], passes=tuple(names)) for n, names in passes.items()]
        plan = _with_layouts(plan, layouts) if layouts > 1 else plan
        for finished in measure(self.pool, jobs, plan, "confirming" if self.shows_progress else None):
            for measurement in (one for one in finished if one.is_finished or one.rounds >= _LEAST_ROUNDS):
                rows = self.found[numbers[measurement.number]]
                for row in self._rows(measurement, plan, self._confidence, rows if stage > 1 else ()):
                    place = [one.direction for one in rows].index(row.direction)
                    row.max_error = row.max_error if row.verdict == Verdict.MISMATCH else rows[place].max_error
                    rows[place], row.confirmed = row, True


def _closer(plan: Plan) -> Plan:
    """For sides in two processes. This halves a round's error, and does not quite double its cost."""
    return replace(plan, round_us=max(plan.round_us, 16_000), slice_us=max(plan.slice_us, 800))


def _with_layouts(plan: Plan, layouts: int) -> Plan:
    rounds = layouts * max(math.ceil(plan.rounds / layouts), _ROUNDS_A_LAYOUT)
    return replace(plan, layouts=layouts, rounds=rounds, slow_rounds=rounds)
