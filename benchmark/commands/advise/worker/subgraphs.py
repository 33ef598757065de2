"""Parts of a trace that another call could stand for, and their operators written as a call.

In the trace of `(x * x.sigmoid()).sum()`, the nodes `sigmoid` and `mul` are a subgraph with the input `x` and the root
`mul`. Nothing outside it uses the sigmoid, so `F.silu(x)` can take its place.
"""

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
from benchmark.calls.parser import parse_call
from benchmark.calls.tree import Call, Index, Let, Named
from benchmark.calls.worker import operators
from benchmark.commands.advise.messages import CallSite, Idea
from benchmark.commands.advise.worker.tracing import arguments_of, is_operator, name_of
from benchmark.models.worker.recording import ArgumentWriter
from benchmark.models.worker.rewrite.editor import Editor
from benchmark.rules.rewrites import TENSOR_NAMES

# Writes one node as an expression, given the expressions of its arguments and keywords.
NodeWriter = Callable[[fx.Node, list[Any], dict[str, Any]], Any]

_MOST_OPERATORS = 16  # of a subgraph that rules are tried on; the longest example has about ten
_LAYERS = ("linear", "addmm", "embedding", "matmul", "mm", "conv1d", "conv2d", "conv3d")  # if they read a weight
_NO_METHODS = ("where", "conv2d")  # `Tensor` has none that takes the operator's arguments in the same order
_OPEN_END = 2**62  # a slice without an end is traced with one beyond this


class Rewrite(NamedTuple):
    """A guess at a call that can stand for a subgraph."""

    subgraph: Subgraph
    call: Call  # of the subgraph's lets
    idea: Idea
    group: object = None  # once one rewrite of a group has given the right values, its others need not be tried


@dataclass
class Subgraph:
    """Some nodes of a trace. It has one result, its last node, unless `joint_results` lists several."""

    nodes: list[fx.Node]  # in the trace's order
    joint_results: tuple[fx.Node, ...] = ()  # in the order in which a rewrite gives them

    @classmethod
    def of(cls, nodes: Iterable[fx.Node], joint_results: tuple[fx.Node, ...] = ()) -> Subgraph:
        """Return the subgraph of nodes that come in any order, and may be repeated."""
        return cls(sorted(set(nodes), key=lambda node: node.meta["number"]), joint_results)

    @property
    def root(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def results(self) -> tuple[fx.Node, ...]:
        """The nodes that may be used outside it."""
        return self.joint_results or (self.root,)

    @cached_property
    def operators(self) -> list[fx.Node]:
        """Its nodes, without those that only take one of an operator's results."""
        return [*filter(is_operator, self.nodes)]

    @cached_property
    def inputs(self) -> list[fx.Node]:
        """The nodes outside that it reads, in the order of their first use."""
        own = set(self.nodes)
        read = (source for node in self.nodes for source in node.all_input_nodes)
        return list(dict.fromkeys(source for source in read if source not in own))

    @property
    def takes_only_tensors(self) -> bool:
        return all(isinstance(node.meta.get("val"), Tensor) for node in self.inputs)

    @cached_property
    def lets(self) -> dict[fx.Node, Let]:
        """A let for each input, named `x`, `y` and so on. Raises UsageError for a tensor that `T` cannot describe."""
        lets = {}
        for number, node in enumerate(self.inputs):
            name = TENSOR_NAMES[number] if number < len(TENSOR_NAMES) else f"x{number}"
            tensor = node.meta["val"]
            parameter, arguments = self._first_use(node)
            writer = ArgumentWriter([tensor], [True], ignored_label=arguments.get("ignore_index"))
            lets[node] = Let(name, writer.value(tensor, parameter or name))
        return lets

    def _first_use(self, source: fx.Node) -> tuple[str | None, dict[str, Any]]:
        """Return the name of the first parameter that is given this input, and all arguments of that operator.

        Only some values are legal for a parameter such as `target` or `offsets`.
        """
        for arguments in map(arguments_of, self.operators):
            if parameter := next((name for name, value in arguments.items() if value is source), None):
                return parameter, arguments
        return None, {}

    @property
    def site(self) -> CallSite:
        """The numbers of its nodes, inputs and results, by which it is found in another trace of the same call."""
        groups = self.nodes, self.inputs, self.results
        return CallSite(*(tuple(node.meta["number"] for node in nodes) for nodes in groups))

    @property
    def cost_us(self) -> float:
        return sum(node.meta["us"] for node in self.operators)

    def is_sound(self, editor: Editor) -> bool:
        """Return whether another call could take its place.

        Only its results may be used outside it. It must draw no random numbers, and nothing may write to its inputs
        while it runs.
        """
        own = set(self.nodes)
        inner = own.difference(self.results)
        return (
            self.takes_only_tensors
            and all(own.issuperset(node.users) for node in inner)
            and not any(map(_is_random, self.operators))
            and not editor.writes_to(self.inputs, self.nodes[0], self.root)
        )

    def with_lets(self, call: Call) -> Call:
        """Return an expression of the subgraph's inputs as a call that can run by itself."""
        return replace(call, lets=tuple(self.lets.values()))

    @cached_property
    def call(self) -> Call:
        """Its own operators, as a call that can run by itself."""
        if not self.joint_results:
            return self.with_lets(self.expression_of(self.root, self.lets))
        first, second = self.expression_of(list(self.joint_results), self.lets)
        return self.with_lets(parse_call("(x, y)", {"x": first, "y": second}))

    def expression_of(
        self, root: fx.Node | list[fx.Node], given: Mapping[fx.Node, Any], write: NodeWriter | None = None
    ) -> Any:
        """Return the expression that computes `root` from the nodes whose expressions are `given`.

        `write` stands in for `call_of`. A node that is used twice gets a name.
        """
        known = dict(given)

        def visit(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [*map(visit, value)]
            if not isinstance(value, fx.Node):
                return ArgumentWriter([], []).value(value, "")
            if value not in known:
                args = visit(value.args)
                kwargs = {name: visit(item) for name, item in value.kwargs.items()}
                expression = (write or call_of)(value, args, kwargs)
                is_shared = _use_count(value) > 1 and value is not root and isinstance(expression, Call)
                known[value] = Named(f"t{self.nodes.index(value)}", expression) if is_shared else expression
            return known[value]

        return visit(root)


def _use_count(node: fx.Node) -> int:
    """Return how many arguments the node is. In `x * x`, that is two for one user."""
    return sum(torch_private.pytree.tree_leaves((user.args, user.kwargs)).count(node) for user in node.users)


def call_of(node: fx.Node, args: list[Any], kwargs: dict[str, Any], name: str | None = None) -> Call:
    """Return a node as people write it: with a sign, a subscript or a method if it has one, and else as a function.

    `name` gives another operator than the node's. torch's built-in functions and methods take the same arguments as
    their operators.
    """
    name = name or name_of(node)
    first = node.args[0] if node.args else None
    if node.target is operator.getitem:
        return Call("getitem", (args[0], Index(args[1])), form=CallForm.SUBSCRIPT)
    if name == "rsub" and len(args) == 2 and not kwargs:
        name = "sub"
        args = args[::-1]
    if name in OPERATORS and not kwargs and len(args) == (1 if OPERATORS[name].precedence == SIGNING else 2):
        return Call(name, tuple(args), form=CallForm.OPERATOR)
    if name == "slice" and isinstance(first, fx.Node) and not kwargs:
        return Call("getitem", (args[0], _slice_index(node, first.meta["val"].dim())), form=CallForm.SUBSCRIPT)
    if name in operators.PROPERTIES:
        return Call(name, tuple(args), form=CallForm.ATTRIBUTE)
    method = operators.tensor_members().get(name)
    if inspect.ismethoddescriptor(method) and isinstance(first, fx.Node) and name not in _NO_METHODS:
        return Call(name, tuple(args), kwargs, CallForm.METHOD)
    for public in (f"torch.{name}", f"F.{name}", f"torch.{name.replace('_', '.', 1)}"):
        if inspect.isbuiltin(operators.find(public)):
            return Call(operators.canonical(public), tuple(args), kwargs)
    return Call(str(node.target), tuple(args), kwargs)


def _slice_index(node: fx.Node, rank: int) -> Index:
    """Return the subscript of a `slice` node, such as `[:, 2:]`."""
    arguments = arguments_of(node)
    end = arguments["end"]
    if end is not None and end >= _OPEN_END:
        end = None
    step = None if arguments["step"] == 1 else arguments["step"]
    whole_axes = [slice(None)] * (arguments["dim"] % rank)
    return Index((*whole_axes, slice(arguments["start"] or None, end, step)))


def is_view(node: fx.Node) -> bool:
    """Return whether the node's result shares an input's memory. Only the values tell, for a cast or a reshape."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    if not isinstance(node.target, torch_private.OpOverload) or torch_private.written_parameters(node.target):
        return False
    results = torch_private.tree_tensors(node.meta.get("val"))
    sources = torch_private.tree_tensors([source.meta.get("val") for source in node.all_input_nodes])
    return bool(results) and any(torch_private.is_alias_of(results[0], source) for source in sources)


def with_producer(node: fx.Node) -> list[fx.Node]:
    """Return the node. If it takes one of an operator's several results, that operator comes before it."""
    return [*node.all_input_nodes, node] if node.target is operator.getitem else [node]


def _is_random(node: fx.Node) -> bool:
    """Return whether an operator draws random numbers. Attention does only for its dropout."""
    may_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return may_draw and arguments_of(node).get("dropout_p") != 0


def _is_layer(node: fx.Node) -> bool:
    return name_of(node) in _LAYERS and any(source.op == "get_attr" for source in node.all_input_nodes)


def _is_mask(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.bool


def _may_join(node: fx.Node, inputs: Iterable[fx.Node]) -> bool:
    """Return whether a subgraph with these inputs may grow by one of them.

    A pattern starts after a model's layer, and after the views that arrange that layer's result into heads.
    """
    if node.op != "call_function" or _is_layer(node):
        return False
    if not is_view(node):
        return True
    source = node.all_input_nodes[0]
    return source in inputs or (len(source.users) == 1 and _may_join(source, inputs))


def growing(root: fx.Node) -> Iterator[Subgraph]:
    """Yield ever larger subgraphs that end in `root`. Each adds the latest input that nothing else uses.

    Masks come last, so that a rule which takes a mask is tried before the operators that compute it have joined.
    """
    subgraph = Subgraph.of(with_producer(root))
    while len(subgraph.operators) <= _MOST_OPERATORS:
        yield subgraph
        own = set(subgraph.nodes)
        private = [node for node in subgraph.inputs if own.issuperset(node.users) and _may_join(node, subgraph.inputs)]
        if not private:
            return
        latest = max(private, key=lambda node: (not _is_mask(node), node.meta["number"]))
        subgraph = Subgraph.of([*own, *with_producer(latest)])
