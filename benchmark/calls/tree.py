"""A call as a tree, ways to walk and change it, and its canonical text.

A node is a `Call`, a `T`, a `Named`, a `Symbol`, an `Index`, a literal, or a list, tuple or slice of nodes. For
example, `relu(T([4])) * 2` is

    Call("mul", (Call("relu", (T([4]),)), 2), form=CallForm.OPERATOR)

Texts that differ only in spaces, the order of keywords or the names of dtypes give the same canonical text. That text
is a row's label, and reads back as the same tree.
"""

from __future__ import annotations

import keyword
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchmark.base.dtypes import find_dtype
from benchmark.base.errors import UsageError, one_line
from benchmark.calls.forms import ATOM, COMPARING, OPERATORS, RAISING, SIGNING, CallForm
from benchmark.calls.tensor_spec import SPARSE_LAYOUTS, T

# Constants of torch that are not dtypes, by their attribute's name.
TORCH_CONSTANTS = (
    *("contiguous_format", "preserve_format", "channels_last", "channels_last_3d", "strided"),
    *("qint8", "quint8", "qint32", "quint4x2", "per_tensor_affine", "per_channel_affine", "jagged"),
    *SPARSE_LAYOUTS,
)
# The members of the enumerations in `torch.nn.functional` that describe the scales of `scaled_mm`.
SCALING_CONSTANTS = (
    *(f"ScalingType.{name}Wise" for name in ("Tensor", "Row")),
    *(f"ScalingType.BlockWise{block}" for block in ("1x16", "1x32", "1x128", "128x128")),
    *("SwizzleType.NO_SWIZZLE", "SwizzleType.SWIZZLE_32_4_4"),
)
# Without `dtype=`, torch gives these factories a dtype that follows their numbers: `arange(8)` is int64.
_FACTORIES_TYPED_BY_NUMBERS = ("arange", "full", "randint")
# Sets the name of Python's `int` or `max` apart from torch's. A call's text leaves it out, since the arguments tell.
PYTHON_PREFIX = "python:"


@dataclass(frozen=True)
class Symbol:
    """An argument that is a named constant of torch: a dtype, a layout, a memory format or a class of `nn`."""

    name: str

    def __repr__(self) -> str:
        return self.name


# Stands for the run's dtype, as in `arange(8, dtype=get_default_dtype())`. A worker puts the real one in its place.
RUN_DTYPE = Symbol("get_default_dtype()")


@dataclass(frozen=True)
class Named:
    """A value with a name, from `x := value` or `x = value`. Every use of the name holds the same `Named`, and stands
    for one tensor.
    """

    name: str
    value: Any


class Let(Named):
    """A named value that is made outside the timing, from `--let x=value` or `with x=value`."""


@dataclass(frozen=True)
class Index:
    """What stands between the brackets of a subscript. As an argument of its own it is written `s[...]`."""

    key: Any


@dataclass(frozen=True, repr=False, eq=False)
class Call:
    """An operator applied to its arguments. `str(call)` is the canonical text, and calls with equal texts are equal."""

    op: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    form: CallForm = CallForm.FUNCTION
    lets: tuple[Let, ...] = ()  # of a whole case, in the order in which they are made

    def __post_init__(self) -> None:
        for name in self.kwargs:
            if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
                raise UsageError(f"{self.op}: {name!r} cannot be the name of a keyword argument")
        vars(self).update(args=tuple(self.args), kwargs=dict(sorted(self.kwargs.items())))

    def __repr__(self) -> str:
        seen: set[str] = set()
        lets = []
        for let in self.lets:
            lets.append(f"{let.name}={_text(let.value, seen)}")
            seen.add(let.name)
        if lets:
            return f"{_text(self, seen)} with {', '.join(lets)}"
        if self.form is CallForm.OPERATOR and self.op == "bitwise_or":
            return f"({_text(self, seen)})"  # without parentheses, `parse_call` may refuse it as an old rotation
        return _text(self, seen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def arguments(self) -> list[tuple[int | str, Any]]:
        """Return each argument with its position or keyword."""
        return [*enumerate(self.args), *self.kwargs.items()]


def symbol(name: object) -> Symbol | None:
    """Return the `Symbol` of a dtype, layout or memory format, given by name or as torch's object, or else None."""
    if dtype := find_dtype(name):
        return Symbol(dtype.short)
    text = str(name).removeprefix("torch.")
    if (member := text.removeprefix("nn.functional.").removeprefix("F.")) in SCALING_CONSTANTS:
        return Symbol(member)
    return Symbol(text) if text in TORCH_CONSTANTS else None


def children(node: Any) -> list[Any]:
    """Return the nodes directly below this one. A call's are its lets, its arguments and its keywords' values."""
    if isinstance(node, Call):
        return [*node.lets, *node.args, *node.kwargs.values()]
    if isinstance(node, Named):
        return [node.value]
    if isinstance(node, Index):
        return [node.key]
    if isinstance(node, slice):
        return [node.start, node.stop, node.step]
    return list(node) if isinstance(node, list | tuple) else []


def with_children(node: Any, parts: Sequence[Any]) -> Any:
    """Return a copy of the node that has `parts` in the place of its `children`."""
    if isinstance(node, Call):
        args_start = len(node.lets)
        args_end = args_start + len(node.args)
        keywords = dict(zip(node.kwargs, parts[args_end:], strict=True))
        lets = tuple(part for part in parts[:args_start] if isinstance(part, Let))
        return Call(node.op, tuple(parts[args_start:args_end]), keywords, node.form, lets)
    if isinstance(node, Named):
        return replace(node, value=parts[0])
    if isinstance(node, Index | slice):
        return type(node)(*parts)
    if isinstance(node, list):
        return list(parts)
    if isinstance(node, tuple):
        return tuple(parts)
    return node


def walk(node: Any, seen: set[str] | None = None) -> Iterator[Any]:
    """Yield every node, the lets first and the rest in the order of the text. A named value is yielded once."""
    seen = set() if seen is None else seen
    if isinstance(node, Named):
        if node.name in seen:
            return
        seen.add(node.name)
    yield node
    for child in children(node):
        yield from walk(child, seen)


def holds(node: Any, kind: Any) -> bool:
    """Return whether the node, or any node below it, is an instance of `kind`."""
    return any(isinstance(item, kind) for item in walk(node))


def has_only_functions(call: Call) -> bool:
    """Return whether the call is written with functions alone: no operator sign, method, statement or let."""
    return not call.lets and all(node.form is CallForm.FUNCTION for node in walk(call) if isinstance(node, Call))


def is_integer_factory(node: Any) -> bool:
    """Return whether the node is `arange`, `full` or `randint` with no float among its arguments and no `dtype`."""
    if not (isinstance(node, Call) and node.form is CallForm.FUNCTION and node.op in _FACTORIES_TYPED_BY_NUMBERS):
        return False
    return "dtype" not in node.kwargs and not any(isinstance(child, float) for child in children(node))


def tensors_of(node: Any) -> list[T]:
    """Return the inputs. A tensor's place in this list is its number everywhere else."""
    return [item for item in walk(node) if isinstance(item, T)]


def rebuild(node: Any, change: Callable[[Any], Any], named: dict[str, Any] | None = None) -> Any:
    """Return a copy in which `change` has replaced each node, children first. Tensors come in `tensors_of` order."""
    named = {} if named is None else named
    if isinstance(node, Named) and node.name in named:
        return named[node.name]
    changed = change(with_children(node, [rebuild(child, change, named) for child in children(node)]))
    if isinstance(node, Named):
        named[node.name] = changed
    return changed


def with_tensors(call: Call, tensors: list[T]) -> Call:
    """Return the call with `tensors` in the place of its inputs, in `tensors_of` order."""
    remaining = iter(tensors)
    return rebuild(call, lambda node: next(remaining) if isinstance(node, T) else node)


def value_text(node: Any) -> str:
    """Return the canonical text of any node, such as one argument."""
    return _text(node, set())


def rotation_text(calls: Sequence[Call]) -> str:
    """Return the label of calls that take turns inside one timing."""
    return " || ".join(map(str, calls))


def _text(node: Any, seen: set[str], bare: bool = True) -> str:
    """Write a node as canonical text.

    `seen` holds the names that the text has defined so far, and gains those that this node defines. `bare` is false
    where Python wants parentheses around `:=`.
    """
    if isinstance(node, Call):
        return _call_text(node, seen)
    if isinstance(node, Named):
        if node.name in seen:
            return node.name
        seen.add(node.name)
        binding = f"{node.name} := {_text(node.value, seen)}"
        return binding if bare else f"({binding})"
    if isinstance(node, Index):
        return f"s{_key_text(node, seen)}"
    if isinstance(node, list):
        return f"[{', '.join(_text(item, seen) for item in node)}]"
    if isinstance(node, tuple):
        return f"({_items_text(node, seen)})"
    if isinstance(node, slice):
        start, stop, step = ("" if end is None else _text(end, seen, bare=False) for end in children(node))
        return f"{start}:{stop}" + (f":{step}" if step else "")
    return _literal_text(node)


def _call_text(call: Call, seen: set[str]) -> str:
    """Write a call in its form, without its lets."""
    if call.form is CallForm.FUNCTION:
        return call.op.removeprefix(PYTHON_PREFIX) + _arguments_text(call.args, call.kwargs, seen)
    if call.form is CallForm.STATEMENTS:
        return "; ".join(_statement_text(statement, seen) for statement in call.args)
    if call.form is CallForm.OPERATOR:
        return _operation_text(call, seen)
    target = _operand_text(call.args[0], ATOM, seen)
    rest = call.args[1:]
    if call.form is CallForm.ATTRIBUTE:
        return f"{target}.{call.op}"
    if call.form is CallForm.METHOD:
        return f"{target}.{call.op}{_arguments_text(rest, call.kwargs, seen)}"
    if call.form is CallForm.APPLICATION:
        return target + _arguments_text(rest, call.kwargs, seen)
    if call.form is CallForm.SUBSCRIPT:
        return target + _key_text(rest[0], seen)
    if len(rest) == 2:  # a[b] = c or a[b] += c
        target += _key_text(rest[0], seen)
    sign = OPERATORS[call.op.removesuffix("_")].sign if call.form is CallForm.UPDATE else ""
    return f"{target} {sign}= {_text(rest[-1], seen, bare=False)}"


def _statement_text(node: Any, seen: set[str]) -> str:
    """Write one of several statements. A named value becomes `name = value`."""
    if not isinstance(node, Named):
        return _text(node, seen)
    seen.add(node.name)
    return f"{node.name} = {_text(node.value, seen, bare=False)}"


def _operation_text(call: Call, seen: set[str]) -> str:
    """Write `-a` or `a + b`, with only the parentheses that Python needs."""
    sign, precedence, *_ = OPERATORS[call.op]
    if len(call.args) == 1:
        return sign + _operand_text(call.args[0], precedence, seen)
    least_left = precedence + 1 if precedence in (COMPARING, RAISING) else precedence
    least_right = SIGNING if precedence == RAISING else precedence + 1  # Python reads `a ** -b` without parentheses
    return f"{_operand_text(call.args[0], least_left, seen)} {sign} {_operand_text(call.args[1], least_right, seen)}"


def _operand_text(node: Any, least_precedence: int, seen: set[str]) -> str:
    """Write an operand, in parentheses if it binds less tightly than `least_precedence`."""
    text = _text(node, seen, bare=False)
    if isinstance(node, Call) and node.form is CallForm.OPERATOR:
        precedence = OPERATORS[node.op].precedence
    elif text.startswith("-"):
        precedence = SIGNING
    else:
        precedence = ATOM
    return text if precedence >= least_precedence else f"({text})"


def _arguments_text(positional: Iterable[Any], keywords: Mapping[str, Any], seen: set[str]) -> str:
    """Write a list of arguments with its parentheses."""
    parts = [_text(value, seen) for value in positional]
    parts += [f"{name}={_text(value, seen, bare=False)}" for name, value in keywords.items()]
    return f"({', '.join(parts)})"


def _key_text(index: Index, seen: set[str]) -> str:
    """Write a subscript with its brackets, such as `[:, 0]`."""
    if isinstance(index.key, tuple) and index.key:
        return f"[{_items_text(index.key, seen)}]"
    return f"[{_text(index.key, seen, bare=False)}]"


def _items_text(items: tuple[Any, ...], seen: set[str]) -> str:
    """Write a tuple without its parentheses."""
    text = ", ".join(_text(item, seen, bare=False) for item in items)
    return f"{text}," if len(items) == 1 else text


def _literal_text(value: Any) -> str:
    """Write a node that has no children. Raise `UsageError` for an object that the language cannot express."""
    if value is Ellipsis:
        return "..."
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, complex) and math.isfinite(abs(value)):
        # A zero's sign does not survive reading, so it is the one that Python gives `-1j`.
        return repr(complex(value.real or math.copysign(0, value.imag + 0.0), value.imag + 0.0))
    if value is None or isinstance(value, T | Symbol | int | str):
        return repr(value)
    raise UsageError(f"{one_line(repr(value), 60)} cannot be an argument of a call; use a literal or T(...)")
