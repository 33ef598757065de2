"""The search for a whole step: of a training script, a function that trains, or inference.

A worker runs the step, finds the changes that apply and checks each (`worker/steps`). They are then screened against
the unchanged step, and the promising ones are confirmed in fresh processes, alone and together.

Variants that take turns in one process share its heap, where one may escape the page faults that it would take in a
program of its own. So on a CPU a gain must also hold while glibc keeps its pages.
"""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from benchmark.analysis.limits import LARGE_FAULT_SHARE
from benchmark.analysis.stats import LogRatio, bonferroni_confidence, paired_ratio, ratio_across_layouts
from benchmark.base.errors import UsageError, one_line
from benchmark.base.publishing import public_text
from benchmark.base.settings import Launch, Settings
from benchmark.base.units import format_change
from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.cases import Case
from benchmark.commands.advise import page_faults
from benchmark.commands.advise.bench import ProposalBench
from benchmark.commands.advise.format import Searched
from benchmark.commands.advise.messages import Idea, StepProposal, StepSurvey, StepTimes, Variant
from benchmark.commands.advise.requests import SurveyChanges, TimeChanges
from benchmark.models.cases import ScriptCase
from benchmark.process.processes import RequestFailed
from benchmark.process.requests import Request
from benchmark.rules.rewrites import USER_REWRITE_RULES

Reply = TypeVar("Reply")

_RATIO_LIMIT = 0.98  # the whole interval of a gain must lie below this
_SCREENING_ROUNDS = 5
_SCREENING_SHARE = 0.35  # of the time that is left
_CONFIRMING_ROUNDS = 24
_ROUNDS_A_PROCESS = 12
_LEAST_ROUNDS = 4  # for an interval
_ALLOCATOR_PROCESSES = 5  # for each side, after the one that screens


class StepGain(NamedTuple):
    """A change of a step that was confirmed to be faster."""

    proposal: StepProposal
    ratio: float
    interval: tuple[float, float]
    step_us: float  # of the unchanged step


class StepSearch:
    """Tries changes on one step. Each `try_` method adds to `gains` and `notes`."""

    def __init__(self, case: Case, settings: Settings, timeout: float) -> None:
        """`timeout` is how long a process may take beyond the time for measuring, to start and to load its data."""
        self.case = case
        self._settings = settings
        self._timeout = timeout
        self.gains: list[StepGain] = []
        self.notes: list[str] = []
        self._tried = Counter[str]()
        self._reason: str | None = None

    @property
    def searched(self) -> Searched:
        """The record of what was tried."""
        return Searched(case=self.case.text, tried=dict(self._tried), reason=self._reason, is_measured=True)

    def _request(self, bench: ProposalBench, launch: Launch, request: Request[Reply], seconds: float = 0) -> Reply:
        """Send a request to a fresh worker, whose heap is as in any program. Raises `RequestFailed`."""
        pool = bench.pool
        pool.retire_workers()
        if isinstance(self.case, ScriptCase):
            worker = pool.plain_worker(launch)
        else:
            worker = pool.worker(replace(launch, leaves_heap_alone=True), self._settings)
        try:
            return pool.request(worker, request, seconds + self._timeout)
        finally:
            pool.retire_workers()

    def survey(self, bench: ProposalBench) -> StepSurvey | None:
        """Run the step, and return what applies to it. None if the case has no step, or fails and is no script."""
        request = SurveyChanges(self.case, self._settings, bench.plan.seed, USER_REWRITE_RULES)
        try:
            survey = self._request(bench, bench.launch, request)
        except RequestFailed as refusal:
            if not (isinstance(self.case, ScriptCase) or refusal.failure.is_usage):
                return None  # the search for a call or a model says why
            reason = public_text(refusal.failure.reason)
            raise UsageError(reason if refusal.failure.is_usage else f"{self.case.text}: {reason}") from None
        if survey:
            self.notes += survey.notes
            for proposal, problem in survey.refused:
                self._tried[proposal.idea.kinds[0]] += 1
                self._note_refusal([proposal.name], problem)
        return survey

    def _note_refusal(self, names: Sequence[str], problem: str) -> None:
        """Say why a change is no suggestion."""
        reason = one_line(public_text(problem), 200)
        stop = "" if reason.endswith(".") else "."
        self.notes.append(f'The change "{" with ".join(names)}" is no suggestion: {reason}{stop}')

    def _take_rounds(
        self, bench: ProposalBench, launch: Launch, variants: list[Variant], rounds: int, keeps_pages: bool = False
    ) -> StepTimes:
        """Time the variants in so many rounds, or until the time is up. A script that ends is run again."""
        times = StepTimes()
        while len(times.rounds) < rounds and not bench.is_over:
            left = [variant for variant in variants if variant not in times.failures]
            if variants and not left:
                break
            seconds = min(bench.plan.limits.deadline - bench.pool.clock(), self._timeout)
            count = min(rounds - len(times.rounds), _ROUNDS_A_PROCESS)
            request = TimeChanges(self.case, self._settings, bench.plan.seed, left, count, seconds, keeps_pages)
            try:
                more = self._request(bench, launch, request, seconds)
            except RequestFailed as refusal:
                self._reason = public_text(refusal.failure.reason)
                break
            times.rounds += more.rounds
            times.failures |= more.failures
            if not more.rounds and not any(more.failures):  # the next run would do no better
                if not bench.is_over:
                    self._reason = public_text(
                        more.failures.get((), "the script ends too soon; let it make more steps")
                    )
                break
        for variant, problem in times.failures.items():
            if variant:
                self._note_refusal(variant, problem)
        return times

    def try_changes(self, bench: ProposalBench, survey: StepSurvey) -> None:
        """Screen the survey's changes, and confirm the promising ones, each alone and the best of them together."""
        if not survey.proposals:
            return
        self._tried.update(proposal.idea.kinds[0] for proposal in survey.proposals)
        is_on_cpu = survey.device == "cpu"
        alone: list[Variant] = [(proposal.name,) for proposal in survey.proposals]
        screened = self._take_rounds(bench.until(_SCREENING_SHARE), bench.launch, alone, _SCREENING_ROUNDS, is_on_cpu)
        ratios = {
            proposal: statistics.median(ratios)
            for proposal in survey.proposals
            if (ratios := screened.ratios((proposal.name,)))
        }
        promising = _promising(ratios)
        candidates: dict[Variant, StepProposal] = {(proposal.name,): proposal for proposal in promising}
        best_of_groups = {proposal.group: proposal for proposal in reversed(promising) if proposal.is_exact}
        if len(parts := [proposal for proposal in survey.proposals if proposal in best_of_groups.values()]) > 1:
            self._tried[SuggestionKind.COMBINED] += 1
            candidates[tuple(proposal.name for proposal in parts)] = _combined(parts)
        if candidates:
            self._confirm(bench, candidates, is_on_cpu)
        elif not screened.rounds:
            self._reason = self._reason or "the budget ended"

    def _confirm(self, bench: ProposalBench, candidates: dict[Variant, StepProposal], is_on_cpu: bool) -> None:
        """Time the candidates in fresh rounds, and keep the gains."""
        first = bench.until(0.6) if is_on_cpu else bench
        times = self._take_rounds(first, bench.launch, list(candidates), _CONFIRMING_ROUNDS)
        candidates = {variant: proposal for variant, proposal in candidates.items() if variant not in times.failures}
        gains = _gains(times, candidates)
        for variant in [variant for variant in gains if len(variant) > 1 and not _beats_its_parts(times, variant)]:
            del gains[variant]
        if gains and is_on_cpu:
            times = self._take_rounds(bench, bench.launch, list(gains), _ROUNDS_A_PROCESS, keeps_pages=True)
            kept = _gains(times, {variant: gain.proposal for variant, gain in gains.items()})
            gains = {variant: _in_both_states(gains[variant], gain) for variant, gain in kept.items()}
        self.gains += gains.values()
        if len(gains) < len(candidates) and not self._reason:
            self._reason = f"{len(candidates) - len(gains)} looked faster at first, but not beyond doubt on fresh data"
            if bench.is_over:
                self._reason = "the budget ended"
        if unproven := [variant[0] for variant in candidates if len(variant) == 1 and variant not in gains]:
            names = ", ".join(f'"{name}"' for name in unproven)
            why = "within the budget" if bench.is_over else "beyond doubt"
            self.notes.append(f"These looked faster at first, but were not confirmed {why}: {names}.")

    def try_allocators(self, bench: ProposalBench, survey: StepSurvey) -> None:
        """Try other ways to start Python, if page faults take much of a step. Each time needs a process of its own."""
        if survey.device != "cpu" or survey.page_fault_share < LARGE_FAULT_SHARE:
            return
        fixes = {
            replace(bench.launch, env=fix.idea.variables, preload=fix.idea.preload): fix
            for fix in page_faults.allocator_fixes(bench, self.case)
        }
        self._tried[SuggestionKind.ALLOCATOR] += len(fixes)
        screened, _ = self._compare_launches(bench, list(fixes), processes=1)
        promising = [launch for launch, ratios in screened.items() if ratios and ratios[0] < _RATIO_LIMIT]
        confirmed, unchanged = self._compare_launches(bench, promising, _ALLOCATOR_PROCESSES)
        for launch, ratios in confirmed.items():
            if len(ratios) >= _LEAST_ROUNDS:
                fix = fixes[launch]
                proposal = StepProposal(fix.python, "allocator", fix.idea, "python your_script.py", fix.python)
                if gain := _gain(proposal, ratio_across_layouts(ratios), unchanged, len(promising)):
                    self.gains.append(gain)
        if not any(gain.proposal.group == "allocator" for gain in self.gains):
            why = "within the budget; raise --budget" if bench.is_over else "beyond doubt"
            self.notes.append(
                f"Page faults take about {min(survey.page_fault_share, 1):.0%} of the step, but no other allocator was"
                f" confirmed to be faster {why}."
            )

    def _compare_launches(
        self, bench: ProposalBench, launches: list[Launch], processes: int
    ) -> tuple[dict[Launch, list[float]], StepTimes]:
        """Time the step in interpreters that start in these ways. Return their ratios, and the usual way's times."""
        ratios: dict[Launch, list[float]] = {launch: [] for launch in launches}
        unchanged = StepTimes()
        order = [bench.launch, *launches]
        for _ in range(processes if launches else 0):
            order.reverse()
            times = {launch: self._take_rounds(bench, launch, [], _SCREENING_ROUNDS) for launch in order}
            if not all(launch_times.rounds for launch_times in times.values()):
                break
            unchanged.rounds += times[bench.launch].rounds
            for launch in launches:
                ratios[launch].append(times[launch].step_us / times[bench.launch].step_us)
        return ratios, unchanged


def _gain(proposal: StepProposal, estimate: LogRatio, unchanged: StepTimes, candidates: int) -> StepGain | None:
    """Return the gain if its whole interval lies below the limit. The intervals of all candidates hold at once."""
    interval = estimate.interval(bonferroni_confidence(candidates))
    if interval is None or interval[1] >= _RATIO_LIMIT:
        return None
    return StepGain(proposal, estimate.ratio, interval, unchanged.step_us)


def _gains(times: StepTimes, candidates: dict[Variant, StepProposal]) -> dict[Variant, StepGain]:
    """Return the candidates that these rounds prove to be faster."""
    gains = {}
    for variant, proposal in candidates.items():
        ratios = times.ratios(variant)
        if len(ratios) >= _LEAST_ROUNDS and (gain := _gain(proposal, paired_ratio(ratios), times, len(candidates))):
            gains[variant] = gain
    return gains


def _beats_its_parts(times: StepTimes, variant: Variant) -> bool:
    """Return whether some changes together are clearly faster than each of them alone."""
    for part in ((name,) for name in variant):
        ratios = [step_us[variant] / step_us[part] for step_us in times.rounds if {variant, part} <= step_us.keys()]
        if len(ratios) > 1 and (interval := paired_ratio(ratios).interval()) and interval[1] >= 1:
            return False
    return True


def _in_both_states(usual: StepGain, kept: StepGain) -> StepGain:
    """Return the gain on the usual heap, with an interval that also spans the gain while glibc keeps its pages."""
    proposal = usual.proposal
    if kept.interval[0] > usual.interval[1]:
        caveat = f"in a program that takes no page faults, it is {format_change(kept.ratio)}"
        proposal = replace(proposal, idea=proposal.idea + Idea(caveats=(caveat,)))
    ends = (*usual.interval, *kept.interval)
    return usual._replace(proposal=proposal, interval=(min(ends), max(ends)))


def _promising(ratios: dict[StepProposal, float]) -> list[StepProposal]:
    """Return the proposals that look faster, the best first.

    One that lowers precision is left out if a quicker one for the same weights has no larger error.
    """
    promising: list[StepProposal] = []
    for proposal in sorted(ratios, key=ratios.__getitem__):
        rivals_errors = [rival.relative_error or 0 for rival in promising if rival.group == proposal.group]
        is_outdone = not proposal.is_exact and any(error <= (proposal.relative_error or 0) for error in rivals_errors)
        if ratios[proposal] < _RATIO_LIMIT and not is_outdone:
            promising.append(proposal)
    return promising


def _combined(parts: Sequence[StepProposal]) -> StepProposal:
    """Return the proposal to make all of these changes."""
    idea = sum((part.idea for part in parts), Idea())
    return StepProposal(
        " with ".join(part.name for part in parts),
        "combined",
        replace(idea, kinds=(SuggestionKind.COMBINED,)),
        "\n".join(part.original for part in parts),
        "\n".join(part.python for part in parts),
        tuple(place for part in parts for place in part.places),
        max_error=max(part.max_error or 0 for part in parts),
    )
