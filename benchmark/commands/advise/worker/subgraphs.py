"""Parts of a trace that have one result, and the calls that spell them."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from benchmark.base.worker import torch_private
from benchmark.calls.forms import OPERATORS, SIGNING, CallForm
from benchmark.calls.tree import Call, Index, Let, Named
from benchmark.calls.worker import operators
from benchmark.commands.advise.messages import CallSite, Idea
from benchmark.commands.advise.worker.tracing import arguments_of, is_operator, name_of
from benchmark.models.worker.recording import ArgumentWriter
from benchmark.models.worker.rewrite.editor import Editor
from benchmark.rules.rewrites import TENSOR_NAMES

_MOST_OPERATORS = 16
_LAYERS = ("linear", "addmm", "embedding", "matmul", "mm", "conv1d", "conv2d", "conv3d")
_NO_METHODS = ("where", "conv2d")  # with the operator's arguments in the same order
_ENDLESS = 2**62


class Rewrite(NamedTuple):
    subgraph: Subgraph
    call: Call  # of the subgraph's lets
    idea: Idea
    rule: object = None  # once one of a rule's rewrites has the right values, its others need not be tried


@dataclass
class Subgraph:
    nodes: list[fx.Node]  # in the trace's order; only the last is used outside them

    @classmethod
    def of(cls, nodes: Iterable[fx.Node]) -> Subgraph:
        return cls(sorted(set(nodes), key=lambda node: node.meta["number"]))

    @property
    def root(self) -> fx.Node:
        return self.nodes[-1]

    @cached_property
    def operators(self) -> list[fx.Node]:
        return [*filter(is_operator, self.nodes)]

    @cached_property
    def inputs(self) -> list[fx.Node]:
        own = set(self.nodes)
        return list(dict.fromkeys(one for node in self.nodes for one in node.all_input_nodes if one not in own))

    @cached_property
    def lets(self) -> dict[fx.Node, Let]:
        """Raises UsageError for a tensor that `T` cannot describe."""
        found = {}
        for number, node in enumerate(self.inputs):
            name, tensor = TENSOR_NAMES[number] if number < len(TENSOR_NAMES) else f"x{number}", node.meta["val"]
            found[node] = Let(name, ArgumentWriter([tensor], [True]).value(tensor, name))
        return found

    @property
    def site(self) -> CallSite:
        return CallSite(*(tuple(node.meta["number"] for node in nodes) for nodes in (self.nodes, self.inputs)))

    @property
    def cost_us(self) -> float:
        return sum(node.meta["us"] for node in self.operators)

    def is_sound(self, editor: Editor) -> bool:
        """Another call could stand at its root: it writes only to what it makes, and nothing else to what it reads."""
        own = set(self.nodes)
        return (
            all(isinstance(node.meta["val"], Tensor) for node in self.inputs)
            and all(own.issuperset(node.users) for node in self.nodes[:-1])
            and not any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in self.nodes)
            and not editor.writes_to(self.inputs, self.nodes[0], self.root)
        )

    def with_lets(self, call: Call) -> Call:
        return replace(call, lets=tuple(self.lets.values()))

    @cached_property
    def call(self) -> Call:
        return self.with_lets(self.expression_of(self.root, self.lets))

    def expression_of(self, root: fx.Node, given: Mapping[fx.Node, Any], write: NodeWriter | None = None) -> Any:
        """The expression of `root`, down to the nodes that are `given`."""
        known = dict(given)

        def visit(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [*map(visit, value)]
            if not isinstance(value, fx.Node):
                return ArgumentWriter([], []).value(value, "")
            if value not in known:
                made = (write or call_of)(value, visit(value.args), {k: visit(v) for k, v in value.kwargs.items()})
                uses = sum(torch_private.pytree.tree_leaves((u.args, u.kwargs)).count(value) for u in value.users)
                is_shared = uses > 1 and value is not root and isinstance(made, Call)
                known[value] = Named(f"t{self.nodes.index(value)}", made) if is_shared else made
            return known[value]

        return visit(root)


NodeWriter = Callable[[fx.Node, list[Any], dict[str, Any]], Any]


def call_of(node: fx.Node, args: list[Any], kwargs: dict[str, Any], name: str | None = None) -> Call:
    """As people write it. torch's built-in functions and methods take their operator's arguments."""
    name, first = name or name_of(node), node.args[0] if node.args else None
    if node.target is operator.getitem:
        return Call("getitem", (args[0], Index(args[1])), form=CallForm.SUBSCRIPT)
    if name == "rsub" and len(args) == 2 and not kwargs:
        name, args = "sub", args[::-1]
    if name in OPERATORS and not kwargs and len(args) == (1 if OPERATORS[name].precedence == SIGNING else 2):
        return Call(name, tuple(args), form=CallForm.OPERATOR)
    if name == "slice" and isinstance(first, fx.Node) and not kwargs:
        dim, start, end, step = map(arguments_of(node).__getitem__, ("dim", "start", "end", "step"))
        part = slice(start or None, None if end is None or end >= _ENDLESS else end, None if step == 1 else step)
        key = (*[slice(None)] * (dim % first.meta["val"].dim()), part)
        return Call("getitem", (args[0], Index(key)), form=CallForm.SUBSCRIPT)
    if name in operators.PROPERTIES:
        return Call(name, tuple(args), form=CallForm.ATTRIBUTE)
    method = operators.tensor_members().get(name)
    if inspect.ismethoddescriptor(method) and isinstance(first, fx.Node) and name not in _NO_METHODS:
        return Call(name, tuple(args), kwargs, CallForm.METHOD)
    for public in (f"torch.{name}", f"F.{name}", f"torch.{name.replace('_', '.', 1)}"):
        if inspect.isbuiltin(operators.find(public)):
            return Call(operators.canonical(public), tuple(args), kwargs)
    return Call(str(node.target), tuple(args), kwargs)


def is_view(node: fx.Node) -> bool:
    """A cast or a reshape may be one, or a copy."""
    value, sources = node.meta.get("val"), [one.meta.get("val") for one in node.all_input_nodes]
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    if not isinstance(node.target, torch_private.OpOverload) or torch_private.written_parameters(node.target):
        return False
    ours, theirs = torch_private.tree_tensors(value), torch_private.tree_tensors(sources)
    return any(torch_private.is_alias_of(one, other) for one in ours[:1] for other in theirs)


def with_producer(node: fx.Node) -> list[fx.Node]:
    return [*node.all_input_nodes, node] if node.target is operator.getitem else [node]


def _is_layer(node: fx.Node) -> bool:
    return name_of(node) in _LAYERS and any(one.op == "get_attr" for one in node.all_input_nodes)


def _leads_on(node: fx.Node, inputs: Iterable[fx.Node]) -> bool:
    """A pattern starts after a layer, and after the views that arrange its heads."""
    if node.op != "call_function" or _is_layer(node):
        return False
    if not is_view(node):
        return True
    source = node.all_input_nodes[0]
    return source in inputs or (len(source.users) == 1 and _leads_on(source, inputs))


def growing(root: fx.Node) -> Iterator[Subgraph]:
    """Ever larger ones, each with the latest node that only the one before it uses."""
    subgraph = Subgraph.of(with_producer(root))
    while len(subgraph.operators) <= _MOST_OPERATORS:
        yield subgraph
        own = set(subgraph.nodes)
        next_ones = [
            node for node in subgraph.inputs if own.issuperset(node.users) and _leads_on(node, subgraph.inputs)
        ]
        if not next_ones:
            return
        subgraph = Subgraph.of([*own, *with_producer(max(next_ones, key=lambda node: node.meta["number"]))])
