"""The search for faster ways to write one call.

Each stage costs more than the one before, and so gets fewer candidates:

1. *Propose.* A worker rewrites the call, keeps what gives the same values, and times that roughly.
2. *Combine.* The best proposals are rewritten again.
3. *Screen.* The quickest are timed against the original, in pairs.
4. *Vet.* The best of those are checked over the whole range of their dtype.
5. *Confirm.* What is left is timed on fresh values, with a confidence interval.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from benchmark.base.errors import one_line
from benchmark.base.publishing import public_text
from benchmark.base.units import format_change
from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.cases import Case
from benchmark.commands.advise import page_faults, switches
from benchmark.commands.advise.bench import Gain, ProposalBench
from benchmark.commands.advise.messages import Idea, Proposal, Proposed, Target
from benchmark.commands.advise.requests import Propose
from benchmark.commands.advise.vetting import vet
from benchmark.correctness.harness import Harness
from benchmark.correctness.matches import CallMatch
from benchmark.process.processes import RequestFailed
from benchmark.rules.rewrites import USER_REWRITE_RULES

# These are ratios of a proposal's rough time to that of the call which it was made from.
_WORTH_SCREENING = 1.15  # above 1, since a rough time can hide a gain
_WORTH_COMBINING = 1.5  # a first step may lose, and still prepare a second that wins
_WORTH_A_SECOND_STEP = 0.9  # a longer suggestion has to gain clearly over the shorter

# How many proposals reach each stage. They bound the time of a search.
_MOST_COMBINED = 2
_MOST_SCREENED = 10
_MOST_VETTED = 6
_MOST_HIDDEN = 2

_PRICE_OF_A_STEP = 1.07  # of two suggestions that chance could swap, the simpler goes first
# The kinds that change how operands are stored. In a combination they come after a rewrite rule, never before.
_TRANSFORM_KINDS = (
    SuggestionKind.STRIDES,
    SuggestionKind.MEMORY_FORMAT,
    SuggestionKind.DTYPE,
    SuggestionKind.AXIS,
    SuggestionKind.PADDING,
)
_LAYOUT_KINDS = frozenset((SuggestionKind.MEMORY_FORMAT, SuggestionKind.AXIS))
_TIMED_ALONE = "the ratio is that of this call's forward by itself, and not of the step"
_OTHER_STRIDES = "the result has other strides"
# A user is shown the fastest proposal that meets each of these demands. One proposal may meet all.
_DEMANDS: tuple[Callable[[Idea], bool], ...] = (
    lambda idea: True,
    lambda idea: not idea.lowers_precision,
    lambda idea: not idea.lowers_precision and not idea.caveats,
)
_DEMANDS_IN_TRAINING = (*_DEMANDS, lambda idea: not idea.gradient_caveats)


@dataclass
class CallAdvice:
    """What the search has found for one target."""

    target: Target
    python: str = ""  # the original call, in the names that the suggestions use
    gains: list[Gain] = field(default_factory=list)
    tried: Counter[SuggestionKind] = field(default_factory=Counter)
    reason: str | None = None  # why gains may be missing
    is_measured: bool = False  # the original runs
    notes: list[str] = field(default_factory=list)

    def count(self, proposals: Sequence[Proposal]) -> None:
        """Count the proposals as tried, each under the kind of its last step."""
        self.tried.update(proposal.idea.kinds[-1] for proposal in proposals)

    def explain(self, bench: ProposalBench, unconfirmed: int) -> None:
        """Record why gains may be missing: the budget has ended, or some proposals could not be confirmed."""
        if bench.is_over:
            self.reason = "the budget ended"
        elif unconfirmed:
            self.reason = f"{unconfirmed} looked faster at first, but not beyond doubt on fresh data"


def search(bench: ProposalBench, target: Target, compiles: bool, for_training: bool = False) -> CallAdvice:
    """Run all stages for one call. With `compiles`, `torch.compile` is among the proposals.

    A call in training keeps its precision and its layout. Another layout would also be that of its input's gradient,
    and so slow the backward of the calls before it, which no timing of this call shows.
    """
    advice = CallAdvice(target)
    case = target.case
    try:
        proposed = _request_proposals(bench, case, target.is_inner)
    except RequestFailed as refusal:
        advice.reason = public_text(refusal.failure.reason)
        return advice
    advice.python = proposed.python
    advice.reason = proposed.obstacle
    advice.is_measured = True

    # The code around an inner call may rely on its result's strides.
    proposals = [proposal for proposal in proposed.proposals if proposal.keeps_strides or not target.is_inner]
    proposals += _combinations(bench, proposals, target)
    if for_training:
        proposals = [
            proposal
            for proposal in proposals
            if _LAYOUT_KINDS.isdisjoint(proposal.idea.kinds) and not proposal.idea.lowers_precision
        ]
    advice.count(proposals)
    proposals = [proposal for proposal in proposals if proposal.rough_ratio < _WORTH_SCREENING]
    proposals = sorted(proposals, key=_rough_cost)[:_MOST_SCREENED]

    fault_cost = page_faults.FaultCost()
    if not target.is_inner:  # a setting holds for all of a model, so it is not tried on a part
        if proposed.allocates_much:
            fault_cost = page_faults.fault_cost(bench, case)
        others = [*switches.switched(case, proposed.python, bench.settings, proposed.settings)]
        if compiles:
            others += switches.compiled(case, proposed.python, proposed.names)
        if fault_cost.can_be_large:
            others += [proposal for proposal in proposed.reusing if not proposal.idea.overwrites]
        advice.count(others)
        proposals += others

    screened = bench.screen(case, proposals)
    promising = [*filter(bench.is_promising, screened)]
    demands = _DEMANDS_IN_TRAINING if for_training else _DEMANDS
    chosen = _vet_and_choose(bench, advice, bench.play_off(case, promising), demands)
    advice.gains = bench.confirm(case, chosen)
    advice.explain(bench, len(chosen) - len(advice.gains))
    if for_training:
        _keep_gains_for_training(advice)
    if not advice.gains and not target.is_inner:
        _note_hidden_gain(bench, advice, screened)
    if fault_cost.can_be_large:
        _avoid_page_faults(bench, advice, proposed, fault_cost)
    return advice


def _keep_gains_for_training(advice: CallAdvice) -> None:
    """Drop the gains that a training step should not take. If none is left, add a note that says why."""
    kept = [gain for gain in advice.gains if not gain.obstacle_to_training]
    if advice.gains and not kept:
        best = advice.gains[0]
        code, original = one_line(best.proposal.python, 120), one_line(advice.python, 120)
        advice.notes.append(f"In training, {code} is no suggestion for {original}: {best.obstacle_to_training}.")
    advice.gains = [gain._replace(proposal=_with_caveats(gain.proposal, [_TIMED_ALONE])) for gain in kept]


def _note_hidden_gain(bench: ProposalBench, advice: CallAdvice, proposals: Sequence[Proposal]) -> None:
    """Add a note on the best rewrite that passes the vetting, and that is faster in only one state of the heap."""
    for proposal in page_faults.hidden_gains(proposals)[:_MOST_HIDDEN]:
        is_new = not any(one_line(proposal.python, 120) in note for note in advice.notes)  # or it has been refused
        if is_new and not bench.is_over and _vet_proposal(bench, advice, proposal):
            advice.notes.append(page_faults.note_on_hidden_gain(advice.python, proposal))
            return


def _avoid_page_faults(
    bench: ProposalBench, advice: CallAdvice, proposed: Proposed, cost: page_faults.FaultCost
) -> None:
    """Try the fixes that are no equivalent call: forms that overwrite a tensor, and other ways to start Python."""
    case = advice.target.case
    overwriting = [proposal for proposal in proposed.reusing if proposal.idea.overwrites]
    advice.count(overwriting)
    advice.gains += bench.confirm(case, [*filter(bench.is_promising, bench.screen(case, overwriting))])
    if cost.is_always_large:
        fixes = [*page_faults.allocator_fixes(bench, case)]
        advice.count(fixes)
        advice.gains += bench.confirm(case, fixes)
    else:  # a program whose heap is in the cheap state would gain nothing, so this is no suggestion
        advice.notes.append(page_faults.note_on_heap_states(advice.python, cost))


def _request_proposals(bench: ProposalBench, case: Case, is_inner: bool) -> Proposed:
    """Return a worker's proposals for a call. Raises RequestFailed.

    An inner call is not cast to bfloat16 by itself, since autocast is tried on the whole model.
    """
    worker = bench.pool.worker(bench.launch, bench.settings, "proposer")
    request = Propose(case, bench.settings, bench.plan.seed, USER_REWRITE_RULES)
    proposed = bench.pool.request(worker, request, bench.plan.limits.timeout)
    if is_inner:
        proposed.proposals = [proposal for proposal in proposed.proposals if not proposal.idea.is_like_autocast]
    return proposed


def _rough_cost(proposal: Proposal) -> float:
    """Return the key that sorts the quickest proposal first.

    One that changes settings, as a native kernel does, has only been timed without them. It goes before all others.
    """
    return 0 if proposal.idea.changes else proposal.rough_ratio


def _combinations(bench: ProposalBench, proposals: Sequence[Proposal], target: Target) -> list[Proposal]:
    """Return proposals of two steps, made by rewriting the best few of one step. Each of those is of another kind."""
    best_of_kind: dict[tuple[SuggestionKind, ...], Proposal] = {}
    for proposal in sorted(proposals, key=_rough_cost):
        if proposal.rough_ratio < _WORTH_COMBINING and not proposal.idea.changes:
            best_of_kind.setdefault(proposal.idea.kinds, proposal)

    combinations = []
    known = {target.case.text, *(proposal.case.text for proposal in proposals)}
    for first in [*best_of_kind.values()][:_MOST_COMBINED]:
        if bench.is_over:
            break
        try:
            second_steps = _request_proposals(bench, first.case, target.is_inner).proposals
        except RequestFailed:
            continue
        for second in second_steps:
            if second.rough_ratio >= _WORTH_A_SECOND_STEP or second.case.text in known or _may_undo(first, second):
                continue
            known.add(second.case.text)
            keeps_strides = first.keeps_strides and second.keeps_strides
            if keeps_strides or not target.is_inner:
                both = replace(second, idea=first.idea + second.idea, steps=(first, second))
                ratio = first.rough_ratio * second.rough_ratio
                combinations.append(replace(both, keeps_strides=keeps_strides, rough_ratio=ratio))
    return combinations


def _may_undo(first: Proposal, second: Proposal) -> bool:
    """Return whether the first step is a transform that the second may only take back, or make needless."""
    is_transform = first.idea.kinds[0] in _TRANSFORM_KINDS
    return is_transform and second.idea.kinds[0] in (*first.idea.kinds, SuggestionKind.SPELLING)


def _vet_and_choose(
    bench: ProposalBench, advice: CallAdvice, promising: list[Proposal], demands: Sequence[Callable[[Idea], bool]]
) -> list[Proposal]:
    """Return the proposals to confirm: each setting, and for each demand the fastest that passes the vetting."""
    chosen = []
    unmet = list(demands)
    vetted_count = 0
    refused: list[Case] = []
    for proposal in sorted(promising, key=_priced_ratio):
        is_setting = proposal.case == advice.target.case
        if not proposal.keeps_strides:
            proposal = _with_caveats(proposal, [_OTHER_STRIDES])
        if is_setting and SuggestionKind.COMPILER not in proposal.idea.kinds:
            chosen.append(proposal)  # the confirmation compares its outputs
            continue
        is_wanted = is_setting or any(demand(proposal.idea) for demand in unmet)
        builds_on_refused = any(step.case in refused for step in proposal.steps)
        if not is_wanted or builds_on_refused or vetted_count >= _MOST_VETTED or bench.is_over:
            continue
        vetted_count += 1
        if not (passed := _vet_proposal(bench, advice, proposal)):
            refused.append(proposal.case)
            continue
        if is_setting:
            chosen.append(passed)
        elif any(demand(passed.idea) for demand in unmet):  # the vetting may have added a caveat
            chosen.append(passed)
            unmet = [demand for demand in unmet if not demand(passed.idea)]
    return chosen


def _priced_ratio(proposal: Proposal) -> float:
    """Return the screened ratio, made a little worse for each step of the proposal."""
    return proposal.ratio * _PRICE_OF_A_STEP ** len(proposal.idea.kinds)


def _vet_proposal(bench: ProposalBench, advice: CallAdvice, proposal: Proposal) -> Proposal | None:
    """Return the proposal with its largest error and its caveats about training, or None if it is no equivalent.

    One that is right on the given values and wrong on others leaves a note in `advice`.
    """
    for original, change in _changes_to_vet(advice.target.case, proposal):
        match = CallMatch(original, change.case, bench.settings_of(change).backend)
        vetted = vet(Harness(bench.pool, match, bench.launch, bench.settings, bench.plan), change.idea)
        if vetted is None:
            return None
        if vetted.differs_on:
            gain = f" It looked {format_change(proposal.ratio)}." if bench.is_promising(proposal) else ""
            code = one_line(proposal.python, 120)
            advice.notes.append(f"{code} is no suggestion: it differs on {vetted.differs_on}.{gain}")
            return None
        proposal = replace(_with_caveats(proposal, vetted.caveats), max_error=vetted.max_error)
    return proposal


def _changes_to_vet(original: Case, proposal: Proposal) -> Iterator[tuple[Case, Proposal]]:
    """Yield each change that has to pass the vetting, with the call that it replaces. The whole proposal comes last.

    A proposal that lowers precision is spared most trials. Its other step is therefore vetted by itself, or a cast
    to bfloat16 would excuse a rewrite that is wrong on NaN.
    """
    if proposal.idea.lowers_precision:
        before = original
        for step in proposal.steps:
            if not step.idea.lowers_precision:
                yield before, step
            before = step.case
    yield original, proposal


def _with_caveats(proposal: Proposal, caveats: Sequence[str]) -> Proposal:
    return replace(proposal, idea=proposal.idea + Idea(caveats=tuple(caveats)))
