"""The search for a model: changes of the whole, and then the best changes of its parts together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmark.base.errors import one_line
from benchmark.base.units import plural
from benchmark.base.vocabulary import SuggestionKind
from benchmark.commands.advise import page_faults, rows, switches
from benchmark.commands.advise.bench import Gain, ProposalBench
from benchmark.commands.advise.calls import CallAdvice
from benchmark.commands.advise.messages import EditedCase, Edits, Idea, Proposal, Replacement, Survey, Target
from benchmark.models.cases import ModelCase

_CALL = "model(*args)"
_FASTER = "model = benchmark.advise(model, args=args).faster({})"
_FOLD = "conv = torch.nn.utils.fuse_conv_bn_eval(conv, norm); norm = nn.Identity()"
_CHANNELS_LAST = "model = model.to(memory_format=torch.channels_last); x = x.to(memory_format=torch.channels_last)"


@dataclass
class ModelSearch:
    """Tries changes on one whole model. Each `try_` method adds its gains to `advice`."""

    case: ModelCase
    survey: Survey

    def __post_init__(self) -> None:
        self.advice = CallAdvice(Target(self.case), _CALL, is_measured=True)
        self._promising: list[Proposal] = []  # what is too small to prove alone may still add up

    def _edited(self, edits: Edits, idea: Idea, python: str) -> Proposal:
        """Return the proposal to run a copy of the model with these edits."""
        return Proposal(EditedCase(**vars(self.case), edits=edits), idea, python)

    def _screen_and_confirm(self, bench: ProposalBench, proposals: Sequence[Proposal]) -> None:
        """Screen the proposals and confirm the promising ones, those at full precision first."""
        self.advice.count(proposals)
        promising = [*filter(bench.is_promising, bench.screen(self.case, proposals))]
        self._promising += promising
        promising.sort(key=lambda proposal: proposal.idea.lowers_precision)
        gains = bench.confirm(self.case, promising)
        self.advice.gains += gains
        self.advice.explain(bench, len(promising) - len(gains))

    def try_whole(self, bench: ProposalBench) -> None:
        """Try other settings, channels_last and folded BatchNorms, each by itself."""
        proposals = [*switches.switched(self.case, _CALL, bench.settings, self.survey.settings)]
        if self.survey.has_images:
            idea = Idea((SuggestionKind.MEMORY_FORMAT,), ("images that it returns have other strides",))
            proposals.append(self._edited(Edits(is_channels_last=True), idea, _CHANNELS_LAST))
        if self.survey.foldable:
            idea = Idea((SuggestionKind.FOLDING,), ("for inference only",))
            proposals.append(self._edited(Edits(folds=True, folds_once=True), idea, _FOLD))
        self._screen_and_confirm(bench, proposals)

    def try_allocators(self, bench: ProposalBench) -> None:
        """Try other ways to start Python, if page faults take much of the model's time.

        A step is long enough to lead glibc's heap into a state of its own, so the heap is left alone here.
        """
        if bench.settings.device != "cpu":
            return
        bench = replace(bench, launch=replace(bench.launch, leaves_heap_alone=True))
        bench.pool.resolve_settings(bench.launch, bench.settings)
        if page_faults.fault_cost(bench, self.case).is_always_large:
            fixes = [*page_faults.allocator_fixes(bench, self.case)]
            self.advice.count(fixes)
            self.advice.gains += bench.confirm(self.case, fixes)

    def try_compilers(self, bench: ProposalBench) -> None:
        """Try `torch.compile`, with and without freezing."""
        self._screen_and_confirm(bench, [*switches.compiled(self.case, _CALL, ())])

    def try_together(self, bench: ProposalBench, parts: Sequence[CallAdvice]) -> None:
        """Confirm the best combination of changes at full precision, and the best that lowers it.

        Single gains overstate, and one change can undo another's.
        """
        exact = list(self._combinations(parts, may_lower=False))
        lossy = [proposal for proposal in self._combinations(parts, may_lower=True) if proposal.idea.lowers_precision]
        best = []
        for rivals in (exact, lossy):
            if len(rivals) > 1:
                rivals = bench.until(0.3).screen(self.case, rivals) or rivals
            best += rivals[:1]
        self.advice.count([*exact, *lossy])
        self.advice.gains += bench.confirm(self.case, best, stage=2)

    def _combinations(self, parts: Sequence[CallAdvice], may_lower: bool) -> Iterator[Proposal]:
        """Yield each way to combine the replaced calls, folding and channels_last, as far as they look promising."""
        promising = [proposal.case.edits for proposal in self._promising if isinstance(proposal.case, EditedCase)]
        may_fold = any(edits.folds for edits in promising)
        may_convert = any(edits.is_channels_last for edits in promising)
        taken = self.survey.folded_nodes if may_fold else frozenset()
        replacements, replacements_idea = _replacements(parts, taken, may_lower)
        combinations = dict.fromkeys(
            Edits(() if converts else replacements, folds, converts)  # replacements were timed in the usual layout
            for converts in (may_convert, False)
            for folds in (may_fold, False)
        )
        for edits in combinations:
            if edits.replacements or edits.folds:
                idea = replace(replacements_idea if edits.replacements else Idea(), kinds=(SuggestionKind.COMBINED,))
                python = _FASTER.format("lower_precision=True" if idea.lowers_precision else "")
                yield self._edited(edits, idea, f"{python}  # {_describe(edits)}")


def _describe(edits: Edits) -> str:
    """Return a list of the edits, such as "3 calls replaced, folding"."""
    names = []
    if edits.replacements:
        names.append(plural(sum(len(replacement.sites) for replacement in edits.replacements), "call") + " replaced")
    if edits.folds:
        names.append(SuggestionKind.FOLDING)
    if edits.is_channels_last:
        names.append(SuggestionKind.MEMORY_FORMAT.meaning)
    return ", ".join(names)


def _replacements(
    parts: Sequence[CallAdvice], taken: frozenset[int], may_lower: bool
) -> tuple[tuple[Replacement, ...], Idea]:
    """Choose the gains to put into the model, and return them with their joint idea.

    Those that save most go first. No two share a node, and none uses a node in `taken`.
    """
    offers: list[tuple[CallAdvice, Gain]] = [
        (part, gain) for part in parts for gain in part.gains if may_lower or not gain.proposal.idea.lowers_precision
    ]
    replacements = []
    joint_idea = Idea()
    for part, gain in sorted(offers, key=lambda offer: -offer[1].saved_us):
        target = part.target
        sites = tuple(site for site in target.sites if taken.isdisjoint(site.nodes) and site not in target.obstacles)
        if sites:
            taken |= {node for site in sites for node in site.nodes}
            idea = gain.proposal.idea
            replacements.append(Replacement(sites, gain.proposal.case.calls[0], SuggestionKind.NATIVE in idea.kinds))
            joint_idea += replace(idea, changes=())
    return tuple(replacements), joint_idea


def notes_on_parts(parts: Sequence[CallAdvice], survey: Survey) -> Iterator[str]:
    """Yield a note for each gain that cannot go into the model, and for each long loop that nothing replaces."""
    improved = [part for part in parts if part.gains]
    for part in improved:
        for why in dict.fromkeys(part.target.obstacles.values()):
            code = one_line(part.python, 80)
            yield f"faster() and the combined change leave out {code}, as unsafe to replace: {why}."
    improved_places = {place for part in improved for place in part.target.places}
    for place, calls in survey.loops:
        if (where := rows.where([place])) and place not in improved_places:
            yield f"{where} calls one operator {calls:,} times a step. Nothing was found to replace that loop."
