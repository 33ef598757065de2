"""Changes of a whole model, and the chosen ones together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmark.base.units import plural
from benchmark.base.vocabulary import SuggestionKind
from benchmark.commands.advise import page_faults, switches
from benchmark.commands.advise.bench import Gain, ProposalBench
from benchmark.commands.advise.calls import CallAdvice
from benchmark.commands.advise.messages import EditedCase, Edits, Idea, Proposal, Replacement, Survey, Target
from benchmark.models.cases import ModelCase

_CALL = "model(*args)"
_TAKE = "model = benchmark.advise(model, args=args).faster({})"
_FOLD = "conv = torch.nn.utils.fuse_conv_bn_eval(conv, norm); norm = nn.Identity()"
_CHANNELS_LAST = "model = model.to(memory_format=torch.channels_last); x = x.to(memory_format=torch.channels_last)"


@dataclass
class ModelSearch:
    case: ModelCase
    survey: Survey

    def __post_init__(self) -> None:
        self.found = CallAdvice(Target(self.case), _CALL, is_measured=True)
        self._promising: list[Proposal] = []  # what is too small to prove alone may still add up

    def _edited(self, edits: Edits, idea: Idea, python: str) -> Proposal:
        return Proposal(EditedCase(**vars(self.case), edits=edits), idea, python)

    def _try(self, bench: ProposalBench, proposals: Sequence[Proposal]) -> None:
        self.found.count(proposals)
        promising = [*filter(bench.is_promising, bench.screen(self.case, proposals))]
        self._promising += promising
        promising.sort(key=lambda one: one.idea.lowers_precision)
        self.found.gains += (gains := bench.confirm(self.case, promising))
        self.found.explain(bench, len(promising) - len(gains))

    def try_whole(self, bench: ProposalBench) -> None:
        proposals = [*switches.switched(self.case, _CALL, bench.settings, self.survey.settings)]
        if self.survey.has_images:
            idea = Idea((SuggestionKind.MEMORY_FORMAT,), ("images that it returns have other strides",))
            proposals.append(self._edited(Edits(is_channels_last=True), idea, _CHANNELS_LAST))
        if self.survey.foldable:
            idea = Idea((SuggestionKind.FOLDING,), ("for inference only",))
            proposals.append(self._edited(Edits(folds=True, folds_once=True), idea, _FOLD))
        self._try(bench, proposals)

    def try_allocators(self, bench: ProposalBench) -> None:
        """A step is long enough to lead glibc's heap into a state of its own, so the heap is left alone here."""
        if bench.settings.device != "cpu":
            return
        bench = replace(bench, launch=replace(bench.launch, leaves_heap_alone=True))
        bench.pool.resolve_settings(bench.launch, bench.settings)
        if page_faults.fault_cost(bench, self.case).is_always_large:
            self.found.count(fixes := [*page_faults.allocator_fixes(bench, self.case)])
            self.found.gains += bench.confirm(self.case, fixes)

    def try_compilers(self, bench: ProposalBench) -> None:
        self._try(bench, [*switches.compiled(self.case, _CALL, ())])

    def try_together(self, bench: ProposalBench, parts: Sequence[CallAdvice]) -> None:
        """Single gains overstate, and one change can undo another's."""
        exact = list(self._sets(parts, may_lower=False))
        lossy = [one for one in self._sets(parts, may_lower=True) if one.idea.lowers_precision]
        best = [sets if len(sets) < 2 else bench.until(0.3).screen(self.case, sets) or sets for sets in (exact, lossy)]
        self.found.count([*exact, *lossy])
        self.found.gains += bench.confirm(self.case, [sets[0] for sets in best if sets], stage=2)

    def _sets(self, parts: Sequence[CallAdvice], may_lower: bool) -> Iterator[Proposal]:
        edits = [one.case.edits for one in self._promising if isinstance(one.case, EditedCase)]
        folds, is_channels_last = any(one.folds for one in edits), any(one.is_channels_last for one in edits)
        replacements, idea = _replacements(parts, self.survey.folded_nodes if folds else frozenset(), may_lower)
        for chosen in dict.fromkeys(
            Edits(() if converts else replacements, also_folds, converts)
            for converts in (is_channels_last, False)
            for also_folds in (folds, False)
        ):
            if chosen.replacements or chosen.folds:
                names = [plural(sum(len(one.sites) for one in chosen.replacements), "call") + " replaced"]
                names = [*names[: bool(chosen.replacements)], *[SuggestionKind.FOLDING][: chosen.folds]]
                names += [SuggestionKind.MEMORY_FORMAT.meaning][: chosen.is_channels_last]
                own = replace(idea if chosen.replacements else Idea(), kinds=(SuggestionKind.COMBINED,))
                python = _TAKE.format("lower_precision=True" if own.lowers_precision else "")
                yield self._edited(chosen, own, f"{python}  # {', '.join(names)}")


def _replacements(
    parts: Sequence[CallAdvice], taken: frozenset[int], may_lower: bool
) -> tuple[tuple[Replacement, ...], Idea]:
    """Those that save most go first, and no two share a node."""
    offers: list[tuple[CallAdvice, Gain]] = [
        (part, gain) for part in parts for gain in part.gains if may_lower or not gain.proposal.idea.lowers_precision
    ]
    found, idea = [], Idea()
    for part, gain in sorted(offers, key=lambda offer: -offer[1].saved_us):
        if sites := tuple(
            site for site in part.target.sites if taken.isdisjoint(site.nodes) and site not in part.target.obstacles
        ):
            taken |= {node for site in sites for node in site.nodes}
            own = gain.proposal.idea
            found.append(Replacement(sites, gain.proposal.case.calls[0], SuggestionKind.NATIVE in own.kinds))
            idea += replace(own, changes=())
    return tuple(found), idea
