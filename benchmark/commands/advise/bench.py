"""Times proposals against their original, in pairs.

The best of many noisy timings looks better than it is. So proposals are first *screened*, briefly and only to choose
among them, and those chosen are then *confirmed* on fresh data in new workers. Only the confirmation is reported.
"""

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

_SCREENING_ROUNDS = 2
_PLAY_OFF_ROUNDS = 4
_CLOSE_RIVAL = 2  # a proposal that takes less than so many times the best one's time joins the play-off
_MOST_RIVALS = 6
# The whole interval of a gain must lie below this ratio. A percent of a model is worth having, and of a call hardly.
_CALL_RATIO_LIMIT = 0.95
_MODEL_RATIO_LIMIT = 0.99


class Gain(NamedTuple):
    """A proposal that was confirmed to be faster, with the comparison of each pass."""

    proposal: Proposal
    forward: Comparison
    backward: Comparison | None

    @property
    def saved_us(self) -> float:
        """The time that it saves in one forward call, or 0 if other work has disturbed the times."""
        return (self.forward.amounts[0] or 0) - (self.forward.amounts[1] or 0)

    @property
    def obstacle_to_training(self) -> str | None:
        """Why a training step should not take it, if its gradient differs or backward loses what forward gains."""
        if caveats := self.proposal.idea.gradient_caveats:
            return "; ".join(caveats)
        if self.backward is None:
            return None
        original_us, ratio = self.backward.amounts[0], self.backward.ratio
        if not (original_us and ratio):
            return "its backward could not be compared"
        return None if original_us * (ratio - 1) < self.saved_us else "its backward loses what its forward gains"


@dataclass
class ProposalBench:
    """The workers, the original's settings and the deadline with which proposals are timed."""

    pool: Pool
    launch: Launch
    settings: Settings
    plan: Plan

    @property
    def is_over(self) -> bool:
        """Whether the deadline has passed."""
        return self.pool.clock() > self.plan.limits.deadline

    def until(self, share: float) -> ProposalBench:
        """Return the bench with a share of the time that is left."""
        return replace(self, plan=self.plan.for_share_of_time(share, self.pool.clock()))

    def settings_of(self, proposal: Proposal) -> Settings:
        """Return the original's settings with the proposal's changes, resolved by a worker."""
        changed = replace(self.settings, **dict(proposal.idea.changes))
        changed = replace(changed, switches=joined(self.settings.switches, changed.switches))
        return changed if changed == self.settings else self.pool.resolve_settings(self.launch, changed).settings

    def _launch_of(self, proposal: Proposal) -> Launch:
        """Return how to start the proposal's interpreter. Only an allocator needs another than the original's."""
        if SuggestionKind.ALLOCATOR not in proposal.idea.kinds:
            return self.launch
        launch = replace(self.launch, env=proposal.idea.variables, preload=proposal.idea.preload)
        self.pool.resolve_settings(launch, self.settings)
        return launch

    def _jobs(self, case: Case, proposals: Sequence[Proposal], checks: bool) -> list[Job]:
        """Return a job that pairs each proposal with the original. With `checks`, their outputs are compared."""
        candidates = [proposal.case for proposal in proposals]
        pairs = on_equal_values(self.pool, [case] * len(proposals), candidates, self.launch, self.launch)
        jobs = []
        for proposal, (original, candidate) in zip(proposals, pairs, strict=True):
            sides = (
                Side(original, self.settings, self.launch),
                Side(candidate, self.settings_of(proposal), self._launch_of(proposal)),
            )
            lowers = proposal.idea.lowers_precision
            is_checked = checks and (isinstance(case, ModelCase) or not lowers)
            jobs.append(Job(sides, Check.FIRST_SIDE if is_checked else None, excuses_rounding=lowers))
        return jobs

    def _stages(self, case: Case, plan: Plan, candidates: int) -> Stages:
        """Return the comparison engine, with intervals that hold for so many candidates at once."""
        if isinstance(case, ModelCase):
            # A model stays loaded in the workers of one batch. Its edits have rare costs of their own, so the scan
            # for such costs is left out.
            plan = replace(plan, conditions=Conditions(scanning_seconds=0))
            plan = plan.with_rounds(batch_seconds=math.inf).with_slices(least=2)
        return Stages(self.pool, plan, 1 / _ratio_limit(case) - 1, candidates=candidates, explains=False)

    def _with_ratios(self, case: Case, proposals: Sequence[Proposal], rounds: int, per_process: int) -> list[Proposal]:
        """Time the proposals briefly, and return those that ran, each with its worst ratio in any state of the heap."""
        if not proposals:
            return []
        plan = replace(self.plan, passes=("forward",), guards=False, conditions=Conditions(scanning_seconds=0))
        plan = plan.with_rounds(count=rounds, per_process=per_process)
        stages = self._stages(case, plan.with_slices(paired_round_us=10_000, least=3), len(proposals))
        stages.screen(self._jobs(case, proposals, checks=False))
        return [
            replace(proposals[number], ratio=max(passes[0].ratios), reused_ratio=passes[0].ratio)
            for number, passes in stages.comparisons.items()
            if passes and passes[0].ratio
        ]

    def screen(self, case: Case, proposals: Sequence[Proposal]) -> list[Proposal]:
        """Time the proposals briefly, and return those that ran, each with its `ratio`, the best first."""
        rounds = _SCREENING_ROUNDS * (2 if isinstance(case, ModelCase) else 1)  # a model's rounds have few calls
        timed = self._with_ratios(case, proposals, rounds, per_process=rounds)
        return sorted(timed, key=lambda proposal: proposal.ratio)

    def play_off(self, case: Case, screened: Sequence[Proposal]) -> list[Proposal]:
        """Time the best proposal's close rivals again with more pairs, since the screening can swap them."""
        exact = [proposal for proposal in screened if not (proposal.idea.lowers_precision or proposal.idea.changes)]
        close = [proposal for proposal in exact if proposal.ratio < _CLOSE_RIVAL * exact[0].ratio][:_MOST_RIVALS]
        if len(close) < 2:
            return [*screened]
        retimed = self._with_ratios(case, close, _PLAY_OFF_ROUNDS, self.plan.rounds.per_process)
        return (retimed or close) + [proposal for proposal in screened if proposal not in close]

    def is_promising(self, proposal: Proposal) -> bool:
        """Return whether a screened proposal looks fast enough to be worth confirming."""
        return proposal.ratio < _ratio_limit(proposal.case)

    def confirm(self, case: Case, proposals: Sequence[Proposal], stage: int = 1) -> list[Gain]:
        """Time the proposals on fresh data, and return the gains. The intervals hold for all of them at once."""
        bench = replace(self, plan=replace(self.plan, seed=self.plan.seed + 1, stage=stage * 4))
        if not isinstance(case, ModelCase):
            return bench._confirm_together(case, proposals, len(proposals))
        gains = []
        for proposal in proposals:  # one by one, or a short budget would prove none
            share = 1 if proposal is proposals[-1] else 0.5
            gains += bench.until(share)._confirm_together(case, [proposal], len(proposals))
        return gains

    def _confirm_together(self, case: Case, proposals: Sequence[Proposal], candidates: int) -> list[Gain]:
        """Confirm proposals under one plan.

        They must be of one sort: all or none overwrite a tensor, and all or none change the allocator.
        """
        if not proposals or self.is_over:
            return []
        idea = proposals[0].idea
        is_model = isinstance(case, ModelCase)
        directions = ("forward",) if is_model or idea.overwrites else PASSES
        plan = replace(self.plan, passes=directions, guards=not idea.overwrites).with_rounds(count=LEAST_ROUNDS)
        self.pool.retire_workers()
        if SuggestionKind.ALLOCATOR in idea.kinds:
            # Allocators run the same code and were not picked by a screening, so one stage is enough.
            plan = replace(plan, passes=("forward",), guards=False).with_rounds(batch_seconds=math.inf)
            stages = self._stages(case, plan, candidates)
            stages.screen(self._jobs(case, proposals, checks=False))
        else:
            stages = self._stages(case, plan.with_rounds(keeps_subjects=is_model), candidates)
            stages.run(self._jobs(case, proposals, checks=True))
        self.pool.retire_workers()
        return [
            Gain(proposals[number], passes[0], passes[1] if len(passes) > 1 else None)
            for number, passes in sorted(stages.comparisons.items())
            if passes and _is_proved(passes[0], _ratio_limit(case))
        ]


def _is_proved(forward: Comparison, limit: float) -> bool:
    """Return whether the verdict is `faster`, with the whole interval below the limit."""
    return forward.verdict is Verdict.FASTER and forward.interval is not None and forward.interval[1] < limit


def _ratio_limit(case: Case) -> float:
    """Return the ratio below which a change of this case counts as a gain."""
    return _MODEL_RATIO_LIMIT if isinstance(case, ModelCase) else _CALL_RATIO_LIMIT
