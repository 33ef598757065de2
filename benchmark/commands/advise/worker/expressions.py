"""Edits of a call's tree, and the tree as Python to paste."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from benchmark.base.dtypes import find_dtype
from benchmark.base.worker import torch_private
from benchmark.calls.forms import CallForm
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call, Index, Let, Named, Symbol, children, rebuild, value_text, walk, with_children
from benchmark.calls.worker import operators
from benchmark.rules.rewrites import TENSOR_NAMES


def free_names(call: Call, first: tuple[str, ...] = ("a", "b", "c", "d")) -> Iterator[str]:
    taken = {node.name for node in walk(call) if isinstance(node, Named)}
    return (
        name
        for name in itertools.chain(first, map(f"{first[0]}{{}}".format, itertools.count(len(first))))
        if name not in taken
    )


def with_named_inputs(call: Call) -> Call:
    """Every `T` and module gets a let, so that an edit cannot change the order of the inputs."""
    names, lets, known = free_names(call, TENSOR_NAMES), list(call.lets), dict[str, Any]()

    modules = free_names(call, ("module",))

    def visit(node: Any) -> Any:
        if isinstance(node, Let) or (isinstance(node, Named) and node.name in known):
            return known.get(node.name, node)
        if isinstance(node, T) or (isinstance(node, Named) and isinstance(node.value, T)):
            lets.append(Let(next(names), node) if isinstance(node, T) else Let(node.name, node.value))
            return known.setdefault(lets[-1].name, lets[-1])
        made = with_children(node, [*map(visit, children(node))])
        if isinstance(made, Call) and made.form is CallForm.APPLICATION and isinstance(made.args[0], Call):
            lets.append(Let(next(modules), made.args[0]))
            made = replace(made, args=(lets[-1], *made.args[1:]))
        return known.setdefault(node.name, made) if isinstance(node, Named) else made

    timed = visit(replace(call, lets=()))
    return replace(timed, lets=tuple(lets))


def uses_in(node: Any) -> Counter[str]:
    return Counter(one.name for part in walk([node]) for one in children(part) if isinstance(one, Named))


def substituted(template: Call, values: Mapping[str, Any], names: Iterator[str]) -> Any:
    """`values` stand in for the template's lets. What is used twice is still computed once."""
    expression = _as_expression(template)
    uses = uses_in(expression)

    def change(node: Any) -> Any:
        if not isinstance(node, Let):
            return Named(next(names), node.value) if isinstance(node, Named) else node
        value = values[node.name]
        return Named(next(names), value) if uses[node.name] > 1 and isinstance(value, Call) else value

    return rebuild(expression, change)


def _as_expression(call: Call) -> Any:
    """A name is made where it is first used."""
    return call.args[-1] if call.form is CallForm.STATEMENTS else replace(call, lets=())


def replaced(call: Call, old: Call, new: Any) -> Call:
    text = str(old)

    def change(node: Any) -> Any:
        return new if isinstance(node, Call) and node.op == old.op and str(node) == text else node

    timed = rebuild(replace(call, lets=()), change)
    if (
        isinstance(timed, Call)
        and timed.form is CallForm.STATEMENTS
        and all(isinstance(s, Named) for s in timed.args[:-1])
    ):
        timed = timed.args[-1]
    timed = timed if isinstance(timed, Call) else Call("statements", (timed,), form=CallForm.STATEMENTS)
    return replace(timed, lets=call.lets)


def python_of(call: Call) -> str:
    """Statements name what is used twice. It needs `torch`, `F` and `nn`."""
    lines = []

    def change(node: Any) -> Any:
        if isinstance(node, Named):
            lines.extend([] if isinstance(node, Let) else [f"{node.name} = {value_text(node.value)}"])
            return Symbol(node.name)
        if isinstance(node, Symbol) and not node.name.startswith("nn."):
            return Symbol(f"torch.{dtype.name if (dtype := find_dtype(node.name)) else node.name}")
        if isinstance(node, float) and not math.isfinite(node):
            return Symbol(f"float('{node}')")
        if isinstance(node, Call) and node.form is CallForm.STATEMENTS:
            lines.extend(value_text(one) for one in node.args[:-1] if not isinstance(one, Symbol))
            return node.args[-1]
        if isinstance(node, Call) and node.op == "getitem" and isinstance(node.args[-1], Index):
            return replace(node, form=CallForm.SUBSCRIPT)
        return (
            replace(node, op=_qualified(node.op)) if isinstance(node, Call) and node.form is CallForm.FUNCTION else node
        )

    last = value_text(rebuild(replace(call, lets=()), change))
    return "; ".join([*lines, last])


def _qualified(name: str) -> str:
    function = operators.find(name)
    if operators.is_users(name) or name.startswith(("nn.", "torch.")) or name == "len":
        return name.replace("nn.functional.", "F.")
    if torch_private.packet_of(function):
        return f"torch.ops.{function}"
    candidates = (f"torch.{name}", f"F.{name}", f"torch.Tensor.{name.removeprefix('Tensor.')}")
    return next((one for one in candidates if operators.find(one) is function), name)
