"""Rewrites that no line of a table can state: loops over a tensor's parts, and stretches in float64."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from benchmark.base.vocabulary import SuggestionKind
from benchmark.base.worker.torch_private import schema_of, tree_tensors
from benchmark.calls.parser import parse_value
from benchmark.calls.tree import Call, Symbol, rebuild
from benchmark.commands.advise.messages import Idea
from benchmark.commands.advise.worker import rewriting
from benchmark.commands.advise.worker.subgraphs import Rewrite, Subgraph, call_of, with_producer
from benchmark.commands.advise.worker.tracing import arguments_of, name_of
from benchmark.rules.rewrites import RewriteRule

_LEAST_TURNS = 4
_BATCHED = {"mm": "matmul", "mv": "matmul", "t": "mT", "T": "mT", "numpy_T": "mT", "dot": "linalg_vecdot"}
_CASTS = ("to", "_to_copy", "type_as")
_AXES = ("dim", "dim0", "dim1", "start_dim", "end_dim")


def rewrites(root: fx.Node, rules: Sequence[RewriteRule]) -> Iterator[Rewrite]:
    """Of the subgraphs that end in `root`. Each is a guess, until its values have been compared."""
    yield from _loop(root)
    yield from _in_float32(root)
    yield from rewriting.rewrites(root, rules)


def _ancestors(node: fx.Node, beyond: set[fx.Node]) -> set[fx.Node]:
    found, open_ones = set[fx.Node](), [node]
    while open_ones:
        if (one := open_ones.pop()) not in found and one not in beyond:
            found.add(one)
            open_ones += one.all_input_nodes
    return found


def _is_sum(node: Any) -> bool:
    return isinstance(node, fx.Node) and name_of(node) in ("add", "add_") and not node.kwargs


def _turns(root: fx.Node) -> tuple[list[Any], list[fx.Node]]:
    """What each turn of a loop gives, and the nodes that gather those."""
    if name_of(root) in ("stack", "cat"):
        return list(arguments_of(root)["tensors"]), [root]
    sums, last = list[fx.Node](), root
    while _is_sum(last) and not (last is root and any(map(_is_sum, root.users))):
        sums.append(last)
        last = last.args[0]  # type: ignore[assignment]
    terms = [one.args[1] for one in sums[::-1]]
    if sums and name_of(last).rpartition("new_")[2].startswith("zeros"):
        return terms, [last, *sums]
    return [one for one in (last, *terms) if one != 0], sums


def _loop(root: fx.Node) -> Iterator[Rewrite]:
    turns, gathering = _turns(root)
    if len(turns) < _LEAST_TURNS or not all(isinstance(one, fx.Node) for one in turns):
        return
    shared = _ancestors(turns[0], set()) & _ancestors(turns[-1], set())
    bodies = [_ancestors(one, shared) for one in turns]
    if not bodies[0] or any(node.op != "call_function" for body in bodies for node in body):
        return
    picks = [node for node in bodies[0] if name_of(node) in ("select", "slice") or node.target is operator.getitem]
    picks = [node for node in picks if node.args[0] in shared]
    subgraph = Subgraph.of([*gathering, *(one for body in bodies for node in body for one in with_producer(node))])
    if not picks or not all(isinstance(one.meta["val"], Tensor) for one in subgraph.inputs):
        return
    given: dict[fx.Node, Any] = dict(subgraph.lets)
    gains_axis = False
    for node in picks:
        taking = with_producer(node)[0]
        if taking.args[0] not in subgraph.lets:
            return
        loses_axis, dim = name_of(taking) in ("select", "unbind"), arguments_of(taking).get("dim", 0)
        text = "x.movedim(dim, 0)" if loses_axis and dim else "x"
        given[node] = parse_value(text, {"x": subgraph.lets[taking.all_input_nodes[0]], "dim": dim})
        gains_axis |= loses_axis
    body = subgraph.expression_of(turns[0], given, _batched if gains_axis else None)
    dim = arguments_of(root).get("dim", 0)
    if _is_sum(root):
        text = "x.sum(0)"
    elif name_of(root) == "stack":
        text = "x.movedim(0, dim)" if dim else "x"
    else:
        text = "x.movedim(0, dim).flatten(dim, dim + 1)" if gains_axis else "x"
        dim %= root.meta["val"].dim()
    made = parse_value(text, {"x": body, "dim": dim})
    yield Rewrite(
        subgraph,
        made if isinstance(made, Call) else parse_value("x.clone()", {"x": made}),
        Idea((SuggestionKind.LOOP,)),
    )


def _batched(node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Call:
    """With one more axis in front."""

    def shifted(value: Any) -> Any:
        return (
            [*map(shifted, value)] if isinstance(value, list) else value + (value >= 0) if type(value) is int else value
        )

    if node.target is operator.getitem:
        return call_of(node, args, kwargs)
    name, rank = name_of(node), getattr(getattr(node.args[0], "meta", {}).get("val"), "ndim", 0)
    if name in ("sum", "mean", "max", "min") and len(args) == 1:
        return call_of(node, [args[0], [*range(-rank, 0)]], kwargs, name if name in ("sum", "mean") else f"a{name}")
    names = [one.name for one in schema_of(node.target).arguments]
    args = [shifted(value) if key in _AXES else value for key, value in zip(names, args, strict=False)]
    return call_of(node, args, {k: shifted(v) if k in _AXES else v for k, v in kwargs.items()}, _BATCHED.get(name))


def _is_double(node: fx.Node) -> bool:
    return any(one.dtype == torch.float64 for one in tree_tensors(node.meta.get("val")))


def _in_float32(root: fx.Node) -> Iterator[Rewrite]:
    """From the casts to float64 up to the one that leaves it."""
    if name_of(root) not in _CASTS or _is_double(root) or not _is_double(root.all_input_nodes[0]):
        return
    subgraph = Subgraph([root])
    while more := [
        node
        for node in subgraph.inputs
        if node.op == "call_function" and _is_double(node) and set(subgraph.nodes).issuperset(node.users)
    ]:
        subgraph = Subgraph.of([*subgraph.nodes, *more])
    if len(subgraph.operators) < 2 or not all(isinstance(one.meta["val"], Tensor) for one in subgraph.inputs):
        return

    def write(node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        ends = (node, *node.all_input_nodes[:1]) if name_of(node) in _CASTS else ()
        is_needless = {end.meta["val"].dtype for end in ends} == {torch.float32, torch.float64}
        return args[0] if is_needless else call_of(node, args, kwargs)

    given = {
        node: parse_value("x.float()", {"x": let}) if _is_double(node) else let for node, let in subgraph.lets.items()
    }
    made = rebuild(
        subgraph.expression_of(root, given, write), lambda one: Symbol("f32") if one == Symbol("f64") else one
    )
    if isinstance(made, Call):
        yield Rewrite(
            subgraph, made, Idea((SuggestionKind.DTYPE,), ("float32 in the place of float64",), lowers_precision=True)
        )
