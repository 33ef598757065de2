"""The Python API. Import its names from `benchmark`."""

from __future__ import annotations

import inspect
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from benchmark.base.errors import UsageError
from benchmark.base.files import StrPath
from benchmark.commands.ab.command import Ab
from benchmark.commands.advise.command import Advise
from benchmark.commands.advise.messages import Edits
from benchmark.commands.bisect.command import Bisect
from benchmark.commands.compare.command import Compare
from benchmark.commands.doctor.command import Doctor
from benchmark.commands.history.command import History
from benchmark.commands.model.command import Model
from benchmark.commands.parse.command import DumpWarning, Parse
from benchmark.commands.report.command import Report
from benchmark.commands.run.command import Run
from benchmark.commands.shared.command import Command
from benchmark.commands.shared.objects import Objects, as_arguments, is_name, is_of_torch
from benchmark.commands.verify.command import Verify
from benchmark.models.cases import GivenModel
from benchmark.results.public import Results

Function = TypeVar("Function", bound=Callable[..., Results])


def _with_options_of(kind: type[Command]) -> Callable[[Function], Function]:
    """Return a decorator that lists a command's options in a function's signature, for `help` and completion."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        keywords = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=option.default and option.show(option.default)
            )
            for name, option in kind.options.items()
            if option.is_keyword and not option.positional
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords, rest])
        return function

    return decorate


def _new_objects() -> Objects:
    """Return an empty registry for the user's objects that are to be sent to workers.

    A function from `torch.compile` travels as the plain one with its options, and each worker compiles it.
    """
    if "torch" not in sys.modules:
        return Objects()
    from benchmark.base.worker import torch_private

    return Objects(reduce=torch_private.taken_apart) if torch_private.DYNAMO in sys.modules else Objects()


def _command(
    kind: type[Command],
    calls: Sequence[Any],
    args: Any,
    kwargs: Any,
    settings: dict[str, Any],
    isolate: bool = True,
    **known: Any,
) -> Command:
    """Create a command from the arguments of its function. Functions, modules and tensors get names in its calls."""
    objects = _new_objects() if isolate else Objects(stay_in_process=True)
    has_arguments = args is not None or bool(kwargs)
    subjects: list[Any] = []
    for call in calls:
        if type(call) in (list, tuple, set):
            subjects += call
        else:
            subjects.append(call)
    if has_arguments and all(isinstance(subject, str) and not is_name(subject) for subject in subjects):
        raise UsageError("args and kwargs go with a function or module; for a call's text, pass let={'x': x}")

    def text_of(subject: Any) -> str:
        if isinstance(subject, os.PathLike):
            return str(subject)
        if isinstance(subject, str) and not (has_arguments and is_name(subject)):
            return subject.strip()
        return str(objects.call(subject, as_arguments(args), kwargs))

    texts = [text_of(subject) for subject in subjects]
    if isinstance(lets := settings.get("let"), Mapping):
        settings["let"] = {name: objects.let_text(value) for name, value in lets.items()}
    if not isolate:
        from benchmark.worker.in_process import CallersProcess

        known["host"] = CallersProcess(objects.rules, objects.tensors, objects.in_process)
    return kind.read(objects.on_their_device(settings), calls=tuple(texts), objects=objects, **known)


@_with_options_of(Run)
def run(
    *calls: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    isolate: bool = True,
    progress: bool = False,
    **settings: Any,
) -> Results:
    """Time the calls, or without any the catalogue, as `opperf run` does with the flags of the same names.

    A call is its text, or a function or module that gets `args` and `kwargs`: real tensors, `T`s or anything else.
    A setting, such as `ctx`, `dtype`, `threads` or `backend`, takes one value or a list. Wrong usage raises
    ValueError. A case that fails gets a row with the reason.

    With `isolate=False` it runs in this process, on your own objects, in a fraction of a second. The profiler then
    stays off unless you pass `profiler="native"`.
    """
    if not isolate:
        settings.setdefault("profiler", "python")
    return Results._from_result(_command(Run, calls, args, kwargs, settings, isolate, progress=progress).perform())


@_with_options_of(Ab)
def ab(
    *calls: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    isolate: bool = True,
    progress: bool = False,
    **settings: Any,
) -> Results:
    """Compare each call with the first, or a selection under `a` and `b`, as `opperf ab` does.

    Calls are given as to `run`. With `isolate=False` the verdict takes a quarter of a second, in this process.
    `a` and `b` say what sets each side apart, such as
    `{"dtype": "bfloat16"}`, `{"python": path}` or `{"env.OMP_PROC_BIND": "true"}`.
    """
    return Results._from_result(_command(Ab, calls, args, kwargs, settings, isolate, progress=progress).perform())


class Verdicts(Results):
    """What `verify` returns: its `Results`, and whether they amount to a pass."""

    @property
    def passed(self) -> bool:
        """True if every candidate was checked and found right, as when `opperf verify` exits with 0."""
        return bool(self.header["passed"])


@_with_options_of(Verify)
def verify(
    *calls: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None, progress: bool = False, **settings: Any
) -> Verdicts:
    """Check each candidate against the first call, and time those that are right, as `opperf verify` does.

    Calls are given as to `run`, or as the paths of a KernelBench problem and its solutions.
    """
    return Verdicts._from_result(_command(Verify, calls, args, kwargs, settings, progress=progress).perform())


class Advice(Results):
    """What `advise` returns: its `Results`, and a way to apply them to the module."""

    _faster: Callable[[bool, str | None], Any] | None = None

    def faster(self, lower_precision: bool = False, weights: str | None = None) -> Any:
        """Return the module with the best changes that were confirmed in it, for inference.

        The original stays as it is. With `lower_precision`, calls that round more coarsely are included. The weights
        keep their dtype unless `weights` names a confirmed change of them, such as "int8", which is then the only one.
        """
        if self._faster is None:
            raise UsageError("faster() needs advice on an nn.Module, as in benchmark.advise(module, args=(x,))")
        return self._faster(lower_precision, weights)


@_with_options_of(Advise)
def advise(
    *calls: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None, progress: bool = False, **settings: Any
) -> Advice:
    """Find faster ways to get the same result, as `opperf advise` does.

    It takes what `run` takes, or the path of a dump or a training script. For a module,
    the result's `faster()` gives a faster one.
    """
    if not (len(calls) == 1 and is_of_torch(calls[0], "nn.Module")):
        return Advice._from_result(_command(Advise, calls, args, kwargs, settings, progress=progress).perform())
    objects = _new_objects()
    given = GivenModel(calls[0], as_arguments(args), dict(kwargs or {}))
    name = objects.model(*given)
    command = Advise.read(objects.on_their_device(settings), calls=(name,), objects=objects, progress=progress)
    advice = Advice._from_result(command.perform())

    def faster(lower_precision: bool, weights: str | None) -> Any:
        from benchmark.commands.advise.worker.faster import edited_given

        if weights is not None:
            if weights not in command.confirmed_weights:
                confirmed = ", ".join(map(repr, command.confirmed_weights)) or "none"
                raise UsageError(
                    f"weights={weights!r} was not confirmed to be faster here; those that were: {confirmed}"
                )
            return edited_given(given, Edits(weights=weights), command.requested_settings[0].dtype)
        if lower_precision not in command.edits:
            warnings.warn("no change of the module was confirmed, so this is a plain copy", stacklevel=3)
        return edited_given(given, command.edits.get(lower_precision, Edits()), command.requested_settings[0].dtype)

    advice._faster = faster
    return advice


@_with_options_of(Compare)
def compare(base: StrPath | Results, new: StrPath | Results, **options: Any) -> Results:
    """Compare two results, saved or in memory, as `opperf compare` does."""
    return Results._from_result(Compare.read(options, base=base, new=new).perform())


@_with_options_of(History)
def history(*runs: StrPath | Results | Sequence[StrPath | Results], **options: Any) -> Results:
    """Find the steps in a series of results, saved or in memory, as `opperf history` does."""
    files: list[StrPath | Results] = []
    for given in runs:
        if isinstance(given, str | os.PathLike | Results):
            files.append(given)
        else:
            files += given
    return Results._from_result(History.read(options, files=files).perform())


@_with_options_of(Bisect)
def bisect(*calls: str, progress: bool = False, **settings: Any) -> Results:
    """Find the commit or environment that changed a call, as `opperf bisect` does.

    The answer is the result's `header["commit"]`, which is None if the search found none.
    """
    if not all(isinstance(call, str) for call in calls):
        raise UsageError("bisect takes a call's text and load=FILE, since a function is the same in every revision")
    return Results._from_result(_command(Bisect, calls, None, None, settings, progress=progress).perform())


@_with_options_of(Doctor)
def doctor(*, progress: bool = False, **options: Any) -> Results:
    """Say whether this machine can be measured, as `opperf doctor` does."""
    return Results._from_result(Doctor.read(options, progress=progress).perform())


@_with_options_of(Model)
def model(
    name: Any, *, args: Any = None, kwargs: Mapping[str, Any] | None = None, progress: bool = False, **settings: Any
) -> Results:
    """Measure where a model's time goes, or what `rewrite` is worth, as `opperf model` does.

    `name` is what the command takes, or a module or function that gets `args` and `kwargs`.
    """
    objects = _new_objects()
    if callable(name):
        name = objects.model(name, as_arguments(args), kwargs or {})
    elif args is not None or kwargs:
        raise UsageError(f"{name} brings its own inputs; args and kwargs go with a module")
    return Results._from_result(
        Model.read(objects.on_their_device(settings), model=str(name), objects=objects, progress=progress).perform()
    )


@_with_options_of(Parse)
def parse(source: Any, *, progress: Callable[[int, int | None], None] | None = None, **options: Any) -> Results:
    """Sum up what each operator in a profiler dump cost, forward and backward, as `opperf parse` does.

    `source` is a path (`-` for standard input), a dump's text or bytes, an open file, or a `torch.profiler.profile`
    that has stopped. `progress` is called with the bytes read and the size of the file. What was lost is raised as a
    warning, and kept in `result.header["warnings"]`.
    """
    command = Parse.read(options, dump=source, progress=progress)
    result = command.perform()
    for warning in result.warnings:
        warnings.warn(f"{command.source}: {warning}", DumpWarning, stacklevel=2)
    return Results._from_result(result)


def load(path: StrPath, *more: StrPath) -> Results:
    """Open a saved result, as `opperf report` does. Several files are merged."""
    return Results._from_result(Report(files=(path, *more)).execute())
