"""All rewrites of the operators that lead to one node, and two that no line of a table can state.

Those two are a loop over a tensor's parts, and a stretch of operators in float64. `contractions` rewrites products,
and `rewriting` applies the table.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from benchmark.base.vocabulary import SuggestionKind
from benchmark.base.worker.torch_private import schema_of, tree_tensors
from benchmark.calls.parser import parse_value
from benchmark.calls.tree import Call, Symbol, rebuild
from benchmark.commands.advise.messages import Idea
from benchmark.commands.advise.worker import contractions, rewriting
from benchmark.commands.advise.worker.subgraphs import Rewrite, Subgraph, call_of, with_producer
from benchmark.commands.advise.worker.tracing import arguments_of, name_of
from benchmark.rules.rewrites import RewriteRule

_LEAST_ITERATIONS = 4  # fewer are no loop
# Operators that take no batch, with the ones that do.
_BATCHED = {"mm": "matmul", "mv": "matmul", "t": "mT", "T": "mT", "numpy_T": "mT", "dot": "linalg_vecdot"}
_WHOLE_REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}  # with the ones that take axes
_AXIS_ARGUMENTS = ("dim", "dim0", "dim1", "start_dim", "end_dim")
_CASTS = ("to", "_to_copy", "type_as")
_IN_FLOAT32 = Idea((SuggestionKind.DTYPE,), ("float32 in the place of float64",), lowers_precision=True)


def rewrites(root: fx.Node, rules: Sequence[RewriteRule]) -> Iterator[Rewrite]:
    """Yield rewrites of the subgraphs that end in `root`. Each is a guess, until its values have been compared."""
    yield from _batched_loop(root)
    yield from _in_float32(root)
    yield from contractions.rewrites(root)
    yield from rewriting.rewrites(root, rules)


# Loops


def _batched_loop(root: fx.Node) -> Iterator[Rewrite]:
    """Yield a loop as one call on the whole tensor: `stack([row.exp() for row in x])` becomes `x.exp()`.

    The call is written from the first iteration. That the others are like it shows when the values are compared.
    """
    results, gathering = _iteration_results(root)
    if len(results) < _LEAST_ITERATIONS or not all(isinstance(result, fx.Node) for result in results):
        return
    shared = _ancestors(results[0], set()) & _ancestors(results[-1], set())
    bodies = [_ancestors(result, shared) for result in results]
    if not bodies[0] or any(node.op != "call_function" for body in bodies for node in body):
        return
    picks = [node for node in bodies[0] if _takes_a_part(node) and node.args[0] in shared]
    subgraph = Subgraph.of([*gathering, *(part for body in bodies for node in body for part in with_producer(node))])
    if not picks or not subgraph.takes_only_tensors:
        return

    # Where the first iteration takes its part, the call takes the whole, with the loop's axis in front.
    given: dict[fx.Node, Any] = dict(subgraph.lets)
    gains_axis = False
    for pick in picks:
        taking = with_producer(pick)[0]
        if taking.args[0] not in subgraph.lets:
            return
        drops_axis = name_of(taking) in ("select", "unbind")
        dim = arguments_of(taking).get("dim", 0)
        text = "x.movedim(dim, 0)" if drops_axis and dim else "x"
        given[pick] = parse_value(text, {"x": subgraph.lets[taking.all_input_nodes[0]], "dim": dim})
        gains_axis |= drops_axis
    body = subgraph.expression_of(results[0], given, _batched_call if gains_axis else None)
    yield Rewrite(subgraph, _gathered(root, body, gains_axis), Idea((SuggestionKind.LOOP,)))


def _iteration_results(root: fx.Node) -> tuple[list[Any], list[fx.Node]]:
    """Return what each iteration of a loop gives, and the nodes that stack, join or add up those results."""
    if name_of(root) in ("stack", "cat"):
        return list(arguments_of(root)["tensors"]), [root]
    if any(map(_is_addition, root.users)):  # only a chain's last addition stands for it
        return [], []
    additions: list[fx.Node] = []
    start: Any = root
    while _is_addition(start):
        additions.append(start)
        start = start.args[0]
    terms = [addition.args[1] for addition in reversed(additions)]
    if additions and name_of(start).removeprefix("new_").startswith("zeros"):
        return terms, [start, *additions]
    return [term for term in (start, *terms) if term != 0], additions  # Python's `sum` starts from 0


def _is_addition(node: Any) -> bool:
    return isinstance(node, fx.Node) and name_of(node) in ("add", "add_") and not node.kwargs


def _takes_a_part(node: fx.Node) -> bool:
    return name_of(node) in ("select", "slice") or node.target is operator.getitem


def _ancestors(node: fx.Node, excluded: set[fx.Node]) -> set[fx.Node]:
    """Return the node and all that it is computed from, without going through `excluded`."""
    ancestors: set[fx.Node] = set()
    pending = [node]
    while pending:
        ancestor = pending.pop()
        if ancestor not in ancestors and ancestor not in excluded:
            ancestors.add(ancestor)
            pending += ancestor.all_input_nodes
    return ancestors


def _batched_call(node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Call:
    """Write a node for operands that have one more axis in front."""

    def shifted(argument: str, value: Any) -> Any:
        if argument not in _AXIS_ARGUMENTS:
            return value
        if isinstance(value, list):
            return [shifted(argument, item) for item in value]
        return value + 1 if type(value) is int and value >= 0 else value

    if node.target is operator.getitem:
        return call_of(node, args, kwargs)
    name = name_of(node)
    if name in _WHOLE_REDUCTIONS and len(args) == 1:
        rank = node.all_input_nodes[0].meta["val"].dim()
        return call_of(node, [args[0], [*range(-rank, 0)]], kwargs, _WHOLE_REDUCTIONS[name])
    parameters = schema_of(node.target).arguments
    args = [shifted(parameter.name, value) for parameter, value in zip(parameters, args, strict=False)]
    kwargs = {argument: shifted(argument, value) for argument, value in kwargs.items()}
    return call_of(node, args, kwargs, _BATCHED.get(name))


def _gathered(root: fx.Node, body: Any, gains_axis: bool) -> Call:
    """Return the batched body, summed or arranged as `root` gathers the iterations."""
    dim = arguments_of(root).get("dim", 0)
    text = "x"
    if _is_addition(root):
        text = "x.sum(0)"
    elif name_of(root) == "stack" and dim:
        text = "x.movedim(0, dim)"
    elif name_of(root) == "cat" and gains_axis:
        text = "x.movedim(0, dim).flatten(dim, dim + 1)"
        dim %= root.meta["val"].dim()
    gathered = parse_value(text, {"x": body, "dim": dim})
    return gathered if isinstance(gathered, Call) else parse_value("x.clone()", {"x": gathered})


# Stretches in float64


def _in_float32(root: fx.Node) -> Iterator[Rewrite]:
    """Yield a stretch in float64 without its casts, if `root` is the cast that ends it."""
    if name_of(root) not in _CASTS or _is_double(root) or not _is_double(root.all_input_nodes[0]):
        return
    subgraph = Subgraph([root])
    while more := _private_double_inputs(subgraph):
        subgraph = Subgraph.of([*subgraph.nodes, *more])
    if len(subgraph.operators) < 2 or not subgraph.takes_only_tensors:
        return
    given = {
        node: parse_value("x.float()", {"x": let}) if _is_double(node) else let for node, let in subgraph.lets.items()
    }
    expression = subgraph.expression_of(root, given, _call_without_cast)
    expression = rebuild(expression, lambda node: Symbol("f32") if node == Symbol("f64") else node)
    if isinstance(expression, Call):
        yield Rewrite(subgraph, expression, _IN_FLOAT32)


def _is_double(node: fx.Node) -> bool:
    return any(tensor.dtype == torch.float64 for tensor in tree_tensors(node.meta.get("val")))


def _private_double_inputs(subgraph: Subgraph) -> list[fx.Node]:
    """Return the inputs that an operator has made in float64, and that only the subgraph uses."""
    own = set(subgraph.nodes)
    return [
        node for node in subgraph.inputs if node.op == "call_function" and _is_double(node) and own >= {*node.users}
    ]


def _call_without_cast(node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Write a node as it is, unless it casts between float32 and float64. Then write only its operand."""
    if name_of(node) in _CASTS:
        dtypes = {end.meta["val"].dtype for end in (node, node.all_input_nodes[0])}
        if dtypes == {torch.float32, torch.float64}:
            return args[0]
    return call_of(node, args, kwargs)
