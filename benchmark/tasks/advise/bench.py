"""Times suggestions against their original in pairs: briefly to choose among them, and then on fresh data."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmark.core.advice import Proposal
from benchmark.core.cases import Case
from benchmark.core.metrics import WALL
from benchmark.core.model_cases import ModelCase
from benchmark.core.rows.comparison import ComparisonRow
from benchmark.core.settings import PASSES, Launch, Settings
from benchmark.core.stats import corrected, log
from benchmark.core.switches import joined
from benchmark.core.vocabulary import Verdict
from benchmark.execute.jobs import Check, Job, Measurement, Plan, Side
from benchmark.execute.measuring import measure_all
from benchmark.execute.pool import Pool
from benchmark.tasks.ab.rows import rows_of, usual_metric
from benchmark.tasks.ab.sides import on_equal_values

_SCREENING_ROUNDS, _CONFIRMING_ROUNDS, _LEAST_ROUNDS = 2, 8, 4
# The interval of a gain must lie below this. A percent of a whole model is worth having, and of one call hardly.
_MOST_OF_A_CALL, _MOST_OF_A_MODEL = 0.95, 0.99
_CLOSE, _MOST_RIVALS = 2, 6  # times the best one's time
_MOST_ROUNDS, _ERRORS_AWAY = 96, 4  # of a model's second look, which puts its gain that many errors from the limit


class Gain(NamedTuple):
    proposal: Proposal
    forward: ComparisonRow
    backward: ComparisonRow | None
    peak_bytes: tuple[int | None, int | None]


@dataclass
class Bench:
    pool: Pool
    launch: Launch
    settings: Settings
    plan: Plan

    @property
    def is_over(self) -> bool:
        return self.pool.clock() > self.plan.deadline

    def until(self, share: float) -> Bench:
        """With a share of the time that is left."""
        now = self.pool.clock()
        return replace(self, plan=replace(self.plan, deadline=now + (self.plan.deadline - now) * share))

    def settings_of(self, proposal: Proposal) -> Settings:
        changed = replace(self.settings, **dict(proposal.idea.changes))
        changed = replace(changed, switches=joined(self.settings.switches, changed.switches))
        return changed if changed == self.settings else self.pool.settle(self.launch, changed).settings

    def _measured(
        self, case: Case, proposals: Sequence[Proposal], plan: Plan, among: int = 1
    ) -> list[tuple[Measurement, list[ComparisonRow]]]:
        if not proposals:
            return []
        first, second = [case] * len(proposals), [one.case for one in proposals]
        is_model = isinstance(case, ModelCase)
        jobs = [
            Job(
                (Side(ours, self.settings, self.launch), Side(theirs, self.settings_of(one), self.launch)),
                Check.FIRST_SIDE if plan.guards and (is_model or not one.idea.lowers_precision) else None,
            )
            for one, (ours, theirs) in zip(
                proposals, on_equal_values(self.pool, first, second, self.launch, self.launch), strict=True
            )
        ]
        metric = usual_metric(jobs[0])
        if is_model:  # one batch, in whose workers the model stays
            plan = replace(plan, batch_seconds=math.inf, least_slices=2)
        plan = replace(plan, slow_rounds=plan.rounds, **metric.sampling)
        measured = measure_all(self.pool, jobs, plan)
        for proposal, measurement in zip(proposals, measured, strict=True):
            if proposal.idea.lowers_precision:
                _excuse_rounding(measurement)
        return [(one, rows_of(one, plan, metric, 0, corrected(among))) for one in measured]

    def screen(self, case: Case, proposals: Sequence[Proposal]) -> list[Proposal]:
        """Those that ran, each with its `ratio`, the best first."""
        rounds = _SCREENING_ROUNDS * (2 if isinstance(case, ModelCase) else 1)  # its rounds have few calls
        plan = replace(self.plan, passes=("forward",), rounds=rounds, rounds_per_process=rounds, guards=False)
        plan = replace(plan, paired_round_us=10_000, least_slices=3)
        found = zip(proposals, self._measured(case, proposals, plan), strict=True)
        timed = [replace(one, ratio=ratio) for one, both in found if (ratio := _rough_ratio(*both))]
        return sorted(timed, key=lambda one: one.ratio)

    def play_off(self, case: Case, screened: Sequence[Proposal]) -> list[Proposal]:
        """The screening can swap close rivals, so those get their ratios from more pairs."""
        exact = [one for one in screened if not (one.idea.lowers_precision or one.idea.changes)]
        close = [one for one in exact if one.ratio < _CLOSE * exact[0].ratio][:_MOST_RIVALS]
        if len(close) < 2:
            return [*screened]
        plan = replace(self.plan, passes=("forward",), rounds=_LEAST_ROUNDS, paired_round_us=10_000, guards=False)
        found = zip(close, self._measured(case, close, plan), strict=True)
        again = [replace(one, ratio=(rows and rows[0].ratio) or one.ratio) for one, (_, rows) in found]
        return again + [one for one in screened if one not in close]

    def is_promising(self, proposal: Proposal) -> bool:
        return proposal.ratio < _most(proposal.case)

    def confirm(self, case: Case, proposals: Sequence[Proposal], stage: int = 1) -> list[Gain]:
        """The intervals hold for all of them at once."""
        plan = replace(self.plan, passes=PASSES, rounds=_CONFIRMING_ROUNDS, details=True)
        bench = replace(self, plan=replace(plan, seed=plan.seed + 1, stage=stage))
        if isinstance(case, ModelCase):  # one by one, or a short budget would prove none
            shares = [0.5] * (len(proposals) - 1) + [1]
            found = [
                bench.until(share)._in_model(case, one, len(proposals))
                for one, share in zip(proposals, shares, strict=False)
            ]
        else:
            measured = bench._measured(case, proposals, bench.plan, len(proposals))
            found = [_gain(case, one, *both) for one, both in zip(proposals, measured, strict=True)]
        return [*filter(None, found)]

    def _in_model(self, case: Case, proposal: Proposal, among: int) -> Gain | None:
        """A step outlasts the machine's quick spells, so a small gain may need a second, longer look."""
        plan = replace(self.plan, passes=("forward",), keeps_subjects=True)
        for _ in range(2):
            if self.is_over:
                break
            plan = replace(plan, rounds_per_process=math.ceil(plan.rounds / 2))
            self.pool.retire_workers()
            ((measurement, rows),) = self._measured(case, [proposal], plan, among)
            self.pool.retire_workers()
            if gain := _gain(case, proposal, measurement, rows):
                return gain
            if not (rows and rows[0].interval and (ratio := rows[0].ratio) and ratio < _MOST_OF_A_MODEL):
                break
            spread = statistics.stdev(map(log, rows[0].round_ratios or ()))
            needed = math.ceil((_ERRORS_AWAY * spread / log(ratio / _MOST_OF_A_MODEL)) ** 2)
            plan = replace(plan, rounds=min(max(needed, plan.rounds), _MOST_ROUNDS), stage=plan.stage + 2)
        return None


def _gain(case: Case, proposal: Proposal, measurement: Measurement, rows: Sequence[ComparisonRow]) -> Gain | None:
    if not rows or rows[0].verdict is not Verdict.FASTER or measurement.rounds < _LEAST_ROUNDS:
        return None
    if not (rows[0].interval and rows[0].interval[1] < _most(case)):
        return None
    a, b = (side.passes["forward"].details.peak_bytes for side in measurement.sides)
    return Gain(proposal, rows[0], next(iter(rows[1:]), None), (a, b))


def _excuse_rounding(measurement: Measurement) -> None:
    """Any finite error is for the user to judge."""
    record = measurement.sides[1].passes["forward"]
    if record.difference and (error := record.difference.max_error) is not None and math.isfinite(error):
        record.difference = record.difference._replace(problem=None)


def _rough_ratio(measurement: Measurement, rows: Sequence[ComparisonRow]) -> float | None:
    """Of so few slices, the least times are steadier than the pairs."""
    if not (rows and rows[0].ratio) or rows[0].metric != WALL.name:
        return rows[0].ratio if rows else None
    a, b = (min(one.call_us for one in side.passes["forward"].slices) for side in measurement.sides)
    return b / a


def _most(case: Case) -> float:
    return _MOST_OF_A_MODEL if isinstance(case, ModelCase) else _MOST_OF_A_CALL
