"""The command `model`: its options, and the work of profiling a model or a training script."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

from benchmark.base.errors import UsageError
from benchmark.base.options import changed, choice, names, option, whole_number
from benchmark.base.progress import progress
from benchmark.base.publishing import public_path
from benchmark.base.settings import Settings
from benchmark.base.units import plural
from benchmark.base.vocabulary import Status
from benchmark.commands.model.bounds import MachinePeaks
from benchmark.commands.model.listing import case_list
from benchmark.commands.model.rewrite import PLAN, REWRITES, compare_rewrites
from benchmark.commands.shared.destination import Destination
from benchmark.commands.shared.options import CountOptions, ModelOptions, SaveCasesOptions, ScriptOptions
from benchmark.measure.jobs import Side
from benchmark.models.cases import ModelCase, ScriptCase, is_script
from benchmark.process.messages import ModelProfile, ProfileOptions, TrainingFacts
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed, Worker
from benchmark.process.requests import ListCalls, ProfileModel, ProfileScript, Request
from benchmark.results.result import Result
from benchmark.results.rows.profile import ModelResult

if TYPE_CHECKING:
    from benchmark.dumps.saved_cases import SavedCases

_MOST_RUNS = 6  # of a short script: one to learn its length, one for each stage, and one to spare
_MOST_NAMED_FILES = 10
_UNALIGNED = (
    "The weights lie unaligned in memory, as they do in any program that maps their file. That can slow products;"
    " opperf advise measures what copying them gains."
)
_CASES_ARE_ALIGNED = " The saved cases get aligned weights, so they may add up to less than the model."


class Model(CountOptions, SaveCasesOptions, ScriptOptions, ModelOptions):
    """Show where the time of a model or a training step goes, or what a rewrite of a model's graph is worth.

    opperf model train.py -- --batch-size 8
    opperf model 'train.step(train.x, train.y)' --load train.py
    opperf model hf:microsoft/resnet-50 --batch 8 --train
    opperf model hf:distilbert/distilgpt2 --task generate
    opperf model hf:ORG/NAME --no-weights --task generate --save-cases cases.txt
    opperf model mine.net --load mine.py --save-cases cases.txt && opperf run --cases cases.txt
    opperf model recommender.model --load examples/recommender.py --rewrite fuse
    """

    heading = "what to measure"
    without = ("backend", "cache", "inputs")

    model: str = changed(
        ModelOptions,
        "model",
        help="A training script, a call of a function that does a step, mine.NAME (with --load mine.py), FILE.pt2 or"
        " hf:ORG/NAME.",
    )
    train: bool = option(
        False, "Profile a model's forward and backward passes, in place of inference.", reproduces=True
    )
    weights: bool = option(
        True,
        "List the cases of an hf: model from its configuration alone, without loading its weights or timing it.",
        reproduces=True,
    )
    by: str | None = option(
        None,
        "Give a row to each operator, to each of its input shapes, or to each module and line that calls it"
        " (default: op).",
        choices=("op", "shape", "place"),
        reproduces=True,
    )
    rewrite: tuple[str, ...] = option(
        (),
        "Compare the model's graph before and after these rewrites.",
        ",".join(REWRITES),
        lambda what, given: tuple(dict.fromkeys(choice(what, name, REWRITES) for name in names(what, given))),
        show=",".join,
        repeatable=True,
        reproduces=True,
    )
    rounds: int | None = option(
        None,
        f"Measure --rewrite in this many fresh processes (default: {PLAN.rounds.count}).",
        "N",
        partial(whole_number, least=2),
        reproduces=True,
    )
    timeout: float = changed(
        CountOptions, "timeout", default=900.0, help="Give up on a model or a script after this many seconds."
    )

    def __post_init__(self) -> None:
        if any((settings.backend, settings.cache) != ("eager", "warm") for settings in self.requested_settings):
            raise UsageError("model runs eagerly, with warm caches; run and ab take a model with any backend")
        if self.rewrite and (self.train or self.by or self.save_cases):
            raise UsageError("--rewrite compares inference, so it does not go with --train, --by or --save-cases")
        if self.rewrite and any(settings.grad_mode == "record" for settings in self.requested_settings):
            raise UsageError("--rewrite compares inference; use --grad-mode off or inference")
        if self.rewrite and any(settings.autocast for settings in self.requested_settings):
            raise UsageError("--rewrite takes the exported graph, without autocast; use --dtype")
        if self.rounds is not None and not self.rewrite:
            raise UsageError("--rounds goes with --rewrite; a profile takes --runs")
        if self.train and any(settings.grad_mode != "off" for settings in self.requested_settings):
            raise UsageError("--grad-mode says how inference runs, so it does not go with --train")
        if self.train and self.task not in (None, "body", "loss"):
            raise UsageError(f"--task {self.task} is inference; to train a language model, pass --task loss")
        if not self.weights and not self.model.startswith("hf:"):
            raise UsageError("--no-weights takes a Hugging Face model: hf:ORG/NAME, or hf:FOLDER with a config.json")
        if not self.weights and (self.rewrite or self.by or self.runs or self.warmup is not None):
            raise UsageError("--no-weights times nothing, so it does not go with --rewrite, --by, --runs or --warmup")
        if is_script(self.model):
            self._check_script()
        elif self.script_args:
            raise UsageError(f"{self.model} is no script, so it takes no arguments")
        super().__post_init__()

    def _check_script(self) -> None:
        """Refuse the options that a script decides for itself, or that need a model."""
        if self.rewrite or self.save_cases:
            flag = "--rewrite" if self.rewrite else "--save-cases"
            raise UsageError(f"{flag} takes a model, not a script; write mine.NAME and pass --load mine.py")
        self.require_unchanged_script(self.swept, self.requested_settings)

    @cached_property
    def destination(self) -> Destination:
        return self.destination_for("ab" if self.rewrite else "model")

    def execute(self) -> Result:
        if is_script(self.model):
            return self._profile_script(self.script_case(self.model))
        cases = self.model_cases
        with Pool(self.user_objects(), self.warn) as pool:
            resolved = [pool.resolve_settings(self.launch, settings).settings for settings in self.requested_settings]
            subjects = [Side(case, settings, self.launch) for settings in dict.fromkeys(resolved) for case in cases]
            if not self.weights:
                return self._list(pool, subjects)
            if not self.rewrite:
                return self._profile(pool, subjects)
            plan = self.plan(PLAN).with_rounds(count=self.rounds or PLAN.rounds.count)
            return compare_rewrites(pool, subjects, self.rewrite, plan, self._command_of, bool(self.progress))

    def _command_of(self, side: Side) -> str | None:
        """Return the shell command that reproduces one model's rows, if there is one."""
        case = side.subject
        return self.command_for([case], self.command_line([case.word, *case.flags], side.settings.as_dict()))

    @property
    def _sampling(self) -> ProfileOptions:
        return ProfileOptions(self.train, self.warmup, self.runs, self.seed, save_cases=self.save_cases is not None)

    def _new_result(self) -> ModelResult:
        return ModelResult(by=None if self.by == "op" else self.by, models=[])

    def _profile(self, pool: Pool, subjects: list[Side]) -> Result:
        """Profile each model, and save the calls of all if that is wanted."""
        from benchmark.dumps.saved_cases import SavedCases  # it imports NumPy, which --help need not

        result = self._new_result()
        saved = SavedCases()
        with progress(self.progress_label("profiling"), len(subjects)) as advance:
            for side in subjects:
                profile = self._profile_model(pool, side)
                self._add(result, pool, profile, side, self._command_of(side))
                saved.cases.update(profile.calls)
                saved.page_faults += profile.page_faults
                saved.order += profile.calls
                saved.left_out += profile.left_out
                advance(1)
        self._save(result, saved)
        return result

    def _list(self, pool: Pool, subjects: list[Side]) -> Result:
        """List each model's cases from its configuration, and save them if that is wanted."""
        from benchmark.dumps.saved_cases import SavedCases  # it imports NumPy, which --help need not

        result = self._new_result()
        saved = SavedCases()
        for side in subjects:
            assert isinstance(side.subject, ModelCase)
            request = ListCalls(side.subject, side.settings, self.train, self.seed)
            listed = self._request(pool, pool.worker(side.launch, side.settings), request)
            environment = result.add_environment(pool.environment(side.launch, side.settings))
            result.case_lists.append(case_list(listed, side, self.train, environment, self._command_of(side)))
            saved.cases.update(listed.calls)
            saved.order += listed.calls
            saved.left_out += listed.left_out
        if self.save_cases is None and (lost := saved.left_out.total()):
            result.notes = [f"{plural(lost, 'call')} cannot be written as cases; the file of --save-cases says why."]
        self._save(result, saved)
        return result

    def _save(self, result: ModelResult, saved: SavedCases) -> None:
        """Write the file of cases, if one is wanted."""
        if self.save_cases is not None:
            result.saved_cases = self.write_cases(saved)
            if lost := saved.left_out.total():
                result.notes = [
                    *result.notes,
                    f"{plural(lost, 'call')} could not be saved; the file of cases says why.",
                ]

    def _profile_model(self, pool: Pool, side: Side) -> ModelProfile:
        """Profile the model in a process of its own, whose heap is as in any program."""
        case = side.subject
        assert isinstance(case, ModelCase)
        pool.retire_workers()
        worker = pool.worker(replace(side.launch, leaves_heap_alone=True), side.settings)
        return self._request(pool, worker, ProfileModel(case, side.settings, self._sampling))

    def _profile_script(self, case: ScriptCase) -> Result:
        """Profile a script. Its rows have the device and the threads that it turns out to use."""
        result = self._new_result()
        with (
            Pool(self.user_objects(), self.warn) as pool,
            progress(self.progress_label("running the script"), len(self.requested_settings)) as advance,
        ):
            for given in self.requested_settings:
                profile, facts = self._run_script(pool, case, given)
                used = pool.resolve_settings(self.launch, Settings(facts.device, threads=facts.threads)).settings
                command = self.script_command(case, given.as_dict())
                self._add(result, pool, profile, Side(case, used, self.launch), command)
                advance(1)
        return result

    def _run_script(self, pool: Pool, case: ScriptCase, settings: Settings) -> tuple[ModelProfile, TrainingFacts]:
        """Run a script until its profile is complete, which takes several runs if it has only a few steps."""
        profile: ModelProfile | None = None
        for run in range(1, _MOST_RUNS + 1):
            length = profile.training.script_steps if profile and profile.training else None
            if length is not None and self.warmup is not None and self.warmup >= length:
                raise UsageError(f"the script makes only {length} steps; lower --warmup")
            request = ProfileScript(case, settings, self._sampling, profile)
            try:
                profile = cast(ModelProfile, self._request(pool, pool.plain_worker(self.launch), request))
            except UsageError as error:
                if profile is None or profile.training is None:
                    raise
                if profile.traces:
                    profile.training.later_failure = str(error)
                    return profile, profile.training
                raise UsageError(
                    f"{case.short_name} ran well, but its {profile.training.script_steps} steps are too few to measure,"
                    f" so opperf started it again, with the files that it had made still there. Run {run} failed"
                    f" ({error}). Pass it arguments, after --, that make it go on, so that one run is enough"
                ) from None
            if profile.training and profile.training.is_complete:
                return profile, profile.training
        raise UsageError(f"{case.short_name} ends too soon to measure; pass it arguments, after --, that make it go on")

    def _request(self, pool: Pool, worker: Worker, request: ListCalls | ProfileModel | ProfileScript) -> Any:
        """Return a worker's reply, and end the worker. Any failure is raised as one line."""
        name = request.case.text
        try:
            return pool.request(worker, cast("Request[Any]", request), self.timeout)
        except RequestFailed as refusal:
            failure = refusal.failure
        finally:
            pool.retire_workers()
        if failure.status == Status.TIMEOUT:
            hint = ", if it does train" if isinstance(request, ProfileScript) else ""
            raise UsageError(f"{name} was not done within {self.timeout:g} s; raise --timeout{hint}")
        raise UsageError(failure.reason if failure.is_usage else f"{name} {failure.status}: {failure.reason}")

    def _add(self, result: ModelResult, pool: Pool, profile: ModelProfile, side: Side, command: str | None) -> None:
        """Add a profile's rows, summary and notes to the result."""
        from benchmark.commands.model.rows import add_profile  # it imports NumPy, which --help need not

        environment = result.add_environment(pool.environment(side.launch, side.settings))
        add_profile(result, profile, side, self.train, environment, command, MachinePeaks(pool, side))
        notes = list(_notes_on(profile.training)) if profile.training else []
        if profile.rewound:
            notes.append(f"A step changes {', '.join(profile.rewound)}. That was put back before each, untimed.")
        if profile.has_unaligned_weights:
            notes.append(_UNALIGNED + (_CASES_ARE_ALIGNED if self.save_cases else ""))
        if notes:
            result.notes = list(dict.fromkeys([*result.notes, *notes]))

    def has_failed(self, result: Result) -> bool:
        return bool(self.rewrite) and (not result.rows or any(row.ratio is None for row in result.rows))


def _notes_on(facts: TrainingFacts) -> Iterator[str]:
    """Yield what the user should know of how a training loop was measured."""
    if facts.later_failure:
        yield (
            f"The script ends after {facts.script_steps} steps, so opperf started it again to record more, and that run"
            f" failed ({facts.later_failure}). The times are from before that; shapes, places or rates are missing."
        )
    elif facts.script_steps is not None:
        yield (
            f"The script ends after {facts.script_steps} steps, so it was run more than once, and its warm-up may have"
            " been too short."
        )
    if facts.ranks > 1:
        yield f"This is rank 0 of {facts.ranks}. Its waits for the others count as outside operators."
    if facts.is_as_under_torchrun:
        yield "The script needs torchrun, so it ran as that runs a single process, with no other rank to wait for."
    if facts.is_too_long:
        yield "A step calls too many operators to record their shapes, places and work, so the rows have only times."
    if facts.spared_files:
        named = [public_path(path) for path in facts.spared_files[:_MOST_NAMED_FILES]]
        if more := len(facts.spared_files) - len(named):
            named.append(f"{more} more")
        yield (
            f"The script was kept from changing what existed before it ran: {', '.join(named)}. Any new files that it"
            " made are still there."
        )
