"""The options of `verify`, and the checks that they go together."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from benchmark.base.errors import UsageError, one_line
from benchmark.base.options import changed, choice, listed, names, option, texts
from benchmark.base.vocabulary import CheckName
from benchmark.calls.cases import Case, Variables, cases_of
from benchmark.calls.parser import Lets
from benchmark.commands.shared.options import CompileOptions, PassOptions, SweepOptions
from benchmark.commands.shared.selecting import CaseOptions, CatalogueOptions
from benchmark.commands.shared.sides import Changes, Variant, side_option
from benchmark.commands.verify import files
from benchmark.models.cases import is_model, model_cases


def _checks_option(help: str) -> Any:
    """Return the field of an option that takes names of checks."""

    def read(what: str, given: Any) -> tuple[CheckName, ...]:
        return tuple(CheckName(choice("check", name.lower(), [*CheckName])) for name in names(what, given))

    return option((), help, "CHECK,...", read, repeatable=True)


def _read_constants(what: str, given: Any) -> dict[str, Any]:
    """Return the constants of `--set`, given as a mapping or as words of the form NAME=VALUE."""
    if isinstance(given, Mapping):
        return dict(given)
    constants = {}
    for item in listed(given):
        name, _, text = (part.strip() for part in item.partition("="))
        try:
            constants[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            raise UsageError(f"cannot read {one_line(item, 80)!r}; write NAME=VALUE, such as batch_size=16") from None
    return constants


class VerifyOptions(CompileOptions, PassOptions, CatalogueOptions):
    """What to verify, and by which checks. Without calls, models or files, it is the catalogue's operators."""

    heading = "what to measure"
    without = ("cache", "allocator", "inputs", "grad_mode")
    setting_help: ClassVar[Mapping[str, str]] = {
        "dtype": "Use this dtype for tensors that name none. The check dtypes tries any after the first.",
        "backend": "Run the candidates on this backend. A single call, or the catalogue, is compared with eager.",
    }

    calls: tuple[str, ...] = option(
        (),
        "Give the reference first, and then the candidates: calls, models, or KernelBench's files or folders.",
        "CALL",
        texts,
        positional="*",
    )
    let: Lets = changed(CaseOptions, "let")
    sweep: Variables | None = changed(SweepOptions, "sweep")
    set: Mapping[str, Any] | None = option(
        None,
        "Change a constant of a KernelBench problem's file, as in batch_size=16.",
        "NAME=VALUE",
        _read_constants,
        repeatable=True,
    )
    a: Changes = side_option("the reference")
    b: Changes = side_option("the candidates")
    skip: tuple[CheckName, ...] = _checks_option(f"Leave these checks out. The checks are {', '.join(CheckName)}.")
    only: tuple[CheckName, ...] = _checks_option("Make only these checks, beside outputs and coverage.")
    time: bool = option(True, "Do not time the candidates that pass.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reference_variant = Variant.read(self.a, self.launch)
        self.candidate_variant = Variant.read(self.b, self.launch)
        self.candidate_variant.tell_secrets_from(self.reference_variant)
        self.has_files = any(map(files.is_file_or_folder, self.calls))
        self.has_models = not self.has_files and self._names_models()
        self.backends = list(dict.fromkeys(settings.backend for settings in self.requested_settings))
        self.dtypes = list(dict.fromkeys(settings.dtype for settings in self.requested_settings))
        self._refuse_conflicts()
        self.file_pairs = files.pair_with_problems(self.calls[0], self.calls[1:]) if self.has_files else []
        self.given_cases = self._read_cases()
        if any(len(case.calls) > 1 for case in self.given_cases):
            raise UsageError("verify takes single calls, and varies their shapes itself; give each call one shape")
        self.wanted_checks = self._choose_checks()

    def _names_models(self) -> bool:
        """Return whether the words name models. Raises UsageError if only some of them do."""
        are_models = [is_model(text) and text.partition(".")[0] not in dict(self.let) for text in self.calls]
        if any(are_models) and not all(are_models):
            raise UsageError("give models or calls, not both; a call has its arguments, as in mine.swish(T([64]))")
        return any(are_models)

    def _refuse_conflicts(self) -> None:
        """Raise UsageError if the options do not go together, or leave nothing to compare."""
        variants = (self.reference_variant, self.candidate_variant)
        is_eager = self.backends == ["eager"]
        if any(variant.repeat is False for variant in variants):
            raise UsageError("verify takes single calls, so no-repeat means nothing to it; leave it out")
        if len({replace(settings, backend="", dtype="") for settings in self.requested_settings}) > 1:
            raise UsageError("verify takes one value for each setting, except for --dtype and --backend")
        if self.has_files and not all(map(files.is_file_or_folder, self.calls)):
            raise UsageError("give calls or files, not both; to use a file's functions in calls, pass it with --load")
        if self.has_files and (self.let or self.sweep or not is_eager):
            raise UsageError(
                "a problem's file brings its own inputs and code, so --let, --sweep and --backend do not apply;"
                " change its sizes with --set NAME=VALUE"
            )
        if self.set and not self.has_files:
            raise UsageError("--set changes a problem's file; for calls, write --sweep n=64,256")
        if self.calls and (self.category or self.op):
            raise UsageError("give calls, or narrow the catalogue with --category and --op, not both")
        if len(self.calls) < 2 and is_eager and not any(variant.words for variant in variants):
            raise UsageError(
                "give a reference and a candidate, or say how the candidate differs, as in --backend inductor or"
                " --b autocast=bf16"
            )

    def _read_cases(self) -> list[Case]:
        """Return the cases of the calls or models: all of the reference's sweep, and then each candidate's."""
        if self.has_files:
            return []
        if self.has_models:
            return [*model_cases(self.calls, self.sweep or {}, {})]
        return cases_of(self.calls, self.sweep or {}, {}, together=True, lets=self.let)

    def _choose_checks(self) -> list[CheckName]:
        """Return the checks that the options ask for."""
        left_out = [*self.skip]
        if not self.time:
            left_out.append(CheckName.SPEED)
        if "backward" not in self.passes:
            left_out.append(CheckName.GRADIENTS)
        chosen = [*self.only, CheckName.COVERAGE] if self.only else [*CheckName]
        return [name for name in chosen if name not in left_out]

    @property
    def runs_own_modules(self) -> bool:
        """True if workers stand for this program, which they do only if both sides start in the same way."""
        return self.reference_variant.launch == self.candidate_variant.launch
