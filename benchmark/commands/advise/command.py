from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmark.base.errors import UsageError, one_line
from benchmark.base.files import is_file
from benchmark.base.options import option, seconds
from benchmark.base.progress import progress
from benchmark.base.publishing import public_text
from benchmark.base.settings import SETTINGS, Settings
from benchmark.base.vocabulary import Flag, SuggestionKind
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.commands.advise import rows
from benchmark.commands.advise.bench import Gain, ProposalBench
from benchmark.commands.advise.calls import CallAdvice, search
from benchmark.commands.advise.format import AdviceResult
from benchmark.commands.advise.messages import EditedCase, Edits, Survey, Target
from benchmark.commands.advise.models import ModelSearch
from benchmark.commands.advise.requests import AuditRewriteRules, SurveyStep
from benchmark.commands.shared.command import now
from benchmark.commands.shared.options import CompileOptions
from benchmark.commands.shared.selecting import CaseOptions
from benchmark.comparison.stages import SCREENING
from benchmark.measure.jobs import Job, Side
from benchmark.measure.measuring import measure_all
from benchmark.models.cases import ModelCase, is_model
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.rules.rewrites import USER_REWRITE_RULES
from benchmark.rules.weights import as_one_step

_BUDGET = 600.0
_ONE_AT_A_TIME = (
    "A dump's calls are searched one at a time. Give the model to find patterns, such as a hand-written GELU."
)
_PATTERN_WORTH = 4  # times its cost, since a replacement for it is already known
# Of the time that is left: for ranking cases, for allocators, for changes of a whole model, and for a model's calls.
_RANKING, _ALLOCATORS, _WHOLE, _PARTS = 0.2, 0.3, 0.4, 0.65


class Advise(CompileOptions, CaseOptions):
    """Finds what to change, and proves it: other ways to get the same result that are measured to be faster.

    opperf advise 'T([512, 512]).max(1).values'
    opperf advise hf:microsoft/resnet-50 --threads 1
    opperf advise trace.json --budget 120
    """

    heading = "what to measure"
    without = ("backend", "cache", "allocator", "inputs")

    budget: float | None = option(
        None, f"for the whole command; default: none for calls, else {_BUDGET:g}", "SECONDS", seconds
    )
    compile: bool = option(False, "also try torch.compile", reproduces=True)
    edits: dict[bool, Edits] = field(default_factory=dict)  # a model's best, by whether they lower precision

    def __post_init__(self) -> None:
        self._dumps = [text for text in self.calls if _is_dump(text)]
        if self._dumps and len(self._dumps) < len(self.calls):
            raise UsageError("give dumps or calls, not both")
        self.calls = () if self._dumps else self.calls
        super().__post_init__()
        if len(self.requested_settings) > 1 or self.requested_settings[0].backend != "eager":
            raise UsageError("advise takes one value for each setting, and starts from the eager backend")
        if self.rotate or self.scheduler or self.shard:
            raise UsageError("advise takes single calls, on this machine; leave out --rotate, --scheduler and --shard")

    @property
    def is_catalogue(self) -> bool:
        return super().is_catalogue and not self._dumps

    def _from_files(self, device: str) -> list[Case]:
        return [*super()._from_files(device), *(case for cases, _ in self._dumped.values() for case in cases)]

    @cached_property
    def _dumped(self) -> dict[str, tuple[list[Case], bool]]:
        return {path: _read_dump(Path(path)) for path in self._dumps}

    def _require_like_device(self, settings: Settings) -> None:
        for path, (_, has_kernels) in self._dumped.items():
            if has_kernels and settings.device == "cpu" and self.requested_settings[0].device is None:
                raise UsageError(f"{path} is from a GPU, and this machine has none; pass --ctx cpu for advice on a CPU")

    def execute(self) -> AdviceResult:
        self._result = result = AdviceResult(
            created=now(), complete=False, notes=[_ONE_AT_A_TIME] if self._dumps else []
        )
        is_open_ended = self.calls and not is_model(self.calls[0])
        end = Pool.clock() + (self.budget or (math.inf if is_open_ended else _BUDGET))
        with Pool(self.user_objects(), self.warn) as pool:
            settings = pool.resolve_settings(self.launch, self.requested_settings[0]).settings
            self._require_like_device(settings)
            self._environment = result.add_environment(pool.environment(self.launch, settings))
            bench = ProposalBench(pool, self.launch, settings, self.plan(SCREENING).until(end))
            cases = self.find(pool, self.launch, settings)
            self._audit(bench)
            try:
                if cases and isinstance(cases[0], ModelCase):
                    for place, case in enumerate(cases):
                        self._of_model(bench.until(1 / (len(cases) - place)), case)
                elif self.calls:
                    self._work_down(bench, [*map(Target, cases)])
                    for survey in (self._survey(bench, case, is_needed=False) for case in cases if not bench.is_over):
                        self._work_down(bench, survey.targets if survey else [])
                else:
                    label = self.progress_label(f"ranking cases, to search for {end - pool.clock():.0f} s:")
                    self._work_down(bench, _ranked(bench.until(_RANKING), cases, label))
                result.complete = True
            except KeyboardInterrupt:
                if not result.searched:
                    raise
                self.was_interrupted = True
        if not self.compile and any(one.is_measured for one in result.searched):
            result.notes.append("--compile also tries torch.compile.")
        result.rows.sort(key=lambda row: (row.lowers_precision, -(row.saved_us or 0)))
        return result

    def _audit(self, bench: ProposalBench) -> None:
        if self.load or USER_REWRITE_RULES:
            worker, request = (
                bench.pool.worker(self.launch, bench.settings),
                AuditRewriteRules(bench.settings, USER_REWRITE_RULES),
            )
            try:
                faults = bench.pool.request(worker, request, self.timeout)
            except RequestFailed as refusal:
                faults = [f"your rewrite rules could not be tried on their examples: {refusal.failure.reason}"]
            self._result.notes += [f"Warning: {public_text(fault)}" for fault in faults]

    def _survey(self, bench: ProposalBench, case: Case, is_needed: bool) -> Survey | None:
        request = SurveyStep(case, bench.settings, self.seed, USER_REWRITE_RULES)
        try:
            survey = bench.pool.request(bench.pool.worker(self.launch, bench.settings), request, self.compile_timeout)
        except RequestFailed as refusal:
            if is_needed:
                raise UsageError(f"{case.text}: {public_text(refusal.failure.reason)}") from None
            return None
        finally:
            bench.pool.retire_workers()
        if survey:
            survey.targets.sort(key=lambda one: -one.cost_us * (_PATTERN_WORTH if one.is_pattern else 1))
        return survey

    def _work_down(self, bench: ProposalBench, targets: Sequence[Target]) -> list[CallAdvice]:
        """A part of a model is passed over once a larger one has an exact fix."""
        done, fixed_call = [], set[int]()
        with progress(self.progress_label("searching"), len(targets), bench.plan.limits.deadline) as advance:
            for target in targets:
                nodes = {node for site in target.sites for node in site.nodes}
                if nodes and nodes <= fixed_call:
                    pass
                elif bench.is_over:
                    self._result.unreached += 1
                else:
                    done.append(found := search(bench, target, self.compile))
                    self._add(bench, found)
                    fixed_call |= (
                        nodes if any(not gain.proposal.idea.lowers_precision for gain in found.gains) else set()
                    )
                advance(1)
        return done

    def _of_model(self, bench: ProposalBench, case: Any) -> None:
        survey = self._survey(bench, case, is_needed=True)
        assert survey
        model, own = ModelSearch(case, survey), bench.until(0.5) if self.compile else bench
        try:
            with progress(self.progress_label("trying the whole model"), 1) as advance:
                model.try_allocators(own.until(_ALLOCATORS))
                model.try_whole(own.until(_WHOLE))
                advance(1)
            parts = self._work_down(own.until(_PARTS), survey.targets)
            with progress(self.progress_label("confirming in the whole model"), 1 + self.compile) as advance:
                model.try_together(own, parts)
                advance(1)
                if self.compile:
                    model.try_compilers(bench)
                    advance(1)
        finally:
            self._add(bench, model.found, survey)
        for gain in sorted(model.found.gains, key=lambda gain: -(gain.forward.ratio or 0)):
            if isinstance(edited := gain.proposal.case, EditedCase) and not edited.edits.folds_once:
                self.edits |= dict.fromkeys({True, gain.proposal.idea.lowers_precision}, edited.edits)
        self._result.notes += [
            f"faster() and the combined change leave out {one_line(part.python, 80)}, as unsafe to replace: {why}."
            for part in parts
            for why in dict.fromkeys(part.target.obstacles.values() if part.gains else ())
        ]
        mended = {place for one in parts if one.gains for place in one.target.places}
        self._result.notes += [
            f"{where} calls one operator {calls:,} times a step. Nothing was found to replace that loop."
            for place, calls in survey.loops
            if (where := rows.where([place])) and place not in mended
        ]

    def _add(self, bench: ProposalBench, found: CallAdvice, survey: Survey | None = None) -> None:
        self._result.searched.append(rows.searched(found))
        self._result.notes += found.notes
        for gain in found.gains:
            is_folding = survey and SuggestionKind.FOLDING in gain.proposal.idea.kinds
            row = rows.row_of(
                found, gain, bench.settings, survey.foldable if survey and is_folding else found.target.places
            )
            row.environment, row.command = self._environment, self._command(found.target.case, gain, row.settings)
            row.flags = [] if row.command else [Flag.FROM_PYTHON]
            self._result.rows.append(row)

    def _command(self, case: Case, gain: Gain, settings: dict[str, Any]) -> str | None:
        """`ab`, unless only `advise` can make the other side."""
        other, idea = gain.proposal.case, gain.proposal.idea
        shown = {name: value for name, value in settings.items() if name not in self.without}
        if isinstance(other, EditedCase):
            return self.command_for([case], self.command_line([case.word, *case.flags], shown))
        words = [case.word, *([] if other == case else [other.word]), *case.flags]
        for name, value in idea.changes:
            words += ["--b", f"{SETTINGS[name].word}={'on' if value is True else value}"]
        words += [word for name, value in idea.variables for word in ("--b", f"env.{name}={value}")]
        words += ["--b", f"preload={idea.preload}"] if idea.preload else []
        words += ["--no-check"] if idea.lowers_precision or idea.overwrites else []
        words += ["--pass", "forward"] if gain.backward is None else []
        return self.command_for([case], self.command_line(words, shown, "ab", compile=False))

    def has_failed(self, result: AdviceResult) -> bool:
        return not any(one.is_measured for one in result.searched)


def _is_dump(text: str) -> bool:
    """One that is missing gets the reader's message."""
    return not text.endswith(".pt2") and (is_file(text) or ("(" not in text and text.endswith((".json", ".gz"))))


def _read_dump(dump: Path) -> tuple[list[Case], bool]:
    """Return its calls, and whether it has kernels of a GPU."""
    from benchmark.dumps import reading, records, saved_cases  # these import NumPy, which --help need not

    if dump.suffix in (".py", ".txt"):
        raise UsageError(f"{dump} is no trace; code goes with --load, and a file of calls with --cases")
    timeline = reading.read(dump, reading.DumpOptions(inputs=True)).trace
    if timeline is None:
        raise UsageError(f"{dump} is no trace of torch's with record_shapes=True; a file of calls goes with --cases")
    saved = saved_cases.cases_of(*timeline, timeline[1].ops, {})
    if not saved.cases:
        raise UsageError(f"{dump} describes no call fully enough to run it")
    cases = as_one_step([Case((parse_call(text),), count=count) for (text, _), count in saved.cases.items()])
    return cases, bool((timeline[0].source == records.KERNEL).any())


def _ranked(bench: ProposalBench, cases: Sequence[Case], label: str | None) -> list[Target]:
    """The most costly first. Those that there was no time for keep their order, at the end."""
    plan = (
        replace(bench.plan, passes=("forward",), guards=False, conditions=None)
        .with_rounds(count=1)
        .with_slices(round_us=500, least=1)
    )
    jobs = [Job((Side(case, bench.settings, bench.launch),)) for case in cases]
    costs = [one.sides[0].passes["forward"].cost.call_us or 0 for one in measure_all(bench.pool, jobs, plan, label)]
    targets = [Target(case, cost * (case.count or 1)) for case, cost in zip(cases, costs, strict=True)]
    return sorted(targets, key=lambda one: -one.cost_us)
