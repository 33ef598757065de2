"""A call as data, and its canonical text."""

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
# Without `dtype=`, torch gives these factories a dtype that follows their numbers: `arange(8)` is int64.
_FACTORIES_TYPED_BY_NUMBERS = ("arange", "full", "randint")


@dataclass(frozen=True)
class Symbol:
    """A dtype, layout, memory format or class of `nn` as an argument."""

    name: str

    def __repr__(self) -> str:
        return self.name


# Stands for the run's dtype, as in `arange(8, dtype=get_default_dtype())`. A worker puts the real one in its place.
RUN_DTYPE = Symbol("get_default_dtype()")


@dataclass(frozen=True)
class Named:
    """`x := value`. Every use of the name holds the same `Named`, and stands for one tensor."""

    name: str
    value: Any


class Let(Named):
    """`with x=value`: a name for what is made outside the timing."""


@dataclass(frozen=True)
class Index:
    """`s[...]`: what stands between the brackets of an indexing expression."""

    key: Any


@dataclass(frozen=True, repr=False, eq=False)
class Call:
    """An operator and its arguments. `str(call)` is the canonical text."""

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
        is_like_rotation = (self.form, self.op) == (CallForm.OPERATOR, "bitwise_or")
        return f"({_text(self, seen)})" if is_like_rotation else _text(self, seen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def arguments(self) -> list[tuple[int | str, Any]]:
        """Each argument with its position or keyword."""
        return [*enumerate(self.args), *self.kwargs.items()]


def symbol(name: object) -> Symbol | None:
    """The literal for a dtype, layout or memory format, given by name or as torch's object."""
    if dtype := find_dtype(name):
        return Symbol(dtype.short)
    text = str(name).removeprefix("torch.")
    return Symbol(text) if text in TORCH_CONSTANTS else None


def children(node: Any) -> list[Any]:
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
    if isinstance(node, Call):
        first, last = len(node.lets), len(node.lets) + len(node.args)
        keywords = dict(zip(node.kwargs, parts[last:], strict=True))
        lets = tuple(part for part in parts[:first] if isinstance(part, Let))
        return Call(node.op, tuple(parts[first:last]), keywords, node.form, lets)
    if isinstance(node, Named):
        return replace(node, value=parts[0])
    if isinstance(node, Index | slice):
        return type(node)(*parts)
    return list(parts) if isinstance(node, list) else tuple(parts) if isinstance(node, tuple) else node


def walk(node: Any, seen: set[str] | None = None) -> Iterator[Any]:
    """Every node, the lets first and the rest in the order of the text. What has a name is visited once."""
    seen = set() if seen is None else seen
    if isinstance(node, Named):
        if node.name in seen:
            return
        seen.add(node.name)
    yield node
    for child in children(node):
        yield from walk(child, seen)


def holds(node: Any, kind: Any) -> bool:
    return any(isinstance(item, kind) for item in walk(node))


def has_only_functions(call: Call) -> bool:
    """It is spelt with functions alone."""
    return not call.lets and all(node.form is CallForm.FUNCTION for node in walk(call) if isinstance(node, Call))


def is_integer_factory(node: Any) -> bool:
    """Return whether the node is `arange`, `full` or `randint` with no float among its arguments and no `dtype`."""
    if not (isinstance(node, Call) and node.form is CallForm.FUNCTION and node.op in _FACTORIES_TYPED_BY_NUMBERS):
        return False
    return "dtype" not in node.kwargs and not any(isinstance(child, float) for child in children(node))


def tensors_of(node: Any) -> list[T]:
    """The inputs. A tensor's place in this list is its number everywhere else."""
    return [item for item in walk(node) if isinstance(item, T)]


def rebuild(node: Any, change: Callable[[Any], Any], named: dict[str, Any] | None = None) -> Any:
    """A copy in which `change` has replaced each node, children first. Tensors come in `tensors_of` order."""
    named = {} if named is None else named
    if isinstance(node, Named) and node.name in named:
        return named[node.name]
    changed = change(with_children(node, [rebuild(child, change, named) for child in children(node)]))
    if isinstance(node, Named):
        named[node.name] = changed
    return changed


def with_tensors(call: Call, tensors: list[T]) -> Call:
    remaining = iter(tensors)
    return rebuild(call, lambda node: next(remaining) if isinstance(node, T) else node)


def value_text(node: Any) -> str:
    """The canonical text of one argument."""
    return _text(node, set())


def rotation_text(calls: Sequence[Call]) -> str:
    """Return the label of calls that take turns inside one timing."""
    return " || ".join(map(str, calls))


def _text(node: Any, seen: set[str], bare: bool = True) -> str:
    """`bare` is false where Python wants parentheses around `:=`."""
    if isinstance(node, Call):
        return _call_text(node, seen)
    if isinstance(node, Named):
        if node.name in seen:
            return node.name
        seen.add(node.name)
        binding = f"{node.name} := {_text(node.value, seen)}"
        return binding if bare else f"({binding})"
    if isinstance(node, Index):
        return f"s{_key(node, seen)}"
    if isinstance(node, list):
        return f"[{', '.join(_text(item, seen) for item in node)}]"
    if isinstance(node, tuple):
        return f"({_items(node, seen)})"
    if isinstance(node, slice):
        start, stop, step = ("" if end is None else _text(end, seen, bare=False) for end in children(node))
        return f"{start}:{stop}" + (f":{step}" if step else "")
    return _literal(node)


def _call_text(call: Call, seen: set[str]) -> str:
    if call.form is CallForm.FUNCTION:
        return call.op + _arguments(call.args, call.kwargs, seen)
    if call.form is CallForm.STATEMENTS:
        return "; ".join(_statement(statement, seen) for statement in call.args)
    if call.form is CallForm.OPERATOR:
        return _operation(call, seen)
    first, rest = _operand(call.args[0], ATOM, seen), call.args[1:]
    if call.form in (CallForm.METHOD, CallForm.ATTRIBUTE):
        first += f".{call.op}"
    if call.form in (CallForm.METHOD, CallForm.APPLICATION):
        return first + _arguments(rest, call.kwargs, seen)
    if call.form is CallForm.SUBSCRIPT or len(rest) == 2:
        first += _key(rest[0], seen)
    if call.form in (CallForm.ATTRIBUTE, CallForm.SUBSCRIPT):
        return first
    sign = OPERATORS[call.op.removesuffix("_")].sign if call.form is CallForm.UPDATE else ""
    return f"{first} {sign}= {_text(rest[-1], seen, bare=False)}"


def _statement(node: Any, seen: set[str]) -> str:
    if not isinstance(node, Named):
        return _text(node, seen)
    seen.add(node.name)
    return f"{node.name} = {_text(node.value, seen, bare=False)}"


def _operation(call: Call, seen: set[str]) -> str:
    sign, binding, *_ = OPERATORS[call.op]
    if len(call.args) == 1:
        return sign + _operand(call.args[0], binding, seen)
    left = binding + (binding in (COMPARING, RAISING))
    right = SIGNING if binding == RAISING else binding + 1
    return f"{_operand(call.args[0], left, seen)} {sign} {_operand(call.args[1], right, seen)}"


def _operand(node: Any, least_binding: int, seen: set[str]) -> str:
    text = _text(node, seen, bare=False)
    is_operation = isinstance(node, Call) and node.form is CallForm.OPERATOR
    binding = OPERATORS[node.op].binding if is_operation else SIGNING if text.startswith("-") else ATOM
    return text if binding >= least_binding else f"({text})"


def _arguments(positional: Iterable[Any], keywords: Mapping[str, Any], seen: set[str]) -> str:
    parts = [_text(value, seen) for value in positional]
    parts += [f"{name}={_text(value, seen, bare=False)}" for name, value in keywords.items()]
    return f"({', '.join(parts)})"


def _key(index: Index, seen: set[str]) -> str:
    has_items = isinstance(index.key, tuple) and index.key
    return f"[{_items(index.key, seen) if has_items else _text(index.key, seen, bare=False)}]"


def _items(items: tuple[Any, ...], seen: set[str]) -> str:
    return ", ".join(_text(item, seen, bare=False) for item in items) + "," * (len(items) == 1)


def _literal(value: Any) -> str:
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
