"""Options that several commands have. A command inherits those that it takes."""

from __future__ import annotations

import contextlib
import math
import shlex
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
from benchmark.base.publishing import runnable_path, shell_line
from benchmark.base.settings import PASSES, SETTINGS, Launch, Settings, expand_settings, setting_name
from benchmark.base.units import plural
from benchmark.base.vocabulary import REGRESSIONS, Verdict
from benchmark.calls.cases import Case, Variables, read_variables
from benchmark.commands.shared.command import Command
from benchmark.commands.shared.objects import Objects
from benchmark.measure.counting import require_counter
from benchmark.measure.plan import Plan
from benchmark.measure.sampling import TimeLimits
from benchmark.measure.verbose import shown_on_standard_error
from benchmark.models.cases import HUB_TASKS, ModelCase, ScriptCase, model_cases
from benchmark.process import module_state
from benchmark.process.messages import UserObjects
from benchmark.process.pool import Pool
from benchmark.results.result import Result
from benchmark.results.rows.profile import ProfileResult, SavedCaseCounts
from benchmark.rules.user_rules import USER_RULES

if TYPE_CHECKING:
    from benchmark.dumps.saved_cases import SavedCases

_SAVING_SECONDS = 0.3  # of a budget are kept for writing the result
_SAVING_SHARE = 0.02  # of a budget is kept as well, since a longer run has more to write
_from_zero = partial(whole_number, least=0)


class LoadOptions(Command):
    """The option --load, and the objects that a Python program hands to the workers."""

    heading = "what to measure"

    load: tuple[str, ...] = option(
        (),
        "Load your own code from this .py file, .so library or module. The functions of mine.py become mine.NAME.",
        "FILE",
        texts,
        show=lambda sources: [*map(runnable_path, sources)],
        reproduces=True,
        repeatable=True,
    )
    objects: Objects = field(default_factory=Objects)

    @property
    def launch(self) -> Launch:
        """How this command's workers are started."""
        return Launch(load=self.load)

    def user_objects(self) -> UserObjects:
        """Pack, for the workers, the rules that this program has registered and the objects that it gave."""
        pickled = partial(self.objects.pickled, shares_weights=True)
        rules = {name: pickled(rule, name) for name, rule in (USER_RULES | self.objects.rules).items()}
        code = [*self.objects.pickled_code] if self.runs_own_modules else []
        state = module_state.capture(code, lambda value: pickled(value, "a module's value"))
        path = tuple(entry or "." for entry in sys.path) if rules else ()
        return UserObjects(path, rules, self.objects.tensors, tuple(state))

    @property
    def runs_own_modules(self) -> bool:
        """True if the workers run this program's version of its modules, and so take over their state.

        Another version of the code must keep its own state.
        """
        return True

    def command_for(self, cases: Iterable[Case], line: str) -> str | None:
        """Return `line`, or None if a case holds Python objects, which no shell command can reproduce."""
        return None if any(case.is_from_python for case in cases) else line


class PreloadOptions(LoadOptions):
    """The option --preload."""

    preload: str | None = option(
        None,
        "Preload this library in the workers, to measure with another allocator such as libjemalloc.so.2.",
        "LIB",
        lambda _, path: str(path),
        show=runnable_path,
        reproduces=True,
    )

    @property
    def launch(self) -> Launch:
        return Launch(load=self.load, preload=self.preload)


def variables_option(help: str) -> Any:
    """Declare an option that gives a variable its values, as --sweep and --rotate do."""
    return option(None, help, "n=VALUES", lambda _, given: read_variables(given), repeatable=True)


def _read_size(what: str, given: object) -> int:
    return whole_number(f"--{what}", given)


class SweepOptions(LoadOptions):
    """The options that give values to the variables of a call or a model."""

    sweep: Variables | None = variables_option(
        "Make one case for each value of a variable, as in n=64,256 or n=START:STOP:STEP."
    )
    batch: int | None = option(
        None, "Set a model's variable batch, the number of samples (default for hf: models: 1).", "N", _read_size
    )
    task: str | None = option(
        None,
        "What an hf: model runs: its body without a head (the default), its language-model loss, the prefill of a"
        " prompt, one decode step after that prompt, or all of generate.",
        choices=HUB_TASKS,
    )
    new_tokens: int | None = option(
        None,
        "With --task generate, produce this many tokens (default: 16).",
        "N",
        _read_size,
    )
    seq_len: int | None = option(
        None,
        "Set a model's variable seq_len, the number of tokens (default for hf: text models: 128).",
        "N",
        _read_size,
    )

    @cached_property
    def swept(self) -> Variables:
        """The values of each swept variable. Options such as --batch count as sweeps of one value."""
        given = {name: getattr(self, name) for name in ("task", "batch", "seq_len", "new_tokens")}
        sizes = {name: [value] for name, value in given.items() if value}
        if given_twice := sizes.keys() & (self.sweep or {}).keys():
            name = min(given_twice)
            raise UsageError(f"give {self.options[name].flag} or --sweep {name}=..., not both")
        return {**(self.sweep or {}), **sizes}


def _words(what: str, given: Any) -> tuple[str, ...]:
    """Return a command line, given as one text or as its words."""
    try:
        return tuple(shlex.split(given) if isinstance(given, str) else map(str, given))
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot read {what}: {error}") from None


class ScriptOptions(LoadOptions):
    """The option of the commands that take a training script."""

    script_args: tuple[str, ...] = option(
        (), "Pass these arguments to the script. They may also follow --.", "ARGS", _words
    )

    def script_command(self, case: ScriptCase, settings: dict[str, Any]) -> str:
        """Return the shell command that runs this command on a script again, with the script's arguments last."""
        command = self.command_line([case.word], settings)
        return f"{command} -- {shell_line(case.arguments)}" if case.arguments else command

    def require_unchanged_script(self, swept: Variables, requested: Iterable[Settings]) -> None:
        """Refuse the variables and the settings that a script decides for itself."""
        if swept:
            raise UsageError("a script has no variables; put its own arguments after --, as in -- --batch-size 8")
        for settings in requested:
            for name, value in settings.as_dict().items():
                if name not in ("device", "threads") and value != getattr(Settings(), name):
                    raise UsageError(
                        f"a script runs unchanged, so {SETTINGS[name].flag} does not apply; put its own arguments"
                        " after --"
                    )

    def script_case(self, path: str) -> ScriptCase:
        """Return the case for a script with these arguments."""
        if not Path(path).is_file():
            raise UsageError(f"cannot run {path}: no such file")
        return ScriptCase(op=ScriptCase(name=path).short_name, name=path, arguments=self.script_args)


class ModelOptions(SweepOptions):
    """The options of a command that takes one model."""

    setting_help: ClassVar[Mapping[str, str]] = {
        "dtype": "Convert the model's float32 weights and inputs to this dtype."
    }

    model: str = option(
        "", "Name the model as mine.NAME (with --load mine.py), FILE.pt2 or hf:ORG/NAME.", "MODEL", positional="1"
    )

    @cached_property
    def model_cases(self) -> list[ModelCase]:
        """The model's cases, one for each combination of the swept values."""
        return [self.objects.marked(case, USER_RULES) for case in model_cases([self.model], self.swept, {})]


class VerboseOptions(Command):
    """The option that every command which measures has, for showing the log of the logger `opperf`."""

    verbose: bool = option(False, "Show on standard error why samples were repeated, dropped, added or withheld.")

    def perform(self) -> Result:
        with shown_on_standard_error() if self.verbose else contextlib.nullcontext():
            return super().perform()


class PlanOptions(VerboseOptions):
    """The options that change the plan by which cases are sampled."""

    heading = "sampling"

    timeout: float = option(TimeLimits.timeout, "Give up on a case after this many seconds.", "SECONDS", seconds)
    seed: int = option(
        0, "Seed the random inputs and the order of sampling with this number.", "N", _from_zero, reproduces=True
    )

    def plan(self, base: Plan) -> Plan:
        """Return `base` with the user's options applied.

        Each option that is named like a field of a plan's slices or time limits sets it, as does `passes`.
        """
        return replace(
            base,
            passes=getattr(self, "passes", base.passes),
            slices=self._applied_to(base.slices),
            limits=self._applied_to(base.limits),
            seed=self.seed,
        )

    def _applied_to(self, part: Any) -> Any:
        """Return a part of a plan, with each field replaced by the option of its name, if that is set."""
        given = {member.name: getattr(self, member.name) for member in fields(part) if member.name in self.options}
        return replace(part, **{name: value for name, value in given.items() if value is not None})


def deadline_for(budget: float | None) -> float:
    """Return the time on the pool's clock when measuring must end, so that saving still fits in the budget."""
    return Pool.clock() + budget * (1 - _SAVING_SHARE) - _SAVING_SECONDS if budget else math.inf


class CompileOptions(PlanOptions):
    """The option of a command that may compile."""

    compile_timeout: float = option(
        TimeLimits.compile_timeout, "Give up on a compilation after this many seconds.", "SECONDS", seconds
    )


class CountOptions(PlanOptions):
    """The options that fix the number of calls, which is otherwise chosen for each case."""

    warmup: int | None = option(
        None,
        "Make this many untimed calls in each process before timing (default: chosen for each case).",
        "N",
        _from_zero,
        short="-w",
        reproduces=True,
    )
    runs: int | None = option(
        None, "Time this many calls (default: chosen for each case).", "N", whole_number, short="-r", reproduces=True
    )


class PassOptions(Command):
    """The option --pass."""

    heading = "sampling"

    passes: tuple[str, ...] = option(
        PASSES,
        "Take only the forward pass, only the backward pass, or both.",
        "forward|backward|both",
        lambda what, name: PASSES if choice(what, name, (*PASSES, "both")) == "both" else (name,),
        show=lambda passes: "both" if passes == PASSES else passes[0],
        flag_name="pass",
        reproduces=True,
    )


def threshold_option(
    default: float | None,
    help: str = "Count a change only if it is at least this many percent.",
    reproduces: bool = False,
) -> Any:
    """Declare --threshold, which is typed as a percentage and kept as a fraction."""
    return option(
        default,
        help,
        "N%",
        lambda _, given: read_threshold(given),
        show=lambda share: f"{share * 100:g}%",
        reproduces=reproduces,
    )


class MetricOptions(PassOptions):
    """The options that say which quantity is judged, and how much it must change to count."""

    heading = "verdicts"
    usual_threshold: ClassVar[float]  # applies unless the user or the metric gives another

    metric: str | None = option(
        None,
        "Judge by this quantity (default: wall, the elapsed time, and on an accelerator also op, the kernels' time).",
        choices=METRICS,
        reproduces=True,
    )
    threshold: float | None = threshold_option(None)

    @property
    def least_change(self) -> float:
        """The threshold in force, as a fraction: the user's, else the metric's own, else the command's."""
        if self.threshold is not None:
            return self.threshold
        return (METRICS[self.metric].threshold if self.metric else None) or self.usual_threshold


def metric_threshold_option(usual: float, reproduces: bool = False) -> Any:
    """Declare --threshold for a command whose default depends on --metric."""
    defaults = f"default: {usual:.0%}, or {INSTRUCTIONS.threshold:.1%} with --metric instructions"
    return threshold_option(None, f"Count a change only if it is at least this many percent ({defaults}).", reproduces)


def settings_for_counting(given: Mapping[str, Any], is_remote: bool = False) -> dict[str, Any]:
    """Return the settings under which instructions are counted: a CPU and one thread. Refuse any others."""
    if not is_remote:
        require_counter()
    settings = {setting_name(key): value for key, value in given.items() if value is not None}
    settings = {"device": "cpu", "threads": 1} | settings
    if any((combination.device, combination.threads) != ("cpu", 1) for combination in expand_settings(settings)):
        raise UsageError(
            "instructions are counted on a CPU and one thread, since others spin; leave out --ctx and --threads"
        )
    return settings


class VerdictOptions(MetricOptions):
    """The options that turn verdicts into an exit status, through the gate."""

    heading = "verdicts"

    fail_on: tuple[Verdict, ...] = option(
        (),
        "Exit with status 1 on any of these verdicts, and on any case that breaks or is not compared.",
        "VERDICT,...",
        lambda what, given: tuple(Verdict(choice("verdict", name, [*Verdict])) for name in names(what, given)),
        repeatable=True,
        is_keyword=False,
    )
    fail_on_slower: bool = option(
        False,
        f"Exit with status 1 on a regression. This is short for --fail-on {','.join(REGRESSIONS)}.",
        is_keyword=False,
    )

    @property
    def gated(self) -> set[Verdict]:
        """The verdicts that the user wants to fail on. Without any, there is no gate."""
        return {*self.fail_on, *(REGRESSIONS if self.fail_on_slower else ())}

    def on_screen(self, result: Result, output_format: str) -> str:
        """Return the text for standard output, without the gate's line.

        That is left to `remarks`, which makes it the last line whatever the format.
        """
        if output_format == "text":
            result = msgspec.structs.replace(result, gate=None)
        return super().on_screen(result, output_format)

    def remarks(self, result: Result, output_format: str) -> Iterable[str]:
        return [result.gate.summary] if result.gate else []

    def exit_status(self, result: Result) -> int:
        return int(not result.gate.passed) if result.gate else super().exit_status(result)


class SaveCasesOptions(Command):
    """The option --save-cases."""

    save_cases: Path | None = option(
        None,
        "Write the calls to this file, which run --cases and ab --cases can measure.",
        "FILE",
        lambda _, path: Path(path),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.save_cases is not None:
            if self.save_cases.resolve() in [Path(path).resolve() for path in self.output]:
                raise UsageError("--save-cases and -o need different files")
            check_writable(self.save_cases, overwrite=self.force)

    def write_cases(self, saved: SavedCases) -> SavedCaseCounts:
        """Write the file of --save-cases, and return the counts for the result's `saved_cases`."""
        assert self.save_cases is not None
        write_text(self.save_cases, saved.text())
        assumed = sum(count for (_, assumption), count in saved.cases.items() if assumption)
        calls, left_out = saved.cases.total(), saved.left_out.total()
        return SavedCaseCounts(cases=len(saved.cases), calls=calls, assumed=assumed, left_out=left_out)

    def remarks(self, result: Any, output_format: str) -> Iterable[str]:
        if isinstance(result, ProfileResult) and (saved := result.saved_cases):
            yield f"saved {plural(saved.cases, 'case')}, for {plural(saved.calls, 'call')}, in {self.save_cases}"


def budget_option() -> Any:
    """Declare --budget."""
    return option(
        None,
        "Spend at most this many seconds on the whole command. More time gives narrower intervals (default: no limit).",
        "SECONDS",
        seconds,
    )


def check_option(help: str) -> Any:
    """Declare --no-check, with the command's own help."""
    return option(True, help, reproduces=True)
