"""Lets passes edit an exported graph safely.

The graph is not functional: it has views and in-place operators. So before a pass removes or merges nodes, it has to
know which memory is written to in between.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from benchmark.base.worker.torch_private import (
    OpOverload,
    is_erased,
    named_arguments,
    pytree,
    tree_tensors,
    written_parameters,
)
from benchmark.kernels import plain

_PURE = (operator.getitem, plain.stick, plain.unstick)  # they have no schema, but write to nothing


def value_of(node: Any) -> Tensor | None:
    """Return the fake tensor that export left on a node, or None if it is no node with one dense tensor."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value if isinstance(value, Tensor) and value.layout == torch.strided else None


def _storages(nodes: Iterable[fx.Node]) -> set[StorageWeakRef]:
    """Return the storages of the nodes' fake tensors. Views of one tensor have the same storage."""
    tensors = tree_tensors([node.meta.get("val") for node in nodes])
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if tensor.layout == torch.strided}


def _written_by(node: fx.Node) -> list[fx.Node]:
    """Return the inputs that a node may write to. Without a schema, as for a nested graph, that is all of them."""
    if node.op in ("placeholder", "get_attr", "output") or node.target in _PURE:
        return []
    if not isinstance(node.target, OpOverload):
        return node.all_input_nodes
    given = named_arguments(node.target, node.args, node.kwargs)
    written = [given.get(name) for name in written_parameters(node.target)]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, fx.Node)]


class Editor:
    """A graph under one pass, with its writes to memory and a record of what has been changed.

    Nodes keep their names, so that the same part can be found in the graph before and after.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.counts: Counter[str] = Counter()  # of what was done, in words
        self.touched: set[str] = set()  # the names of the nodes that were changed or erased
        self._successors: dict[str, str] = {}
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._writes = [(node, written) for node in graph.nodes if (written := _storages(_written_by(node)))]
        self._returned = _storages(graph.output_node().all_input_nodes)
        self._given = _storages(node for node in graph.nodes if node.op in ("placeholder", "get_attr"))

    def calls(self) -> list[fx.Node]:
        """Return the nodes that call a function, as a list, so that a loop over it may edit the graph."""
        return [node for node in self.graph.nodes if node.op == "call_function"]

    def is_written(self, nodes: Iterable[fx.Node], after: Iterable[fx.Node], before: fx.Node | None = None) -> bool:
        """Return whether the memory of `nodes` is written to, through any view, after the first of `after`.

        With `before`, only writes ahead of that node count.
        """
        first = min(self._places[node] for node in after)
        last = self._places[before] if before else len(self._places)
        storages = _storages(nodes)
        return any(first < self._places[node] < last and storages & written for node, written in self._writes)

    def writes_to(self, nodes: Iterable[fx.Node], first: fx.Node, last: fx.Node) -> bool:
        """Return whether `first`, `last` or a node between them writes to the memory of `nodes`."""
        places = range(self._places[first], self._places[last] + 1)
        storages = _storages(nodes)
        return any(self._places[node] in places and storages & written for node, written in self._writes)

    def can_share(self, node: fx.Node, earlier: fx.Node) -> bool:
        """Return whether `node` may be replaced by `earlier`, and so come to share its memory.

        An output of the model must not become an alias of another output, of an input or of a weight. Writes in place
        are not checked here; see `is_written`.
        """
        storages, earlier_storages = _storages([node]), _storages([earlier])
        if storages == earlier_storages:
            return True
        return not (storages & self._returned and earlier_storages & (self._returned | self._given))

    def replace(self, node: fx.Node, earlier: fx.Node) -> None:
        """Make all users of `node` use `earlier`, and erase `node`."""
        if _storages([node]) & self._returned:
            self._returned |= _storages([earlier])
        node.replace_all_uses_with(earlier)
        self._successors[node.name] = earlier.name
        self.erase_unused([node])

    def retarget(self, node: fx.Node, function: Callable[..., Any], *args: Any) -> None:
        """Make a node call another function, with these arguments."""
        node.target, node.args, node.kwargs = function, args, {}
        self.touched.add(node.name)

    def erase_unused(self, nodes: Iterable[fx.Node]) -> None:
        """Erase those of the nodes that have no users. List each node before the ones that it uses."""
        for node in nodes:
            if not node.users and not is_erased(node):
                self.graph.erase_node(node)
                self.touched.add(node.name)

    def successor(self, name: str) -> str:
        """Return the name of the node that now holds the named node's value."""
        while name in self._successors:
            name = self._successors[name]
        return name
