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
    return isinstance(node.target, OpOverload)


def name_of(node: fx.Node) -> str:
    target: Any = node.target
    return target.overloadpacket.__name__ if is_operator(node) else ""


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """By name, with the defaults."""
    schema = torch_private.schema_of(node.target)
    defaults = {one.name: one.default_value for one in schema.arguments if one.has_default_value()}
    return defaults | torch_private.named_arguments(node.target, node.args, node.kwargs)


class FunctionTrace(torch_private.EagerDispatchMode):
    """Tensors that are neither given nor made, such as weights, become `constants`."""

    def __init__(self, device: Device | None = None, module_names: Mapping[int, str] | None = None) -> None:
        super().__init__()
        self.graph, self.constants = fx.Graph(), dict[str, Tensor]()
        self.spent_us = 0.0
        self._device, self._places = device, PlaceTracker(module_names or {}, leaves_marks=False)
        self._nodes: dict[int, fx.Node] = {}  # by the id of a tensor, which its node keeps alive

    def run(self, function: Callable[[], Any], inputs: Sequence[Tensor]) -> Any:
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
        for place, node in enumerate(self.nodes):
            node.meta["number"] = place
        return result

    def _hold(self, node: fx.Node, value: Any) -> None:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        for place, item in enumerate(value) if isinstance(value, list | tuple) else ():
            if isinstance(item, Tensor):
                self._hold(self.graph.call_function(operator.getitem, (node, place)), item)

    def node_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            self._hold(self.constant(tensor), tensor)
        return self._nodes[id(tensor)]

    def constant(self, tensor: Tensor) -> fx.Node:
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
        is_idle = any(result is one for one in args) and not torch_private.written_parameters(func)
        if func.namespace in IGNORED_NAMESPACES or (is_idle and isinstance(result, Tensor)):
            return result
        node = self.graph.call_function(func, *pytree.tree_map_only(Tensor, self.node_of, (tuple(args), kwargs)))
        node.meta |= {"us": spent_us, "place": self._places.current}
        self.spent_us += spent_us
        self._hold(node, result)
        has_open_shape = torch.Tag.dynamic_output_shape in func.tags and not _takes_indices(args)
        node.meta["reads_values"] = has_open_shape or (result is not None and not tree_tensors(result))
        return result


def _takes_indices(args: Any) -> bool:
    """Such indexing, unlike that by a mask, gives one shape whatever the values."""
    return len(args) == 2 and isinstance(args[1], list) and all(one.itemsize > 1 for one in tree_tensors(args[1]))


def place_of(node: fx.Node) -> Place:
    return node.meta.get("place") or (place_of(node.all_input_nodes[0]) if node.all_input_nodes else Place())
