"""Applies the table of rewrite rules to parts of a trace.

A rule is not matched against a subgraph node by node, since people write one formula in many ways. It is tried
wherever its example's telling operators occur, with the subgraph's inputs in every order. The values then decide.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from benchmark.base.errors import UsageError
from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.forms import OPERATORS, CallForm
from benchmark.calls.parser import names_in, parse_call
from benchmark.calls.tree import Call, walk
from benchmark.calls.worker import operators
from benchmark.commands.advise.messages import Idea
from benchmark.commands.advise.worker.subgraphs import Rewrite, Subgraph, growing
from benchmark.commands.advise.worker.tracing import arguments_of, name_of
from benchmark.rules.rewrites import REWRITE_RULES, TENSOR_NAMES, RewriteRule

# What sets names of one operator apart, as in `torch.linalg.vector_norm`, `linalg_vector_norm` and `norm`.
_AFFIXES = re.compile(r"^(\w+\.)*(linalg_|special_)?(vector_)?|(_with_indices|_)$")
_SYNONYMS = {
    "mm": "matmul",
    "inv": "inverse",
    "index": "getitem",
    "masked_fill": "where",
    "_unique2": "unique",
    "unique_dim": "unique",
    "msort": "sort",
    "argsort": "sort",
}
_COMMON_OPERATORS = {*OPERATORS, "square", "sqrt", "float", "getitem"} - {"matmul"}  # they say little of an example
_SELECTING_VIEWS = ("slice", "select", "narrow")
_MOST_NUMBERS = 5  # values of `c` that are tried
_MOST_JOINED = 8  # results on one tensor that are tried in pairs
_names_in = cache(names_in)


class _Signature(NamedTuple):
    """What a subgraph must have for a rule to be tried on it."""

    names: frozenset[str]  # one of these operators; empty for an example with a user's function, which may be anything
    may_be_single: bool  # it may have exactly one operator
    may_be_several: bool
    is_joint: bool  # the example is a pair, so the subgraph must have two results


class _Variables(NamedTuple):
    """What a rule's text may use beside the tensors. `rules.rewrites` lists them."""

    named: dict[str, Any]
    numbers: list[float]  # the values to try for `c`


def rewrites(root: fx.Node, rules: Sequence[RewriteRule]) -> Iterator[Rewrite]:
    """Yield what the rules make of each subgraph that ends in `root`."""
    for subgraph in growing(root):
        present = _operator_names(subgraph)
        is_single = len(subgraph.operators) == 1
        fitting = []
        for rule in rules:
            signature = _signature(rule)
            has_its_size = signature.may_be_single if is_single else signature.may_be_several
            if not signature.names or (signature.names & present and has_its_size and not signature.is_joint):
                fitting.append(rule)
        yield from _applied(fitting, subgraph)


def joint_rewrites(results: Iterable[fx.Node], rules: Sequence[RewriteRule]) -> Iterator[Rewrite]:
    """Yield rewrites that give two of `results` at once, as `aminmax` does for `min` and `max` of one tensor."""
    joint_rules = [rule for rule in rules if _signature(rule).is_joint]
    names = {name for rule in joint_rules for name in _signature(rule).names}
    chains_by_input: dict[fx.Node, list[list[fx.Node]]] = {}
    tensors = [result for result in results if isinstance(result.meta["val"], Tensor)]
    for chain in map(_with_its_operator, tensors):
        if _plain_name(name_of(chain[0])) in names and chain[0].all_input_nodes:
            chains_by_input.setdefault(chain[0].all_input_nodes[0], []).append(chain)
    for chains in chains_by_input.values():
        for first, second in itertools.permutations(chains[:_MOST_JOINED], 2):
            are_alike = first[-1].meta["val"].shape == second[-1].meta["val"].shape
            if are_alike and first[-1] not in second and second[-1] not in first:
                subgraph = Subgraph.of(first + second, joint_results=(first[-1], second[-1]))
                present = {_plain_name(name_of(chain[0])) for chain in (first, second)}
                yield from _applied([rule for rule in joint_rules if _signature(rule).names == present], subgraph)


def _with_its_operator(result: fx.Node) -> list[fx.Node]:
    """Return the operator that has computed a result, followed by the nodes that only pick from what it gave."""
    chain = [result]
    while chain[0].target is operator.getitem or name_of(chain[0]) in _SELECTING_VIEWS:
        chain.insert(0, chain[0].all_input_nodes[0])
    return chain


# Where a rule is tried


def _plain_name(name: str) -> str:
    """Return the name that an operator has both in an example and in a trace."""
    name = _AFFIXES.sub("", name)
    return _SYNONYMS.get(name, name)


def _operator_names(subgraph: Subgraph) -> set[str]:
    return {_plain_name(name_of(node)) for node in subgraph.operators}


@cache
def _signature(rule: RewriteRule) -> _Signature:
    example = rule.example_call
    untraced_forms = (CallForm.ATTRIBUTE, CallForm.STATEMENTS)
    calls = [node for node in walk(example) if isinstance(node, Call) and node.form not in untraced_forms]
    # The table's examples name their operators. A user's `F.cross_entropy` runs as `cross_entropy_loss`.
    is_unnamed = rule not in REWRITE_RULES and any(_may_have_other_name(call.op) for call in calls)
    if is_unnamed or any(operators.is_users(call.op) for call in calls):
        return _Signature(frozenset(), may_be_single=True, may_be_several=True, is_joint=False)
    names = {_plain_name(call.op) for call in calls}
    telling = names - _COMMON_OPERATORS - {"matmul"} or names - _COMMON_OPERATORS or names
    # In `f(x)[0]`, the subscript is no operator if `f` has several results.
    picks_a_result = example.form is CallForm.SUBSCRIPT and isinstance(example.args[1].key, int)
    may_be_single = len(calls) == 1 or (len(calls) == 2 and picks_a_result)
    is_joint = example.form is CallForm.STATEMENTS and isinstance(example.args[-1], tuple)
    return _Signature(frozenset(telling), may_be_single, len(calls) > 1, is_joint)


def _may_have_other_name(name: str) -> bool:
    """Return whether a function of torch may show under other names in a trace: it is in Python, or is no operator."""
    plain = name.rpartition(".")[2]
    return plain not in OPERATORS and (inspect.isfunction(operators.find(name)) or not hasattr(torch.ops.aten, plain))


# What a rule may use


def _variables(subgraph: Subgraph) -> _Variables:
    """Return the arguments of the subgraph's operators. If several have one name, the first operator gives it."""
    named: dict[str, Any] = {}
    numbers: list[float] = []
    for node in reversed(subgraph.operators):
        if _is_whole_slice(node):
            continue
        for name, value in arguments_of(node).items():
            if isinstance(value, list | tuple):
                value = value[0] if len(value) == 1 else list(value)
            if name in ("self", "other", "value") and isinstance(value, float | int) and math.isfinite(value):
                numbers.append(value)
                if value and name_of(node) == "div":
                    numbers.append(1 / value)
            if isinstance(value, int | float | str | None) or (
                isinstance(value, list) and {*map(type, value)} <= {int}
            ):
                named[name] = value
            if name == "dim" and name_of(node) not in ("transpose", "unsqueeze"):
                named["count"] = _count_along(node, value)
    named["stable"] = any(arguments_of(node).get("stable") for node in subgraph.operators)  # no sort's may be hidden
    named["shape"] = list(subgraph.inputs[0].meta["val"].shape)
    if isinstance(result := subgraph.root.meta["val"], Tensor):
        named["result_shape"] = list(result.shape)
    return _Variables(named, list(dict.fromkeys([*numbers, 1.0]))[-_MOST_NUMBERS:])


def _is_whole_slice(node: fx.Node) -> bool:
    """Return whether the node is a `:` that takes a whole axis."""
    return name_of(node) == "slice" and node.meta["val"].shape == node.all_input_nodes[0].meta["val"].shape


def _count_along(node: fx.Node, dim: Any) -> int:
    """Return how many elements the node's first argument has along one axis, several, or all if `dim` names none."""
    source = node.args[0]
    shape = source.meta["val"].shape if isinstance(source, fx.Node) else ()
    if dim in (None, []):
        return math.prod(shape)
    axes = dim if isinstance(dim, list) else [dim]
    return math.prod(shape[axis] for axis in axes if -len(shape) <= axis < len(shape))


# Filling a rule in


def _applied(rules: Sequence[RewriteRule], subgraph: Subgraph) -> Iterator[Rewrite]:
    """Yield the rewrites that each of the rules makes of one subgraph."""
    if not rules or not 0 < len(subgraph.inputs) <= len(TENSOR_NAMES) or not subgraph.takes_only_tensors:
        return
    variables = _variables(subgraph)
    for rule in rules:
        with contextlib.suppress(UsageError):  # it names an argument that these operators lack
            yield from _filled_in(rule, subgraph, variables)


def _replacement_text(rule: RewriteRule, named: dict[str, Any]) -> str | None:
    """Return what the rule puts in a subgraph's place. None if its function declines, or lacks an argument."""
    if isinstance(rule.instead, str):
        return rule.instead
    parameters = inspect.signature(rule.instead).parameters
    preset = getattr(rule.instead, "keywords", {})  # by the table, with `partial`
    if any(name not in named and parameter.default is parameter.empty for name, parameter in parameters.items()):
        return None
    try:
        return rule.instead(**{name: named[name] for name in parameters if name in named and name not in preset})
    except (TypeError, IndexError):  # an argument is that of another operator, whose values the function does not take
        return None


def _filled_in(rule: RewriteRule, subgraph: Subgraph, variables: _Variables) -> Iterator[Rewrite]:
    """Yield the rule's text with the subgraph's inputs in every order, and with every value of `c`."""
    text = _replacement_text(rule, variables.named)
    if not text:
        return
    if not variables.named.get("keepdim", True):  # as people would write it
        text = text.replace(", keepdim)", ")")
    if variables.named.get("dim", 0) is None:
        text = text.replace("(dim)", "()")
    used = _names_in(text)
    tensor_names = [name for name in TENSOR_NAMES if name in used]
    if len(tensor_names) != len(subgraph.inputs):
        return
    caveats = (rule.caveat,) if rule.caveat else ()
    if rule.is_native:
        idea = Idea((SuggestionKind.NATIVE,), caveats, changes=(("backend", "native"),))
    else:
        idea = Idea((SuggestionKind.SPELLING,), caveats)
    group = object()
    numbers = variables.numbers if "c" in used else [0]
    for lets, number in itertools.product(itertools.permutations(subgraph.lets.values()), numbers):
        values = {name: value for name, value in (variables.named | {"c": number}).items() if name in used}
        values |= dict(zip(tensor_names, lets, strict=True))
        yield Rewrite(subgraph, parse_call(text, values), idea, group)
