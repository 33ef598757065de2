"""The search for one call: propose, screen, combine the best, check, confirm."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from benchmark.base.errors import one_line
from benchmark.base.publishing import public_text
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

_WORTH_SCREENING, _WORTH_COMBINING = 1.15, 1.5  # rough ratios
_MOST_SCREENED, _MOST_COMBINED, _MOST_VETTED = 10, 2, 6
_WORTH_COMBINED = 0.9  # of the simpler suggestion's time
_PRICE_OF_A_STEP = 1.07  # of two suggestions that chance could swap, the simpler goes first
_TRANSFORM_KINDS = (
    SuggestionKind.STRIDES,
    SuggestionKind.MEMORY_FORMAT,
    SuggestionKind.DTYPE,
    SuggestionKind.AXIS,
    SuggestionKind.PADDING,
)  # they go after a rewrite
_OTHER_STRIDES = "the result has other strides"


@dataclass
class CallAdvice:
    """For one target."""

    target: Target
    python: str = ""
    gains: list[Gain] = field(default_factory=list)
    tried: Counter[SuggestionKind] = field(default_factory=Counter)
    reason: str | None = None
    is_measured: bool = False
    notes: list[str] = field(default_factory=list)

    def count(self, proposals: Sequence[Proposal]) -> None:
        self.tried.update(one.idea.kinds[-1] for one in proposals)

    def explain(self, bench: ProposalBench, unconfirmed: int) -> None:
        if bench.is_over:
            self.reason = "the budget ended"
        elif unconfirmed:
            self.reason = f"{unconfirmed} looked faster at first, but not beyond doubt on fresh data"


def search(bench: ProposalBench, target: Target, compiles: bool) -> CallAdvice:
    found, case = CallAdvice(target), target.case
    try:
        proposed = _proposed(bench, case, target.is_inner)
    except RequestFailed as refusal:
        found.reason = public_text(refusal.failure.reason)
        return found
    found.python, found.reason, found.is_measured = proposed.python, proposed.obstacle, True
    proposals = [one for one in proposed.proposals if one.keeps_strides or not target.is_inner]
    proposals += _combined(bench, proposals, target)
    found.count(proposals)
    proposals = sorted((one for one in proposals if one.rough_ratio < _WORTH_SCREENING), key=_cost)[:_MOST_SCREENED]
    cost = page_faults.FaultCost()
    if proposed.allocates_much and not target.is_inner:
        cost = page_faults.fault_cost(bench, case)
    if not target.is_inner:  # a setting holds for all of a model
        more = [*switches.switched(case, proposed.python, bench.settings, proposed.settings)]
        more += switches.compiled(case, proposed.python, proposed.names) if compiles else []
        more += [one for one in proposed.reusing if cost.can_be_large and not one.idea.overwrites]
        found.count(more)
        proposals += more
    screened = bench.screen(case, proposals)
    promising = [*filter(bench.is_promising, screened)]
    chosen = _chosen(bench, found, bench.play_off(case, promising))
    found.gains = bench.confirm(case, chosen)
    found.explain(bench, len(chosen) - len(found.gains))
    if not found.gains and not target.is_inner:
        found.notes += page_faults.notes_on_hidden_gains(found.python, screened)
    if cost.can_be_large:
        _avoid_page_faults(bench, found, proposed, cost)
    return found


def _avoid_page_faults(
    bench: ProposalBench, found: CallAdvice, proposed: Proposed, cost: page_faults.FaultCost
) -> None:
    """Try the fixes that are no equivalent call: forms that overwrite a tensor, and other ways to start Python."""
    case, overwriting = found.target.case, [one for one in proposed.reusing if one.idea.overwrites]
    found.count(overwriting)
    found.gains += bench.confirm(case, [*filter(bench.is_promising, bench.screen(case, overwriting))])
    if cost.is_always_large:
        found.count(fixes := [*page_faults.allocator_fixes(bench, case)])
        found.gains += bench.confirm(case, fixes)
    else:  # a program that has the first state would gain nothing, so this is no suggestion
        found.notes.append(page_faults.note_on_heap_states(found.python, cost))


def _proposed(bench: ProposalBench, case: Case, is_inner: bool) -> Proposed:
    """Raises Refused."""
    request = Propose(case, bench.settings, bench.plan.seed, USER_REWRITE_RULES)
    found = bench.pool.request(
        bench.pool.worker(bench.launch, bench.settings, "proposer"), request, bench.plan.limits.timeout
    )
    return replace(found, proposals=[one for one in found.proposals if not (is_inner and one.idea.is_like_autocast)])


def _cost(proposal: Proposal) -> float:
    """A native kernel has been timed in its plain form."""
    return 0 if proposal.idea.changes else proposal.rough_ratio


def _combined(bench: ProposalBench, proposals: Sequence[Proposal], target: Target) -> list[Proposal]:
    """Suggestions combine: the best few are searched in their turn."""
    found, known = [], {target.case.text, *(one.case.text for one in proposals)}
    plain = [one for one in proposals if one.rough_ratio < _WORTH_COMBINING and not one.idea.changes]
    best = {one.idea.kinds: one for one in sorted(plain, key=_cost, reverse=True)}
    for first in sorted(best.values(), key=_cost)[:_MOST_COMBINED]:
        try:
            seconds = [] if bench.is_over else _proposed(bench, first.case, target.is_inner).proposals
        except RequestFailed:
            continue
        for one in seconds:
            keeps, ratio = first.keeps_strides and one.keeps_strides, first.rough_ratio * one.rough_ratio
            undoes = first.idea.kinds[0] in _TRANSFORM_KINDS and one.idea.kinds[0] in (
                *first.idea.kinds,
                SuggestionKind.SPELLING,
            )
            if one.rough_ratio < _WORTH_COMBINED and one.case.text not in known and not undoes:
                known.add(one.case.text)
                both = replace(one, idea=first.idea + one.idea, keeps_strides=keeps, rough_ratio=ratio)
                found += [both] if keeps or not target.is_inner else []
    return found


def _chosen(bench: ProposalBench, found: CallAdvice, promising: list[Proposal]) -> list[Proposal]:
    """Among those that pass the checks: the best, the best with fewer strings attached, and each setting."""
    case, chosen = found.target.case, list[Proposal]()
    wishes: list[Callable[[Proposal], bool]] = [
        lambda one: True,
        lambda one: not one.idea.lowers_precision,
        lambda one: not one.idea.lowers_precision and not one.idea.caveats,
    ]
    vetted = 0
    for proposal in sorted(promising, key=lambda one: one.ratio * _PRICE_OF_A_STEP ** len(one.idea.kinds)):
        is_setting, idea = proposal.case == case, proposal.idea
        proposal = _noting(proposal, [] if proposal.keeps_strides else [_OTHER_STRIDES])
        if is_setting and SuggestionKind.COMPILER not in proposal.idea.kinds:
            chosen.append(proposal)  # the confirmation compares its outputs
        elif (is_setting or any(wish(proposal) for wish in wishes)) and vetted < _MOST_VETTED and not bench.is_over:
            vetted += 1
            match = CallMatch(case, proposal.case, bench.settings_of(proposal).backend)
            if not (checked := vet(Harness(bench.pool, match, bench.launch, bench.settings, bench.plan), idea)):
                continue
            if checked.differs_on:
                found.notes.append(
                    f"{one_line(proposal.python, 120)} is no suggestion: it differs on {checked.differs_on}."
                )
                continue
            proposal = _noting(proposal, checked.caveats)
            if is_setting or any(wish(proposal) for wish in wishes):
                chosen.append(replace(proposal, max_error=checked.max_error))
                wishes = wishes if is_setting else [wish for wish in wishes if not wish(proposal)]
    return chosen


def _noting(proposal: Proposal, caveats: Sequence[str]) -> Proposal:
    return replace(proposal, idea=proposal.idea + Idea(caveats=tuple(caveats)))
