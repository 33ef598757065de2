"""Options that several commands have. A command inherits those that it takes."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from benchmark.analysis.metrics import INSTRUCTIONS, METRICS
from benchmark.analysis.verdicts import read_threshold
from benchmark.base.errors import UsageError
from benchmark.base.files import check_writable, write_text
from benchmark.base.options import choice, names, option, seconds, texts, whole_number
from benchmark.base.publishing import runnable_path
from benchmark.base.settings import PASSES, Launch, expand_settings, setting_name
from benchmark.base.units import plural
from benchmark.base.vocabulary import REGRESSIONS, Verdict
from benchmark.calls.cases import Case, Variables, read_variables
from benchmark.commands.shared.command import Command
from benchmark.commands.shared.objects import Objects
from benchmark.measure.counting import require_counter
from benchmark.measure.plan import Plan
from benchmark.measure.sampling import TimeLimits
from benchmark.measure.verbose import shown_on_standard_error
from benchmark.models.cases import ModelCase, model_cases
from benchmark.process import module_state
from benchmark.process.messages import UserObjects
from benchmark.process.pool import Pool
from benchmark.results.result import Result
from benchmark.results.rows.profile import ProfileResult, SavedCaseCounts
from benchmark.rules.user_rules import USER_RULES

if TYPE_CHECKING:
    from benchmark.dumps.saved_cases import SavedCases

_SAVING_SECONDS, _SAVING_SHARE = 0.3, 0.02  # of a budget
_from_zero = partial(whole_number, least=0)


class LoadOptions(Command):
    heading = "what to measure"

    load: tuple[str, ...] = option(
        (),
        "a .py, .so or module; mine.py gives mine.NAME",
        "FILE",
        texts,
        show=lambda sources: [*map(runnable_path, sources)],
        reproduces=True,
        repeatable=True,
    )
    objects: Objects = field(default_factory=Objects)

    @property
    def launch(self) -> Launch:
        return Launch(load=self.load)

    def user_objects(self) -> UserObjects:
        """What this program has registered, and the objects that it gave."""
        rules = {name: self.objects.pickled(rule, name) for name, rule in (USER_RULES | self.objects.rules).items()}
        code = [*self.objects.pickled_code] if self.runs_own_modules else []
        state = module_state.capture(code, lambda value: self.objects.pickled(value, "a module's value"))
        path = tuple(entry or "." for entry in sys.path) if rules else ()
        return UserObjects(path, rules, self.objects.tensors, tuple(state))

    @property
    def runs_own_modules(self) -> bool:
        """Whether workers stand for this program. Another version of its code must keep its own state."""
        return True

    def command_for(self, cases: Iterable[Case], line: str) -> str | None:
        return None if any(case.is_from_python for case in cases) else line


class PreloadOptions(LoadOptions):
    preload: str | None = option(
        None,
        "start the workers with another allocator, such as libjemalloc.so.2",
        "LIB",
        lambda _, path: str(path),
        show=runnable_path,
        reproduces=True,
    )

    @property
    def launch(self) -> Launch:
        return Launch(load=self.load, preload=self.preload)


def variables_option(help: str) -> Any:
    return option(None, help, "n=VALUES", lambda _, given: read_variables(given), repeatable=True)


def _size(what: str, given: object) -> int:
    return whole_number(f"--{what}", given)


class SweepOptions(LoadOptions):
    sweep: Variables | None = variables_option("one case a value: n=64,256 or n=START:STOP:STEP")
    batch: int | None = option(None, "a model's variable batch; default for hf: models: 1", "N", _size)
    seq_len: int | None = option(None, "a model's variable seq_len; default for hf: text: 128", "N", _size)

    @cached_property
    def swept(self) -> Variables:
        """With `batch` and `seq_len` as sweeps of one value."""
        sizes = {name: [size] for name, size in (("batch", self.batch), ("seq_len", self.seq_len)) if size}
        for name in sizes.keys() & (self.sweep or {}).keys():
            raise UsageError(f"give {self.options[name].flag} or --sweep {name}=..., not both")
        return {**(self.sweep or {}), **sizes}


class ModelOptions(SweepOptions):
    setting_help: ClassVar[Mapping[str, str]] = {"dtype": "for the model's float32 weights and inputs"}

    model: str = option("", "mine.NAME (with --load mine.py), FILE.pt2 or hf:ORG/NAME", "MODEL", positional="1")

    @cached_property
    def model_cases(self) -> list[ModelCase]:
        return [self.objects.marked(case, USER_RULES) for case in model_cases([self.model], self.swept, {})]


class VerboseOptions(Command):
    """The option that every command which measures has, for showing the log of the logger `opperf`."""

    verbose: bool = option(False, "Show on standard error why samples were repeated, dropped, added or withheld.")

    def perform(self) -> Result:
        with shown_on_standard_error() if self.verbose else contextlib.nullcontext():
            return super().perform()


class PlanOptions(VerboseOptions):
    heading = "sampling"

    timeout: float = option(TimeLimits.timeout, "for each case", "SECONDS", seconds)
    seed: int = option(0, "of random values and the order of turns", "N", _from_zero, reproduces=True)

    def plan(self, base: Plan) -> Plan:
        """Each option that is named like a field of a plan's slices or time limits sets it, as does `passes`."""
        return replace(
            base,
            passes=getattr(self, "passes", base.passes),
            slices=self._applied_to(base.slices),
            limits=self._applied_to(base.limits),
            seed=self.seed,
        )

    def _applied_to(self, part: Any) -> Any:
        given = {one.name: getattr(self, one.name) for one in fields(part) if one.name in self.options}
        return replace(part, **{name: value for name, value in given.items() if value is not None})


def deadline_for(budget: float | None) -> float:
    """By a pool's clock, from now, with time left for writing the result."""
    return Pool.clock() + budget * (1 - _SAVING_SHARE) - _SAVING_SECONDS if budget else math.inf


class CompileOptions(PlanOptions):
    compile_timeout: float = option(TimeLimits.compile_timeout, "for each compilation", "SECONDS", seconds)


class CountOptions(PlanOptions):
    warmup: int | None = option(
        None, "untimed calls in each process; default: adaptive", "N", _from_zero, short="-w", reproduces=True
    )
    runs: int | None = option(None, "timed calls; default: adaptive", "N", whole_number, short="-r", reproduces=True)


class PassOptions(Command):
    heading = "sampling"

    passes: tuple[str, ...] = option(
        PASSES,
        "which to take",
        "forward|backward|both",
        lambda what, name: PASSES if choice(what, name, (*PASSES, "both")) == "both" else (name,),
        show=lambda passes: "both" if passes == PASSES else passes[0],
        flag_name="pass",
        reproduces=True,
    )


def threshold_option(
    default: float | None, help: str = "the least change that counts", reproduces: bool = False
) -> Any:
    return option(
        default,
        help,
        "N%",
        lambda _, given: read_threshold(given),
        show=lambda share: f"{share * 100:g}%",
        reproduces=reproduces,
    )


class MetricOptions(PassOptions):
    heading = "verdicts"
    usual_threshold: ClassVar[float]

    metric: str | None = option(None, "default: wall, and on an accelerator op too", choices=METRICS, reproduces=True)
    threshold: float | None = threshold_option(None)

    @property
    def least_change(self) -> float:
        if self.threshold is not None:
            return self.threshold
        return (METRICS[self.metric].threshold if self.metric else None) or self.usual_threshold


def metric_threshold_option(usual: float, reproduces: bool = False) -> Any:
    defaults = f"default: {usual:.0%}, or {INSTRUCTIONS.threshold:.1%} of instructions"
    return threshold_option(None, f"the least change that counts; {defaults}", reproduces)


def settings_for_counting(given: Mapping[str, Any], is_remote: bool = False) -> dict[str, Any]:
    """Instructions are those of one thread on a CPU."""
    if not is_remote:
        require_counter()
    settings = {setting_name(key): value for key, value in given.items() if value is not None}
    settings = {"device": "cpu", "threads": 1} | settings
    if any((one.device, one.threads) != ("cpu", 1) for one in expand_settings(settings)):
        raise UsageError(
            "instructions are counted on a CPU and one thread, since others spin; leave out --ctx and --threads"
        )
    return settings


class VerdictOptions(MetricOptions):
    heading = "verdicts"

    fail_on: tuple[Verdict, ...] = option(
        (),
        "exit with status 1 on these verdicts, and on any case that breaks or is not compared",
        "VERDICT,...",
        lambda what, given: tuple(Verdict(choice("verdict", name, [*Verdict])) for name in names(what, given)),
        repeatable=True,
        is_keyword=False,
    )
    fail_on_slower: bool = option(False, f"the same as --fail-on {','.join(REGRESSIONS)}", is_keyword=False)

    @property
    def gated(self) -> set[Verdict]:
        """The verdicts that the user wants to fail on. Without any, there is no gate."""
        return {*self.fail_on, *(REGRESSIONS if self.fail_on_slower else ())}

    def on_screen(self, result: Result, output_format: str) -> str:
        """The gate's line is left to `remarks`, which makes it the last one whatever the format."""
        if output_format == "text":
            result = msgspec.structs.replace(result, gate=None)
        return super().on_screen(result, output_format)

    def remarks(self, result: Result, output_format: str) -> Iterable[str]:
        return [result.gate.summary] if result.gate else []

    def exit_status(self, result: Result) -> int:
        return int(not result.gate.passed) if result.gate else super().exit_status(result)


class SaveCasesOptions(Command):
    save_cases: Path | None = option(
        None, "write the calls, for run --cases and ab --cases", "FILE", lambda _, path: Path(path)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.save_cases is not None:
            if self.save_cases.resolve() in [Path(path).resolve() for path in self.output]:
                raise UsageError("--save-cases and -o need different files")
            check_writable(self.save_cases, overwrite=self.force)

    def write_cases(self, saved: SavedCases) -> SavedCaseCounts:
        """Returns the header's `saved_cases`."""
        assert self.save_cases is not None
        write_text(self.save_cases, saved.text())
        assumed = sum(count for (_, assumption), count in saved.cases.items() if assumption)
        calls, left_out = saved.cases.total(), saved.left_out.total()
        return SavedCaseCounts(cases=len(saved.cases), calls=calls, assumed=assumed, left_out=left_out)

    def remarks(self, result: Any, output_format: str) -> Iterable[str]:
        if isinstance(result, ProfileResult) and (saved := result.saved_cases):
            yield f"saved {plural(saved.cases, 'case')}, for {plural(saved.calls, 'call')}, in {self.save_cases}"


def budget_option() -> Any:
    return option(None, "for the whole command: less gives wider intervals, more narrower ones", "SECONDS", seconds)


def check_option(help: str) -> Any:
    return option(True, help, reproduces=True)
