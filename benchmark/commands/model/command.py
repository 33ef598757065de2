from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial

from benchmark.base.errors import UsageError
from benchmark.base.options import changed, choice, names, option, whole_number
from benchmark.base.progress import progress
from benchmark.base.units import plural
from benchmark.base.vocabulary import Status
from benchmark.commands.model.rewrite import PLAN, REWRITES, compare_rewrites
from benchmark.commands.shared.destination import Destination
from benchmark.commands.shared.options import CountOptions, ModelOptions, SaveCasesOptions
from benchmark.measure.jobs import Side
from benchmark.models.cases import ModelCase
from benchmark.process.messages import ModelProfile, ProfileOptions
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.process.requests import ProfileModel
from benchmark.results.result import Result
from benchmark.results.rows.profile import ModelResult


class Model(CountOptions, SaveCasesOptions, ModelOptions):
    """Shows where a model's time goes, by operator and by shape, or what a rewrite of its graph is worth.

    opperf model hf:microsoft/resnet-50 --batch 8 --train
    opperf model mine.net --load mine.py --save-cases cases.txt && opperf run --cases cases.txt
    opperf model recommender.model --load examples/recommender.py --rewrite fuse
    """

    heading = "what to measure"
    without = ("backend", "cache", "inputs")

    train: bool = option(False, "a training step, forward and backward, in place of inference", reproduces=True)
    by: str | None = option(
        None,
        "a row for each operator and its input shapes, or its module and line",
        choices=("op", "shape", "place"),
        reproduces=True,
    )
    rewrite: tuple[str, ...] = option(
        (),
        "compare the graph before and after these passes",
        ",".join(REWRITES),
        lambda what, given: tuple(dict.fromkeys(choice(what, name, REWRITES) for name in names(what, given))),
        show=",".join,
        repeatable=True,
        reproduces=True,
    )
    rounds: int | None = option(
        None,
        f"fresh processes in which --rewrite measures; default: {PLAN.rounds.count}",
        "N",
        partial(whole_number, least=2),
        reproduces=True,
    )
    timeout: float = changed(CountOptions, "timeout", default=900.0, help="for each model")

    def __post_init__(self) -> None:
        if any((one.backend, one.cache) != ("eager", "warm") for one in self.requested_settings):
            raise UsageError("model runs eagerly, with warm caches; run and ab take a model with any backend")
        if self.rewrite and (self.train or self.by or self.save_cases):
            raise UsageError("--rewrite compares inference, so it does not go with --train, --by or --save-cases")
        if self.rewrite and any(one.grad_mode == "record" for one in self.requested_settings):
            raise UsageError("--rewrite compares inference; use --grad-mode off or inference")
        if self.rewrite and any(one.autocast for one in self.requested_settings):
            raise UsageError("--rewrite takes the exported graph, without autocast; use --dtype")
        if self.rounds is not None and not self.rewrite:
            raise UsageError("--rounds goes with --rewrite; a profile takes --runs")
        if self.train and any(one.grad_mode != "off" for one in self.requested_settings):
            raise UsageError("--grad-mode says how inference runs, so it does not go with --train")
        super().__post_init__()

    @cached_property
    def destination(self) -> Destination:
        return self.destination_for("ab" if self.rewrite else "model")

    def execute(self) -> Result:
        cases = self.model_cases
        with Pool(self.user_objects(), self.warn) as pool:
            settled = dict.fromkeys(pool.resolve_settings(self.launch, one).settings for one in self.requested_settings)
            subjects = [Side(case, settings, self.launch) for settings in settled for case in cases]
            if not self.rewrite:
                return self._profile(pool, subjects)
            plan = self.plan(PLAN).with_rounds(count=self.rounds or PLAN.rounds.count)
            return compare_rewrites(pool, subjects, self.rewrite, plan, self._line, bool(self.progress))

    def _line(self, side: Side) -> str | None:
        case = side.subject
        return self.command_for([case], self.command_line([case.word, *case.flags], side.settings.as_dict()))

    def _profile(self, pool: Pool, subjects: list[Side]) -> Result:
        from benchmark.commands.model.rows import add_profile
        from benchmark.dumps.saved_cases import SavedCases  # these import NumPy, which --help need not

        warmup = ProfileOptions.warmup if self.warmup is None else self.warmup
        sampling = ProfileOptions(self.train, warmup, self.runs, self.seed, save_cases=self.save_cases is not None)
        result = ModelResult(by=None if self.by == "op" else self.by, models=[])
        saved = SavedCases()
        with progress(self.progress_label("profiling"), len(subjects)) as advance:
            for side in subjects:
                found = self._take(pool, side, sampling)
                environment = result.add_environment(pool.environment(side.launch, side.settings))
                add_profile(result, found, side, self.train, environment, self._line(side))
                saved.cases.update(found.calls)
                saved.page_faults += found.page_faults
                saved.order += found.calls
                saved.left_out += found.left_out
                advance(1)
        if self.save_cases is not None:
            result.saved_cases = self.write_cases(saved)
            if lost := saved.left_out.total():
                result.notes = [f"{plural(lost, 'call')} could not be saved; the file of cases says why."]
        return result

    def _take(self, pool: Pool, side: Side, sampling: ProfileOptions) -> ModelProfile:
        """Profile the model in a process of its own, whose heap is as in any program."""
        case = side.subject
        assert isinstance(case, ModelCase)
        pool.retire_workers()
        worker = pool.worker(replace(side.launch, leaves_heap_alone=True), side.settings)
        try:
            return pool.request(worker, ProfileModel(case, side.settings, sampling), self.timeout)
        except RequestFailed as refusal:
            failure = refusal.failure
        if failure.status == Status.TIMEOUT:
            raise UsageError(f"{case.text} was not done within {self.timeout:g} s; raise --timeout")
        raise UsageError(failure.reason if failure.is_usage else f"{case.text} {failure.status}: {failure.reason}")

    def has_failed(self, result: Result) -> bool:
        return bool(self.rewrite) and (not result.rows or any(row.ratio is None for row in result.rows))
