"""Times suggestions against their original in pairs: briefly to choose among them, and then on fresh data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmark.base.settings import PASSES, Launch, Settings
from benchmark.base.switches import joined
from benchmark.base.vocabulary import SuggestionKind, Verdict
from benchmark.calls.cases import Case
from benchmark.commands.advise.messages import Proposal
from benchmark.commands.shared.paired_jobs import on_equal_values
from benchmark.comparison.judging import Comparison
from benchmark.comparison.stages import LEAST_ROUNDS, Stages
from benchmark.measure.jobs import Check, Job, Side
from benchmark.measure.plan import Plan
from benchmark.measure.sampling import Conditions
from benchmark.models.cases import ModelCase
from benchmark.process.pool import Pool

_SCREENING_ROUNDS, _PLAY_OFF_ROUNDS = 2, 4
# The interval of a gain must lie below this. A percent of a whole model is worth having, and of one call hardly.
_MOST_OF_A_CALL, _MOST_OF_A_MODEL = 0.95, 0.99
_CLOSE, _MOST_RIVALS = 2, 6  # times the best one's time


class Gain(NamedTuple):
    proposal: Proposal
    forward: Comparison
    backward: Comparison | None

    @property
    def saved_us(self) -> float:
        """The time that it saves in one forward call, or 0 if other work has spoilt the times."""
        return (self.forward.amounts[0] or 0) - (self.forward.amounts[1] or 0)


@dataclass
class ProposalBench:
    pool: Pool
    launch: Launch
    settings: Settings
    plan: Plan

    @property
    def is_over(self) -> bool:
        return self.pool.clock() > self.plan.limits.deadline

    def until(self, share: float) -> ProposalBench:
        """Return the bench with a share of the time that is left."""
        return replace(self, plan=self.plan.for_share_of_time(share, self.pool.clock()))

    def settings_of(self, proposal: Proposal) -> Settings:
        changed = replace(self.settings, **dict(proposal.idea.changes))
        changed = replace(changed, switches=joined(self.settings.switches, changed.switches))
        return changed if changed == self.settings else self.pool.resolve_settings(self.launch, changed).settings

    def _launch_of(self, proposal: Proposal) -> Launch:
        if SuggestionKind.ALLOCATOR not in proposal.idea.kinds:
            return self.launch
        launch = replace(self.launch, env=proposal.idea.variables, preload=proposal.idea.preload)
        self.pool.resolve_settings(launch, self.settings)
        return launch

    def _jobs(self, case: Case, proposals: Sequence[Proposal], checks: bool) -> list[Job]:
        first, second = [case] * len(proposals), [proposal.case for proposal in proposals]
        jobs = []
        for proposal, (ours, theirs) in zip(
            proposals, on_equal_values(self.pool, first, second, self.launch, self.launch), strict=True
        ):
            sides = (
                Side(ours, self.settings, self.launch),
                Side(theirs, self.settings_of(proposal), self._launch_of(proposal)),
            )
            lowers = proposal.idea.lowers_precision
            is_checked = checks and (isinstance(case, ModelCase) or not lowers)
            jobs.append(Job(sides, Check.FIRST_SIDE if is_checked else None, excuses_rounding=lowers))
        return jobs

    def _stages(self, case: Case, plan: Plan, candidates: int) -> Stages:
        if isinstance(
            case, ModelCase
        ):  # one batch, in whose workers the model stays; its edits have its own rare costs
            plan = (
                replace(plan, conditions=Conditions(scanning_seconds=0))
                .with_rounds(batch_seconds=math.inf)
                .with_slices(least=2)
            )
        return Stages(self.pool, plan, 1 / _most(case) - 1, candidates=candidates, explains=False)

    def _rated(self, case: Case, proposals: Sequence[Proposal], rounds: int, per_process: int) -> list[Proposal]:
        """Return those that ran, each with the worst of its ratios in the states of the heap."""
        if not proposals:
            return []
        plan = replace(self.plan, passes=("forward",), guards=False, conditions=Conditions(scanning_seconds=0))
        plan = plan.with_rounds(count=rounds, per_process=per_process)
        stages = self._stages(case, plan.with_slices(paired_round_us=10_000, least=3), len(proposals))
        stages.screen(self._jobs(case, proposals, checks=False))
        return [
            replace(proposals[n], ratio=max(found[0].ratios), reused_ratio=found[0].ratio)
            for n, found in stages.comparisons.items()
            if found and found[0].ratio
        ]

    def screen(self, case: Case, proposals: Sequence[Proposal]) -> list[Proposal]:
        """Return those that ran, each with its `ratio`, the best first."""
        rounds = _SCREENING_ROUNDS * (2 if isinstance(case, ModelCase) else 1)  # its rounds have few calls
        return sorted(self._rated(case, proposals, rounds, per_process=rounds), key=lambda proposal: proposal.ratio)

    def play_off(self, case: Case, screened: Sequence[Proposal]) -> list[Proposal]:
        """The screening can swap close rivals, so those get their ratios from more pairs."""
        exact = [one for one in screened if not (one.idea.lowers_precision or one.idea.changes)]
        close = [one for one in exact if one.ratio < _CLOSE * exact[0].ratio][:_MOST_RIVALS]
        if len(close) < 2:
            return [*screened]
        again = self._rated(case, close, _PLAY_OFF_ROUNDS, self.plan.rounds.per_process)
        return (again or close) + [one for one in screened if one not in close]

    def is_promising(self, proposal: Proposal) -> bool:
        return proposal.ratio < _most(proposal.case)

    def confirm(self, case: Case, proposals: Sequence[Proposal], stage: int = 1) -> list[Gain]:
        """Return those that are gains on fresh data. The intervals hold for all of them at once."""
        bench = replace(self, plan=replace(self.plan, seed=self.plan.seed + 1, stage=stage * 4))
        if not isinstance(case, ModelCase):
            return bench._confirmed(case, proposals, len(proposals))
        shares = [0.5] * (len(proposals) - 1) + [1]  # one by one, or a short budget would prove none
        each = zip(proposals, shares, strict=False)
        return [gain for one, share in each for gain in bench.until(share)._confirmed(case, [one], len(proposals))]

    def _confirmed(self, case: Case, proposals: Sequence[Proposal], candidates: int) -> list[Gain]:
        """The proposals must be of one sort: all or none overwrite a tensor, and all or none change the allocator."""
        if not proposals or self.is_over:
            return []
        idea, is_model = proposals[0].idea, isinstance(case, ModelCase)
        passes = ("forward",) if is_model or idea.overwrites else PASSES
        plan = replace(self.plan, passes=passes, guards=not idea.overwrites).with_rounds(count=LEAST_ROUNDS)
        self.pool.retire_workers()
        if (
            SuggestionKind.ALLOCATOR in idea.kinds
        ):  # they run the same code and were not picked by a screening, so one stage does
            plan = replace(plan, passes=("forward",), guards=False).with_rounds(batch_seconds=math.inf)
            stages = self._stages(case, plan, candidates)
            stages.screen(self._jobs(case, proposals, checks=False))
        else:
            stages = self._stages(case, plan.with_rounds(keeps_subjects=is_model), candidates)
            stages.run(self._jobs(case, proposals, checks=True))
        self.pool.retire_workers()
        gains = [
            Gain(proposals[n], found[0], next(iter(found[1:]), None))
            for n, found in sorted(stages.comparisons.items())
            if found
        ]
        return [gain for gain in gains if _is_proved(gain.forward, _most(case))]


def _is_proved(forward: Comparison, most: float) -> bool:
    return forward.verdict is Verdict.FASTER and forward.interval is not None and forward.interval[1] < most


def _most(case: Case) -> float:
    return _MOST_OF_A_MODEL if isinstance(case, ModelCase) else _MOST_OF_A_CALL
