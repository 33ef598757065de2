"""The table of rewrite rules, applied to a part of a trace."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from torch import fx

from benchmark.base.errors import UsageError
from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.forms import OPERATORS, CallForm
from benchmark.calls.parser import names_in, parse_call
from benchmark.calls.tree import Call, walk
from benchmark.calls.worker import operators
from benchmark.commands.advise.messages import Idea
from benchmark.commands.advise.worker.subgraphs import Rewrite, Subgraph, growing
from benchmark.commands.advise.worker.tracing import arguments_of, name_of
from benchmark.rules.rewrites import TENSOR_NAMES, RewriteRule

_DRESSING = re.compile(r"^(\w+\.)*(linalg_|special_)?(vector_)?|_$")
_SAME_WORK = {"mm": "matmul", "inv": "inverse", "index": "getitem", "masked_fill": "where"}
_EVERYWHERE = {*OPERATORS, "square", "sqrt", "float", "getitem"} - {"matmul"}  # they say little of an example
_MOST_NUMBERS = 4
_names_in = cache(names_in)


def _plain(name: str) -> str:
    name = _DRESSING.sub("", name)
    return _SAME_WORK.get(name, name)


@cache
def _signs(rule: RewriteRule) -> tuple[frozenset[str], bool]:
    """The operators of which a subgraph must have one, and whether it is to have no others."""
    calls = [one for one in walk(rule.example_call) if isinstance(one, Call) and one.form is not CallForm.ATTRIBUTE]
    if any(operators.is_users(one.op) for one in calls):
        return frozenset(), False
    names = {_plain(one.op) for one in calls}
    return frozenset(names - _EVERYWHERE - {"matmul"} or names - _EVERYWHERE or names), len(calls) == 1


def _variables(subgraph: Subgraph) -> tuple[dict[str, Any], list[float]]:
    """The named ones, and the values of `c`."""
    named: dict[str, Any] = {}
    numbers: list[float] = []
    for node in subgraph.operators[::-1]:  # the first operator that has a name gives its value
        for name, value in arguments_of(node).items():
            is_one = isinstance(value, list | tuple) and len(value) == 1
            value = value[0] if is_one else list(value) if isinstance(value, list | tuple) else value
            if isinstance(value, float | int) and name in ("self", "other", "value") and math.isfinite(value):
                numbers += [value, *([1 / value] if value and name_of(node) == "div" else [])]
            if isinstance(value, int | float | None) or (isinstance(value, list) and {*map(type, value)} <= {int}):
                named[name] = value
            if name == "dim" and name_of(node) not in ("transpose", "unsqueeze"):
                source = node.args[0]
                shape = source.meta["val"].shape if isinstance(source, fx.Node) else ()
                dims = range(len(shape)) if value in (None, []) else value if isinstance(value, list) else [value]
                named["count"] = math.prod(shape[dim] for dim in dims if -len(shape) <= dim < len(shape))
    if subgraph.inputs:
        named["shape"] = list(subgraph.inputs[0].meta["val"].shape)
    return named, list(dict.fromkeys([*numbers, 1.0]))[-_MOST_NUMBERS - 1 :]


def _text(rule: RewriteRule, named: dict[str, Any]) -> str | None:
    if isinstance(rule.instead, str):
        return rule.instead
    wanted = inspect.signature(rule.instead).parameters
    if any(name not in named and one.default is one.empty for name, one in wanted.items()):
        return None
    return rule.instead(**{name: named[name] for name in wanted if name in named})


def rewrites(root: fx.Node, rules: Sequence[RewriteRule]) -> Iterator[Rewrite]:
    for subgraph in growing(root):
        if not 0 < len(subgraph.inputs) <= len(TENSOR_NAMES) or not all(map(_is_tensor, subgraph.inputs)):
            continue
        present, (named, numbers) = {_plain(name_of(node)) for node in subgraph.operators}, _variables(subgraph)
        for rule in rules:
            signs, is_single = _signs(rule)
            if signs and (signs.isdisjoint(present) or is_single != (len(subgraph.operators) == 1)):
                continue
            with contextlib.suppress(UsageError):  # it names an argument that these operators lack
                yield from _filled(rule, subgraph, named, numbers)


def _is_tensor(node: fx.Node) -> bool:
    return hasattr(node.meta.get("val"), "shape")


def _filled(rule: RewriteRule, subgraph: Subgraph, named: dict[str, Any], numbers: list[float]) -> Iterator[Rewrite]:
    if not (text := _text(rule, named)):
        return
    text = text if named.get("keepdim", True) else text.replace(", keepdim)", ")")
    used = _names_in(text)
    if len(tensors := [name for name in TENSOR_NAMES if name in used]) != len(subgraph.inputs):
        return
    kinds, changes = (
        ((SuggestionKind.NATIVE,), (("backend", "native"),)) if rule.is_native else ((SuggestionKind.SPELLING,), ())
    )
    idea, own = Idea(kinds, (rule.caveat,) if rule.caveat else (), changes=changes), object()
    for lets, number in itertools.product(
        itertools.permutations(subgraph.lets.values()), numbers if "c" in used else [0]
    ):
        values = {name: value for name, value in (named | {"c": number}).items() if name in used}
        yield Rewrite(subgraph, parse_call(text, values | dict(zip(tensors, lets, strict=True))), idea, own)
