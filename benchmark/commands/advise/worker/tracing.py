"""One run of a function, as a graph of the outermost operators that it calls. Each node holds its real value."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from benchmark.base.worker import torch_private
from benchmark.base.worker.torch_private import OpOverload, pytree, tree_tensors
from benchmark.models.worker.places import PlaceTracker
from benchmark.models.worker.recording import IGNORED_NAMESPACES
from benchmark.process.messages import Place
from benchmark.process.worker.devices import Device


def is_operator(node: fx.Node) -> bool:
    """Return whether a node calls one of torch's operators, unlike an input, a constant or a `getitem`."""
    return isinstance(node.target, OpOverload)


def name_of(node: fx.Node) -> str:
    """Return the name of a node's operator, such as "add", or "" if it calls none."""
    target: Any = node.target
    return target.overloadpacket.__name__ if is_operator(node) else ""


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Return a node's arguments by their names in the operator's schema, with the defaults filled in."""
    schema = torch_private.schema_of(node.target)
    defaults = {argument.name: argument.default_value for argument in schema.arguments if argument.has_default_value()}
    return defaults | torch_private.named_arguments(node.target, node.args, node.kwargs)


class FunctionTrace(torch_private.EagerDispatchMode):
    """Records a run as an fx graph. A node's `meta` has its value, time, place in the source and number.

    Tensors that are neither given nor made, such as weights, become `constants`.
    """

    def __init__(self, device: Device | None = None, module_names: Mapping[int, str] | None = None) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.constants: dict[str, Tensor] = {}
        self.spent_us = 0.0
        self._device = device
        self._places = PlaceTracker(module_names or {}, leaves_marks=False)
        self._nodes: dict[int, fx.Node] = {}  # by the id of a tensor, which its node keeps alive

    def run(self, function: Callable[[], Any], inputs: Sequence[Tensor]) -> Any:
        """Call the function without autograd, record its operators, and return its result. It closes over `inputs`."""
        for number, tensor in enumerate(inputs):
            self._hold(self.graph.placeholder(f"input_{number}"), tensor)
        # Autograd's dispatch keys are where composites fall apart; without them `linear` arrives as itself.
        with torch.no_grad(), torch_private.below_autograd(), self._places.marking(), self:
            result = function()
        self.graph.output([self.node_of(tensor) for tensor in tree_tensors(result)])
        for node in [*self.graph.nodes]:
            if node.target is operator.getitem and not node.users:
                self.graph.erase_node(node)
        self.nodes: list[fx.Node] = [*self.graph.nodes]
        for number, node in enumerate(self.nodes):
            node.meta["number"] = number
        return result

    def _hold(self, node: fx.Node, value: Any) -> None:
        """Make `node` the source of a value. Each tensor of a list or tuple gets a `getitem` node."""
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if isinstance(item, Tensor):
                    self._hold(self.graph.call_function(operator.getitem, (node, index)), item)

    def node_of(self, tensor: Tensor) -> fx.Node:
        """Return the node that last gave this tensor. One that the trace has not seen becomes a constant."""
        if id(tensor) not in self._nodes:
            self._hold(self.constant(tensor), tensor)
        return self._nodes[id(tensor)]

    def constant(self, tensor: Tensor) -> fx.Node:
        """Add a node that reads this tensor as a constant."""
        name = f"constant_{len(self.constants)}"
        self.constants[name] = tensor
        return self.graph.create_node("get_attr", name)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        start = time.perf_counter()
        result = func(*args, **kwargs)
        if self._device and self._device.wait:
            self._device.wait()
        spent_us = 1e6 * (time.perf_counter() - start)
        if func.namespace in IGNORED_NAMESPACES or _is_idle(func, args, result):
            return result
        node = self.graph.call_function(func, *pytree.tree_map_only(Tensor, self.node_of, (tuple(args), kwargs)))
        node.meta |= {"us": spent_us, "place": self._places.current}
        self.spent_us += spent_us
        self._hold(node, result)
        has_open_shape = torch.Tag.dynamic_output_shape in func.tags and not _takes_indices(args)
        node.meta["reads_values"] = has_open_shape or (result is not None and not tree_tensors(result))
        return result


def _is_idle(func: Any, args: Any, result: Any) -> bool:
    """Return whether an operator has only given back a tensor or a list that it took, as `broadcast_tensors` may."""
    results = [*map(id, tree_tensors(result))]
    is_given = any(results == [*map(id, tree_tensors(arg))] for arg in args)
    return bool(results) and is_given and not torch_private.written_parameters(func)


def _takes_indices(args: Any) -> bool:
    """Return whether these arguments index by integers. Unlike a mask, those give one shape whatever their values."""
    if len(args) != 2 or not isinstance(args[1], list):
        return False
    return all(index.itemsize > 1 for index in tree_tensors(args[1]))


def place_of(node: fx.Node) -> Place:
    """Return a node's module and source line. A `getitem` has those of the operator that it picks from."""
    if place := node.meta.get("place"):
        return place
    return place_of(node.all_input_nodes[0]) if node.all_input_nodes else Place()
