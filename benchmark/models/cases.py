"""A whole model as a case. One is made only from the command line or the API: a file of cases holds calls."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmark.base import publishing
from benchmark.base.errors import UsageError
from benchmark.calls.cases import Case, Variables, combinations
from benchmark.calls.tree import Call, Symbol

# `mine.NAME`, but not an operator of torch's whose arguments were forgotten.
_FUNCTION = re.compile(r"(?!(?:aten|torch|Tensor|nn|F|linalg|fft|special|sparse|masked|signal|nested)\.)\w+(?:\.\w+)+")

# The labels that a worker leaves in the profile of a training step, around an optimizer's step and around its closure.
OPTIMIZER_LABEL = "Optimizer.step#opperf"
CLOSURE_LABEL = "opperf closure"
BACKWARD_LABEL = "opperf backward"  # around a call of `backward`
WORK_LABEL = "opperf work "  # and a number, inside an operator: an index into `StepTrace.works`
HUB_TASKS = ("body", "loss", "prefill", "decode", "generate")  # the values of an hf: model's variable `task`


@dataclass(frozen=True)
class ModelCase(Case):
    """A model, with values for the variables of the function that builds it."""

    calls: tuple[Call, ...] = ()
    category: str | None = "model"
    name: str = ""  # mine.NAME, FILE.pt2 or hf:ORG/NAME
    fixed: tuple[tuple[str, Any], ...] = ()  # variables with one value, from --sweep
    rotated: tuple[tuple[str, tuple[Any, ...]], ...] = ()  # variables whose value changes with each call, from --rotate

    @property
    def turns(self) -> list[dict[str, Any]]:
        """The values of all variables, for each turn of the rotation."""
        return [dict(self.fixed) | turn for turn in combinations(dict(self.rotated))]

    @property
    def _hub_folder(self) -> str | None:
        """The path in a name such as hf:/data/bert or hf:~/bert. None for a name on the hub."""
        source = self.name.removeprefix("hf:")
        return source if not source or source.startswith(("/", "~")) else None

    @property
    def short_name(self) -> str:
        """The model's name, with any path in it made fit to publish."""
        if not self.name.startswith("hf:"):
            return publishing.public_path(self.name)
        return self.name if self._hub_folder is None else f"hf:{publishing.public_path(self._hub_folder)}"

    @property
    def word(self) -> str:
        """The argument that names the model on the command line."""
        if not self.name.startswith("hf:"):
            return publishing.runnable_path(self.name)
        return self.name if self._hub_folder is None else publishing.runnable_path(self._hub_folder, "hf:")

    @property
    def text(self) -> str:
        """The label of its rows, such as "mine.net [batch=8, length=64|128]"."""
        settings = [f"{name}={value!r}" for name, value in self.fixed]
        settings += [f"{name}={'|'.join(map(repr, values))}" for name, values in self.rotated]
        return self.short_name + (f" [{', '.join(settings)}]" if settings else "")

    @property
    def flags(self) -> list[str]:
        """The options that give the variables these values on the command line."""
        pairs = [("--sweep", f"{name}={value!r}") for name, value in self.fixed]
        pairs += [("--rotate", f"{name}={','.join(map(repr, values))}") for name, values in self.rotated]
        return [word for pair in pairs for word in pair]


@dataclass(frozen=True)
class RewriteCase(ModelCase):
    """A model's exported graph, or the operators in it that one rewrite pass touches, before or after rewriting."""

    rewrites: tuple[str, ...] = ()  # the names of the rewrite passes, in their order
    part: str | None = None  # the name of one rewrite pass; None: the whole model
    is_rewritten: bool = False

    @property
    def text(self) -> str:
        return f"{self.part}: its operators in {super().text}" if self.part else super().text


@dataclass(frozen=True)
class ScriptCase(ModelCase):
    """A training script with its command line. `name` is its path."""

    arguments: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return publishing.shell_line([self.short_name, *self.arguments])


class GivenModel(NamedTuple):
    """A module or function and its arguments, as a Python program hands them to the API."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_script(text: str) -> bool:
    """Return whether an argument of the command line names a Python script."""
    return text.endswith(".py")


def is_model(text: str) -> bool:
    """Return whether an argument of the command line names a model, and not a call."""
    return text.startswith("hf:") or text.endswith(".pt2") or _FUNCTION.fullmatch(text) is not None


def plain_values(variables: Variables) -> dict[str, list[Any]]:
    """Return the variables with each symbol as its text, so that a model's function gets `bf16` as "bf16"."""
    return {
        name: [value.name if isinstance(value, Symbol) else value for value in values]
        for name, values in variables.items()
    }


def model_cases(names: Sequence[str], sweep: Variables, rotate: Variables, repeat: bool = True) -> list[ModelCase]:
    """Return one case for each model and each combination of the swept values."""
    if both := [name for name in sweep if name in rotate]:
        raise UsageError(f"{both[0]!r} cannot be both swept and rotated")
    rotated = tuple((name, tuple(values)) for name, values in sorted(plain_values(rotate).items()))
    if not repeat and all(len(values) < 2 for _, values in rotated):
        raise UsageError("--no-repeat needs --rotate with at least two values")
    return [
        ModelCase(
            repeat=repeat,
            op=ModelCase(name=name).short_name,
            swept=tuple(fixed.items()),
            name=name,
            fixed=tuple(sorted(fixed.items())),
            rotated=rotated,
        )
        for name in names
        for fixed in combinations(plain_values(sweep))
    ]
