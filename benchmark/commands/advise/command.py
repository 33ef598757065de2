"""`opperf advise`: decides what to search, divides the budget, and gathers the gains into a result."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmark.base.errors import UsageError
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
from benchmark.commands.advise.format import AdviceResult, AdviceRow, Searched
from benchmark.commands.advise.messages import EditedCase, Edits, Survey, Target
from benchmark.commands.advise.models import ModelSearch, notes_on_parts
from benchmark.commands.advise.requests import AuditRewriteRules, SurveyStep
from benchmark.commands.advise.steps import StepSearch
from benchmark.commands.shared.command import now
from benchmark.commands.shared.options import CompileOptions, ScriptOptions
from benchmark.commands.shared.selecting import CaseOptions
from benchmark.comparison.stages import SCREENING
from benchmark.measure.jobs import Job, Side
from benchmark.measure.measuring import measure_all
from benchmark.models.cases import ModelCase, ScriptCase, is_model, is_script
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.rules.rewrites import USER_REWRITE_RULES
from benchmark.rules.user_rules import USER_RULES
from benchmark.rules.weights import as_one_step

_BUDGET = 600.0  # seconds
_TRAINING_BUDGET = 150.0  # seconds for a training step, once it is running
_ONE_AT_A_TIME = (
    "A dump's calls are searched one at a time. Give the model to find patterns, such as a hand-written GELU."
)
_PATTERN_WORTH = 4  # a pattern ranks as if it cost so many times more, since a replacement for it is already known
# The share of the time that is left which each part of the search may take.
_RANKING_SHARE = 0.2
_ALLOCATORS_SHARE = 0.3
_WEIGHTS_SHARE = 0.6
_TRAINING_SHARE = 0.7
_WHOLE_MODEL_SHARE = 0.4
_INNER_CALLS_SHARE = 0.65


class Advise(CompileOptions, ScriptOptions, CaseOptions):
    """Finds what to change, and proves it: other ways to get the same result that are measured to be faster.

    opperf advise 'T([512, 512]).max(1).values'
    opperf advise train.py -- --batch-size 8
    opperf advise hf:microsoft/resnet-50 --threads 1
    opperf advise trace.json --budget 120
    """

    heading = "what to measure"
    without = ("backend", "cache", "allocator", "inputs")

    budget: float | None = option(
        None,
        f"Stop after this many seconds (default: no limit for calls, {_TRAINING_BUDGET:g} for a training step,"
        f" else {_BUDGET:g}).",
        "SECONDS",
        seconds,
    )
    compile: bool = option(False, "Also try torch.compile, which takes minutes for a model.", reproduces=True)
    edits: dict[bool, Edits] = field(default_factory=dict)  # a model's best, by whether they lower precision
    confirmed_weights: list[str] = field(default_factory=list)  # the names that `faster(weights=...)` takes

    def __post_init__(self) -> None:
        self._script: ScriptCase | None = None
        if any(map(is_script, self.calls)):
            if len(self.calls) > 1 or self.cases or self.category or self.op or self.compile:
                raise UsageError("give a script by itself, without other cases or --compile; its arguments go after --")
            self.require_unchanged_script(self.swept, self.requested_settings)
            self._script = self.script_case(self.calls[0])
            self.calls = ()
        elif self.script_args:
            raise UsageError("only a script takes arguments, as in: opperf advise train.py -- --batch-size 8")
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
        return super().is_catalogue and not (self._dumps or self._script)

    def _from_files(self, device: str) -> list[Case]:
        return [*super()._from_files(device), *(case for cases, _ in self._dumped.values() for case in cases)]

    @cached_property
    def _dumped(self) -> dict[str, tuple[list[Case], bool]]:
        """The calls in each profiler dump, and whether they ran on a GPU, by the dump's path."""
        return {path: _read_dump(Path(path)) for path in self._dumps}

    def _require_like_device(self, settings: Settings) -> None:
        """Refuse a GPU's dump on a CPU unless the user has named the device, since the advice would not carry over."""
        for path, (_, has_kernels) in self._dumped.items():
            if has_kernels and settings.device == "cpu" and self.requested_settings[0].device is None:
                raise UsageError(f"{path} is from a GPU, and this machine has none; pass --ctx cpu for advice on a CPU")

    def execute(self) -> AdviceResult:
        self._result = result = AdviceResult(
            created=now(), complete=False, notes=[_ONE_AT_A_TIME] if self._dumps else []
        )
        self._has_trained = False
        is_open_ended = self.calls and not is_model(self.calls[0])
        end = Pool.clock() + (self.budget or (math.inf if is_open_ended else _BUDGET))
        with Pool(self.user_objects(), self.warn) as pool:
            settings = pool.resolve_settings(self.launch, self.requested_settings[0]).settings
            self._require_like_device(settings)
            if not self._script:
                result.add_environment(pool.environment(self.launch, settings))
            bench = ProposalBench(pool, self.launch, settings, self.plan(SCREENING).until(end))
            cases = [self._script] if self._script else self.find(pool, self.launch, settings)
            self._audit(bench)
            try:
                self._search_cases(bench, cases)
                result.complete = True
            except KeyboardInterrupt:
                if not result.searched:
                    raise
                self.was_interrupted = True
        if not (self.compile or self._has_trained) and any(searched.is_measured for searched in result.searched):
            result.notes.append("--compile also tries torch.compile.")
        result.rows.sort(key=lambda row: (row.lowers_precision, -(row.saved_us or 0)))
        return result

    def _search_cases(self, bench: ProposalBench, cases: Sequence[Case]) -> None:
        """Search models in equal shares of the time, calls in their order, and anything else by its cost."""
        if models := [case for case in cases if isinstance(case, ModelCase)]:
            for number, model in enumerate(models):
                own_share = bench.until(1 / (len(models) - number))
                if not self._search_step(own_share, model):
                    self._search_model(own_share, model)
        elif self.calls:
            if self.load or USER_RULES or self.objects.rules:  # only the user's own function can be a whole step
                cases = [case for case in cases if bench.is_over or not self._search_step(bench, case)]
            self._search_targets(bench, [*map(Target, cases)])
            for case in cases:  # a call of the user's own function or module has further calls inside
                if not bench.is_over:
                    survey = self._survey(bench, case, is_needed=False)
                    self._search_targets(bench, survey.targets if survey else [])
        else:
            seconds_left = bench.plan.limits.deadline - bench.pool.clock()
            label = self.progress_label(f"ranking cases, to search for {seconds_left:.0f} s:")
            self._search_targets(bench, _ranked(bench.until(_RANKING_SHARE), cases, label))

    def _search_step(self, bench: ProposalBench, case: Case) -> bool:
        """Search changes of the case as a whole step, and return whether it trains, which leaves nothing else to do."""
        given = self.requested_settings[0] if self._script else bench.settings
        step = StepSearch(case, given, self.compile_timeout)
        with progress(self.progress_label("trying changes of the step"), 3) as advance:
            survey = step.survey(bench)
            advance(1)
            if survey is None or not (survey.trains or survey.proposals or step.notes):
                return False
            if self._script:  # its calls are searched on the device and with the threads that it turns out to use
                used = Settings(survey.device, threads=survey.threads)
                bench = replace(bench, settings=bench.pool.resolve_settings(self.launch, used).settings)
                self._result.add_environment(bench.pool.environment(self.launch, bench.settings))
            self._has_trained |= survey.trains
            if survey.trains and not self.budget:
                bench = replace(bench, plan=bench.plan.until(bench.pool.clock() + _TRAINING_BUDGET))
            try:
                step.try_changes(bench.until(_TRAINING_SHARE if survey.trains else _WEIGHTS_SHARE), survey)
                advance(1)
                if survey.trains:
                    step.try_allocators(bench.until(0.6), survey)
                advance(1)
            finally:
                self._add_step(bench, step, survey.trains)
        if survey.trains:
            self._search_targets(bench, _by_worth(survey.targets), for_training=True)
        else:
            self.confirmed_weights += [gain.proposal.name for gain in step.gains if gain.proposal.group == "weights"]
        return survey.trains

    def _add_step(self, bench: ProposalBench, step: StepSearch, trains: bool) -> None:
        """Add a step's gains, notes and record of what was tried to the result."""
        case = step.case
        self._add_searched(step.searched)
        self._result.notes += step.notes
        if isinstance(case, ScriptCase):
            command: str | None = self.script_command(case, self._shown(self.requested_settings[0].as_dict()))
        else:
            words = [case.word, *case.flags]
            command = self.command_for([case], self.command_line(words, self._shown(bench.settings.as_dict())))
        settings = replace(bench.settings, grad_mode="record") if trains else bench.settings
        for gain in step.gains:
            self._add_row(bench, rows.row_of_step(case, gain, settings), command)

    def _audit(self, bench: ProposalBench) -> None:
        """Try the user's rewrite rules on their own examples, and add a warning for each that fails."""
        if not (self.load or USER_REWRITE_RULES):
            return
        worker = bench.pool.worker(self.launch, bench.settings)
        try:
            faults = bench.pool.request(worker, AuditRewriteRules(bench.settings, USER_REWRITE_RULES), self.timeout)
        except RequestFailed as refusal:
            faults = [f"your rewrite rules could not be tried on their examples: {refusal.failure.reason}"]
        self._result.notes += [f"Warning: {public_text(fault)}" for fault in faults]

    def _survey(self, bench: ProposalBench, case: Case, is_needed: bool) -> Survey | None:
        """Trace the case, and return the calls inside it in the order to search. If `is_needed`, a failure raises."""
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
            survey.targets = _by_worth(survey.targets)
        return survey

    def _search_targets(
        self, bench: ProposalBench, targets: Sequence[Target], for_training: bool = False
    ) -> list[CallAdvice]:
        """Search the targets in order until the time is up, and add their gains to the result.

        A part of a model is passed over once a larger part that holds it has a fix at full precision.
        """
        searched = []
        fixed_nodes: set[int] = set()
        with progress(self.progress_label("searching"), len(targets), bench.plan.limits.deadline) as advance:
            for target in targets:
                nodes = {node for site in target.sites for node in site.nodes}
                if nodes and nodes <= fixed_nodes:
                    pass
                elif bench.is_over:
                    self._result.unreached += 1
                else:
                    advice = search(bench, target, self.compile, for_training)
                    searched.append(advice)
                    self._add(bench, advice)
                    if any(not gain.proposal.idea.lowers_precision for gain in advice.gains):
                        fixed_nodes |= nodes
                advance(1)
        return searched

    def _search_model(self, bench: ProposalBench, case: ModelCase) -> None:
        """Search changes of the whole model, then the calls inside it, and then the best of those together."""
        survey = self._survey(bench, case, is_needed=True)
        assert survey
        model = ModelSearch(case, survey)
        eager = bench.until(0.5) if self.compile else bench
        try:
            with progress(self.progress_label("trying the whole model"), 1) as advance:
                model.try_allocators(eager.until(_ALLOCATORS_SHARE))
                model.try_whole(eager.until(_WHOLE_MODEL_SHARE))
                advance(1)
            parts = self._search_targets(eager.until(_INNER_CALLS_SHARE), survey.targets)
            with progress(self.progress_label("confirming in the whole model"), 1 + self.compile) as advance:
                model.try_together(eager, parts)
                advance(1)
                if self.compile:
                    model.try_compilers(bench)
                    advance(1)
        finally:
            self._add(bench, model.advice, survey)
        self._keep_best_edits(model.advice.gains)
        self._result.notes += notes_on_parts(parts, survey)

    def _keep_best_edits(self, gains: Sequence[Gain]) -> None:
        """Keep, for `faster()`, the quickest edits at full precision and the quickest at any."""
        for gain in sorted(gains, key=lambda gain: -(gain.forward.ratio or 0)):
            edited = gain.proposal.case
            if isinstance(edited, EditedCase) and not edited.edits.folds_once:
                self.edits[True] = edited.edits
                if not gain.proposal.idea.lowers_precision:
                    self.edits[False] = edited.edits

    def _add(self, bench: ProposalBench, advice: CallAdvice, survey: Survey | None = None) -> None:
        """Add one target's gains, notes and record of what was tried to the result."""
        self._add_searched(rows.searched(advice))
        self._result.notes += advice.notes
        for gain in advice.gains:
            places = advice.target.places
            if survey and SuggestionKind.FOLDING in gain.proposal.idea.kinds:
                places = survey.foldable
            row = rows.row_of(advice, gain, bench.settings, places)
            self._add_row(bench, row, self._command(advice.target.case, gain, row.settings))

    def _add_row(self, bench: ProposalBench, row: AdviceRow, command: str | None) -> None:
        """Add a row, with the machine that it was measured on and the command that measures it again."""
        row.environment = self._result.add_environment(bench.pool.environment(self.launch, bench.settings))
        row.command = command
        row.flags = [] if command else [Flag.FROM_PYTHON]
        self._result.rows.append(row)

    def _add_searched(self, searched: Searched) -> None:
        """Add a record of what was tried. An earlier one for the same case, as for its weights, is merged in."""
        records = self._result.searched
        for earlier in [record for record in records if record.case == searched.case]:
            records.remove(earlier)
            searched.tried = dict(Counter(earlier.tried) + Counter(searched.tried))
            searched.reason = searched.reason or earlier.reason
        records.append(searched)

    def _shown(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the settings for which `advise` has flags."""
        return {name: value for name, value in settings.items() if name not in self.without}

    def _command(self, case: Case, gain: Gain, settings: dict[str, Any]) -> str | None:
        """Return the command that measures a gain again: `ab`, unless only `advise` can build the other side."""
        other, idea = gain.proposal.case, gain.proposal.idea
        shown = self._shown(settings)
        if isinstance(other, EditedCase):
            return self.command_for([case], self.command_line([case.word, *case.flags], shown))
        words = [case.word] if other == case else [case.word, other.word]
        words += case.flags
        for name, value in idea.changes:
            words += ["--b", f"{SETTINGS[name].word}={'on' if value is True else value}"]
        words += [word for name, value in idea.variables for word in ("--b", f"env.{name}={value}")]
        if idea.preload:
            words += ["--b", f"preload={idea.preload}"]
        if idea.lowers_precision or idea.overwrites:
            words.append("--no-check")
        if gain.backward is None:
            words += ["--pass", "forward"]
        return self.command_for([case], self.command_line(words, shown, "ab", compile=False))

    def has_failed(self, result: AdviceResult) -> bool:
        return not any(searched.is_measured for searched in result.searched)


def _by_worth(targets: Sequence[Target]) -> list[Target]:
    """Return the calls inside a step in the order in which to search them."""
    return sorted(targets, key=lambda target: -target.cost_us * (_PATTERN_WORTH if target.is_pattern else 1))


def _is_dump(text: str) -> bool:
    """Return whether an argument names a dump. A missing one counts too, so that the reader can say it is missing."""
    return not text.endswith(".pt2") and (is_file(text) or ("(" not in text and text.endswith((".json", ".gz"))))


def _read_dump(dump: Path) -> tuple[list[Case], bool]:
    """Return a dump's calls, and whether it has kernels of a GPU."""
    from benchmark.dumps import reading, records, saved_cases  # these import NumPy, which --help need not

    if dump.suffix == ".txt":
        raise UsageError(f"{dump} is no trace; a file of calls goes with --cases")
    timeline = reading.read(dump, reading.DumpOptions(inputs=True)).trace
    if timeline is None:
        raise UsageError(f"{dump} is no trace of torch's with record_shapes=True; a file of calls goes with --cases")
    saved = saved_cases.cases_of(*timeline, timeline[1].ops, {})
    if not saved.cases:
        raise UsageError(f"{dump} describes no call fully enough to run it")
    cases = as_one_step([Case((parse_call(text),), count=count) for (text, _), count in saved.cases.items()])
    return cases, bool((timeline[0].source == records.KERNEL).any())


def _ranked(bench: ProposalBench, cases: Sequence[Case], label: str | None) -> list[Target]:
    """Time the cases briefly, and return them with the most costly first. Any that were not reached come last."""
    plan = (
        replace(bench.plan, passes=("forward",), guards=False, conditions=None)
        .with_rounds(count=1)
        .with_slices(round_us=500, least=1)
    )
    jobs = [Job((Side(case, bench.settings, bench.launch),)) for case in cases]
    measurements = measure_all(bench.pool, jobs, plan, label)
    costs = [measurement.sides[0].passes["forward"].cost.call_us or 0 for measurement in measurements]
    targets = [Target(case, cost * (case.count or 1)) for case, cost in zip(cases, costs, strict=True)]
    return sorted(targets, key=lambda target: -target.cost_us)
