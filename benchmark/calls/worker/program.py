"""Compiles a call into the Python loop that a person would write to time it.

Everything but the call itself is prepared in advance, so the loop adds next to nothing. `softmax(T([8]) * 2, 0)`
becomes

    for a0, in frames:
        f0((a0 * a1), a2)

where `f0`, `a1` and `a2` are globals of the loop, and each frame holds an input.

The source holds only generated names, Python's operators, keywords that `Call` has checked and members that `members`
lists. Nothing else of a call's text enters it.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.calls.forms import OPERATORS, CallForm
from benchmark.calls.tree import Call, Index, Named, Symbol, children, holds, with_children
from benchmark.calls.worker import members, operators
from benchmark.calls.worker.inputs import constant

Frame = tuple[Any, ...]  # the arguments of one call
Clock = Callable[[], float]
# Takes frames, a clock and a function that waits for the device, and returns the time for one call on each frame.
Loop = Callable[[Iterable[Frame], Clock, Callable[[], None] | None], float]

_SOURCE = """
def function({parameters}):
    return {expression}

def loop(frames, clock, wait):
    start = clock()
    for {target} in frames:
        {expression}
    if wait is not None:
        wait()
    return clock() - start
"""


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<opperf>", "exec")


def define(expression: str, parameters: Sequence[str], names: dict[str, Any]) -> tuple[Callable[..., Any], Loop]:
    """Compile an expression twice: as a function of `parameters`, and as a timed loop over frames of them.

    `names` holds the other names that the expression uses.
    """
    joined = "".join(f"{name}, " for name in parameters)
    source = _SOURCE.format(parameters=joined, target=joined or "_", expression=expression)
    scope = {"__name__": __name__, **names}
    exec(_compiled(source), scope)
    # Code of their own: Python's inline caches and torch.compile's both live on the code object.
    for name in ("function", "loop"):
        scope[name].__code__ = scope[name].__code__.replace()
    return scope["function"], scope["loop"]


def calling(function: Callable[..., Any], count: int) -> Loop:
    """Return the timed loop that calls `function` with the `count` items of each frame."""
    parameters = [f"a{number}" for number in range(count)]
    return define(f"f({', '.join(parameters)})", parameters, {"f": function})[1]


@dataclass(frozen=True)
class Input:
    """A node that stands for an input tensor, by its number."""

    number: int


@dataclass(frozen=True, eq=False, repr=False)
class Ready:
    """A node for what was made outside the timing and is no input: a module, a number, a quantized tensor."""

    value: Any

    def __repr__(self) -> str:
        return repr(self.value) if isinstance(self.value, int | float) else f"Ready({id(self.value)})"


class Program:
    """The timed parts of one case's calls, compiled into one `function` and one `loop`.

    A frame holds the arguments that have inputs in them, and those that differ between the calls of a rotation. All
    other arguments are built once.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        writers = [_Writer(call) for call in calls]
        first = writers[0]
        if any((other.expression, other.functions) != (first.expression, first.functions) for other in writers):
            raise UsageError("rotating calls may differ only in shapes and values")
        self._arguments = [writer.arguments for writer in writers]
        self._varying = [
            number
            for number, node in enumerate(first.arguments)
            if holds(node, Input) or any(repr(other.arguments[number]) != repr(node) for other in writers[1:])
        ]
        names = {f"f{number}": function for number, function in enumerate(first.functions)}
        for number, node in enumerate(first.arguments):
            if number not in self._varying:
                names[f"a{number}"] = value_of(node, ())
        self.source = first.expression, [f"a{number}" for number in self._varying], names
        self.function, self.loop = define(*self.source)

    def frame(self, turn: int, tensors: Sequence[Any]) -> Frame:
        """Return the frame of call number `turn`, whose inputs are `tensors`."""
        return tuple(value_of(self._arguments[turn][number], tensors) for number in self._varying)


def value_of(node: Any, tensors: Sequence[Any]) -> Any:
    """Return the Python object for a node that holds no call, with `tensors` as its inputs."""
    if isinstance(node, Input):
        return tensors[node.number]
    if isinstance(node, Ready):
        return node.value
    if isinstance(node, Index):
        return value_of(node.key, tensors)
    if isinstance(node, Symbol):
        return constant(node)
    return with_children(node, [value_of(child, tensors) for child in children(node)])


def _update_item(target: Any, key: Any, value: Any, update: Callable[[Any, Any], Any]) -> None:
    """Do what `target[key] += value` does, as an expression and with any in-place operator."""
    target[key] = update(target[key], value)


class _Writer:
    """Writes one call's expression, and collects the functions and the prebuilt arguments that it names."""

    def __init__(self, call: Call) -> None:
        self.functions: list[Callable[..., Any]] = []
        self.arguments: list[Any] = []
        self._names: dict[str | Input, str] = {}
        self._counter = itertools.count()
        self.expression = self._write(call)

    def _write(self, node: Any) -> str:
        """Return the source of a node. One that holds no call becomes a prebuilt argument."""
        key: str | Input = ""  # under which a node that may occur again is remembered
        if isinstance(node, Named):
            key = node.name
        elif isinstance(node, Input):
            key = node
        if key in self._names:
            return self._names[key]
        if not holds(node, Call):
            self.arguments.append(node)
            name = f"a{len(self.arguments) - 1}"
            if key:
                self._names[key] = name
            return name
        parts = [self._write(child) for child in children(node)]
        if isinstance(node, Named):
            self._names[node.name] = name = f"v{next(self._counter)}"
            return f"({name} := {parts[0]})"
        if isinstance(node, Index):
            return parts[0]
        if isinstance(node, Call):
            return self._write_call(node, parts)
        items = "".join(f"{part}, " for part in parts)
        if isinstance(node, list):
            return f"[{items}]"
        if isinstance(node, slice):
            return f"slice({items})"
        return f"({items})"

    def _name_function(self, function: Any) -> str:
        """Collect a function, and return the name by which the source calls it."""
        self.functions.append(function)
        return f"f{len(self.functions) - 1}"

    def _write_call(self, call: Call, parts: list[str]) -> str:
        """Return the source of a call, given that of each of its arguments."""
        keywords = [f"{key}={part}" for key, part in zip(call.kwargs, parts[len(call.args) :], strict=True)]
        parts = parts[: len(call.args)] + keywords
        match call.form:
            case CallForm.STATEMENTS:
                return f"({', '.join(parts)},)[-1]" if len(parts) > 1 else parts[0]
            case CallForm.OPERATOR:
                return f"({' '.join([*parts[:-1], OPERATORS[call.op].sign, parts[-1]])})"
            case CallForm.ATTRIBUTE:
                return f"{parts[0]}.{members.checked(call)}"
            case CallForm.METHOD:
                return f"{parts[0]}.{members.checked(call)}({', '.join(parts[1:])})"
            case CallForm.APPLICATION:
                assert isinstance(call.args[0], Ready)
                return f"{parts[0]}({', '.join(parts[1:])})"
            case CallForm.UPDATE:
                update = self._name_function(OPERATORS[call.op.removesuffix("_")].in_place)
                if len(parts) == 2:
                    return f"{update}({', '.join(parts)})"
                return f"{self._name_function(_update_item)}({', '.join(parts)}, {update})"
        # Brackets mean Python's getitem or setitem, whatever a user has registered under those names.
        function = operators.resolve(call.op) if call.form is CallForm.FUNCTION else getattr(operator, call.op)
        if function is operator.getitem and len(call.args) == len(parts) == 2:
            return f"{parts[0]}[{parts[1]}]"
        return f"{self._name_function(function)}({', '.join(parts)})"
