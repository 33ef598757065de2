"""Edits of a call's tree, and the tree as Python that a user can paste."""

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
    """Yield names that the call does not use: those of `first`, and then numbered ones such as `a4`."""
    taken = {node.name for node in walk(call) if isinstance(node, Named)}
    numbered = (f"{first[0]}{number}" for number in itertools.count(len(first)))
    return (name for name in itertools.chain(first, numbered) if name not in taken)


def with_named_inputs(call: Call) -> Call:
    """Return the call with a let for every `T` and module, so that an edit cannot change the order of its inputs."""
    tensor_names = free_names(call, TENSOR_NAMES)
    module_names = free_names(call, ("module",))
    lets = list(call.lets)
    known: dict[str, Any] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, Let) or (isinstance(node, Named) and node.name in known):
            return known.get(node.name, node)
        if isinstance(node, T) or (isinstance(node, Named) and isinstance(node.value, T)):
            let = Let(next(tensor_names), node) if isinstance(node, T) else Let(node.name, node.value)
            lets.append(let)
            return known.setdefault(let.name, let)
        copy = with_children(node, [*map(visit, children(node))])
        if isinstance(copy, Call) and copy.form is CallForm.APPLICATION and isinstance(copy.args[0], Call):
            lets.append(Let(next(module_names), copy.args[0]))
            copy = replace(copy, args=(lets[-1], *copy.args[1:]))
        return known.setdefault(node.name, copy) if isinstance(node, Named) else copy

    timed = visit(replace(call, lets=()))
    return replace(timed, lets=tuple(lets))


def uses_in(node: Any) -> Counter[str]:
    """Return how often each name occurs in a tree."""
    return Counter(child.name for parent in walk([node]) for child in children(parent) if isinstance(child, Named))


def substituted(template: Call, values: Mapping[str, Any], names: Iterator[str]) -> Any:
    """Return the template as one expression, with `values` in the place of its lets.

    A value that is used twice gets one of `names`, so that it is still computed once. So do the template's own names.
    """
    # The earlier statements only name values, and a name is defined where it is first used.
    expression = template.args[-1] if template.form is CallForm.STATEMENTS else replace(template, lets=())
    uses = uses_in(expression)

    def change(node: Any) -> Any:
        if isinstance(node, Let):
            value = values[node.name]
            return Named(next(names), value) if uses[node.name] > 1 and isinstance(value, Call) else value
        return Named(next(names), node.value) if isinstance(node, Named) else node

    return rebuild(expression, change)


def replaced(call: Call, replacements: Mapping[Call, Any]) -> Call:
    """Return the call with each key of `replacements` replaced by its value, wherever that expression occurs."""
    operator_names = {old.op for old in replacements}  # to look a node up writes its text, which is slow

    def change(node: Any) -> Any:
        if type(node) is Named and isinstance(node.value, Named):  # a replacement has brought its own name
            return node.value
        return replacements.get(node, node) if isinstance(node, Call) and node.op in operator_names else node

    timed = rebuild(replace(call, lets=()), change)
    has_statements = isinstance(timed, Call) and timed.form is CallForm.STATEMENTS
    if has_statements and all(isinstance(statement, Named) for statement in timed.args[:-1]):
        timed = timed.args[-1]  # which drops the names that are no longer used
    if not isinstance(timed, Call):
        timed = Call("statements", (timed,), form=CallForm.STATEMENTS)
    return replace(timed, lets=call.lets)


def python_of(call: Call) -> str:
    """Return the call as one line of Python, which needs `torch`, `F` and `nn`. Statements name what is used twice."""
    statements = []

    def change(node: Any) -> Any:
        if isinstance(node, Named):
            if not isinstance(node, Let):
                statements.append(f"{node.name} = {value_text(node.value)}")
            return Symbol(node.name)
        if isinstance(node, Symbol) and not node.name.startswith("nn."):
            dtype = find_dtype(node.name)
            return Symbol(f"torch.{dtype.name if dtype else node.name}")
        if isinstance(node, float) and not math.isfinite(node):
            return Symbol(f"float('{node}')")
        if not isinstance(node, Call):
            return node
        if node.form is CallForm.STATEMENTS:
            statements.extend(value_text(earlier) for earlier in node.args[:-1] if not isinstance(earlier, Symbol))
            return node.args[-1]
        if node.op == "getitem" and isinstance(node.args[-1], Index):
            return replace(node, form=CallForm.SUBSCRIPT)
        if node.form is CallForm.FUNCTION:
            return replace(node, op=_qualified_name(node.op))
        return node

    last = value_text(rebuild(replace(call, lets=()), change))
    return "; ".join([*statements, last])


def _qualified_name(name: str) -> str:
    """Return a function's name as Python needs it, such as `F.gelu` for `gelu`."""
    function = operators.find(name)
    if operators.is_users(name) or name.startswith(("nn.", "torch.")) or name == "len":
        return name.replace("nn.functional.", "F.")
    if torch_private.packet_of(function):
        return f"torch.ops.{function}"
    candidates = (f"torch.{name}", f"F.{name}", f"torch.Tensor.{name.removeprefix('Tensor.')}")
    return next((candidate for candidate in candidates if operators.find(candidate) is function), name)
