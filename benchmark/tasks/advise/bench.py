"""Times suggestions against their original in pairs: briefly to choose among them, and then on fresh data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmark.core.advice import Proposal
from benchmark.core.cases import Case
from benchmark.core.metrics import WALL
from benchmark.core.model_cases import ModelCase
from benchmark.core.rows.comparison import ComparisonRow
from benchmark.core.settings import PASSES, Launch, Settings
from benchmark.core.switches import joined
from benchmark.core.vocabulary import Verdict
from benchmark.execute.jobs import Check, Job, Measurement, Plan, Side
from benchmark.execute.measuring import measure_all
from benchmark.execute.pool import Pool
from benchmark.tasks.ab.rows import rows_of, usual_metric
from benchmark.tasks.ab.sides import on_equal_values
from benchmark.tasks.ab.stages import corrected

_SCREENING_ROUNDS, _CONFIRMING_ROUNDS, _LEAST_ROUNDS = 2, 8, 4
# The interval of a gain must lie below this. A percent of a whole model is worth having, and of one call hardly.
_MOST_OF_A_CALL, _MOST_OF_A_MODEL = 0.95, 0.99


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
        self, case: Case, proposals: Sequence[Proposal], plan: Plan
    ) -> list[tuple[Measurement, list[ComparisonRow]]]:
        if not proposals:
            return []
        first, second = [case] * len(proposals), [one.case for one in proposals]
        jobs = [
            Job(
                (Side(ours, self.settings, self.launch), Side(theirs, self.settings_of(one), self.launch)),
                Check.FIRST_SIDE if plan.guards and not one.idea.lowers_precision else None,
            )
            for one, (ours, theirs) in zip(
                proposals, on_equal_values(self.pool, first, second, self.launch, self.launch), strict=True
            )
        ]
        metric, confidence = usual_metric(jobs[0]), corrected(len(jobs))
        if isinstance(case, ModelCase):  # one batch, in whose workers the model stays
            plan = replace(plan, batch_seconds=float("inf"), least_slices=2, rounds_per_process=4)
        plan = replace(plan, slow_rounds=plan.rounds, **metric.sampling)
        return [(one, rows_of(one, plan, metric, 0, confidence)) for one in measure_all(self.pool, jobs, plan)]

    def screen(self, case: Case, proposals: Sequence[Proposal]) -> list[Proposal]:
        """Those that ran, each with its `ratio`, the best first."""
        plan = replace(self.plan, passes=("forward",), rounds=_SCREENING_ROUNDS, paired_round_us=10_000, guards=False)
        found = zip(proposals, self._measured(case, proposals, replace(plan, least_slices=3)), strict=True)
        timed = [replace(one, ratio=ratio) for one, both in found if (ratio := _rough_ratio(*both))]
        return sorted(timed, key=lambda one: one.ratio)

    def is_promising(self, proposal: Proposal) -> bool:
        return proposal.ratio < _most(proposal.case)

    def confirm(self, case: Case, proposals: Sequence[Proposal], stage: int = 1) -> list[Gain]:
        """The intervals hold for all of them at once."""
        passes = ("forward",) if isinstance(case, ModelCase) else PASSES
        plan = replace(self.plan, passes=passes, rounds=_CONFIRMING_ROUNDS, details=True)
        plan = replace(plan, seed=plan.seed + 1, stage=stage)
        gains = []
        for proposal, (measurement, rows) in zip(proposals, self._measured(case, proposals, plan), strict=True):
            if not rows or rows[0].verdict is not Verdict.FASTER or measurement.rounds < _LEAST_ROUNDS:
                continue
            if rows[0].interval and rows[0].interval[1] < _most(case):
                a, b = (side.passes["forward"].details.peak_bytes for side in measurement.sides)
                gains.append(Gain(proposal, rows[0], next(iter(rows[1:]), None), (a, b)))
        return gains


def _rough_ratio(measurement: Measurement, rows: Sequence[ComparisonRow]) -> float | None:
    """Of so few slices, the least times are steadier than the pairs."""
    if not (rows and rows[0].ratio) or rows[0].metric != WALL.name:
        return rows[0].ratio if rows else None
    a, b = (min(one.call_us for one in side.passes["forward"].slices) for side in measurement.sides)
    return b / a


def _most(case: Case) -> float:
    return _MOST_OF_A_MODEL if isinstance(case, ModelCase) else _MOST_OF_A_CALL
