"""Cuts a range of nodes out of a graph, as a module of its own.

Weights stay weights. Every other tensor that the range reads becomes an input, and every one that later nodes read
becomes an output. The nodes before the range supply real inputs, and those after it can finish the model's run.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind

from benchmark.models.graph_summary import Span
from benchmark.models.worker.numbered import NumberedGraph, Values, with_copies


class Cut:
    """A range that has been cut out of a graph, with its inputs, its outputs and the inputs that it writes to."""

    def __init__(self, graph: NumberedGraph, span: Span) -> None:
        self.graph = graph
        self.span = span
        self.numbers = range(span.first, span.last + 1)
        self._nodes = [node for number in self.numbers for node in graph.steps[number]]
        read = dict.fromkeys(value for node in self._nodes for value in node.all_input_nodes)
        self._outside = [node for node in read if graph.number.get(node, -1) < span.first]
        self.inputs = [node for node in self._outside if node in graph.seen and node not in graph.weights]
        made = [node for node in self._nodes if node in graph.seen]
        self.outputs = [node for node in made if graph.last_use[node] > span.last] or made[-1:]
        self._replaced, written = self._plan_writes()
        self.mutated = [node for node in self.inputs if graph.seen[node].memory in written]
        self.is_random = not graph.random.isdisjoint(self.numbers)

    def _plan_writes(self) -> tuple[dict[fx.Node, Any], set[object]]:
        """Return the in-place nodes to replace, each with its new operator, and the inputs' memory that is written.

        A range that starts at `add_` would write to its input, which the whole model does not, and which some
        backends cannot. Where nothing else can see the write, `add` takes its place.
        """
        graph = self.graph
        unwritten = {graph.seen[node].memory for node in self.inputs}
        replaced: dict[fx.Node, Any] = {}
        written: set[object] = set()
        for number in self.numbers:
            for memory in graph.writes[number] & unwritten:
                unwritten.remove(memory)
                aliases = [node for node, tensor in graph.seen.items() if tensor.memory == memory]
                earlier = [node for node in aliases if graph.number.get(node, -1) < number]
                is_private = all(node in graph.number and graph.last_use[node] <= number for node in earlier)
                if is_private and number in graph.out_of_place:
                    replaced[graph.steps[number][0]] = graph.out_of_place[number]
                else:
                    written.add(memory)
        return replaced, written

    def module(self) -> fx.GraphModule:
        """Build the range as a module. Each call gives a new one, since `torch.compile` caches by a module's code."""
        graph = self.graph
        root = nn.Module()
        body = fx.Graph()
        values: Values = {node: body.placeholder(f"input_{place}") for place, node in enumerate(self.inputs)}
        for place, node in enumerate(node for node in self._outside if node not in values):
            if node not in graph.weights:
                values[node] = graph.constants[node]
                continue
            name = f"weight_{place}"
            weight = graph.given[node]
            if graph.weights[node] == InputKind.PARAMETER:
                root.register_parameter(name, nn.Parameter(weight, requires_grad=False))
            elif isinstance(weight, Tensor):
                root.register_buffer(name, weight)
            else:
                setattr(root, name, weight)
            values[node] = body.get_attr(name)
        for node in self._nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = body.create_node("call_function", self._replaced.get(node, node.target), args, kwargs)
        body.output(tuple(values[node] for node in self.outputs))
        return fx.GraphModule(root, body).eval()

    def reach(self) -> Values:
        """Run the model up to the range, and return the values that are alive there."""
        return self.graph.run(self.graph.start(), range(self.span.first))

    def examples(self) -> Values:
        """Return the real tensors that the range gets as inputs when the model runs."""
        values = self.reach()
        return {node: values[node] for node in self.inputs}

    def arguments(self, examples: Values) -> tuple[Any, ...]:
        """Return the arguments for one call. Inputs that it writes to are copied, so the examples stay as they are."""
        return tuple(with_copies(examples, self.mutated).values())

    def finish(self, values: Values, results: list[Any]) -> Values:
        """Run the rest of the model, from the values that `reach` gave and the range's results."""
        for node, result in zip(self.outputs, results, strict=True):
            stride = self.graph.seen[node].stride
            if stride is not None and result.stride() != stride and 0 not in stride:  # a later view may depend on it
                result = result.new_empty_strided(result.shape, stride).copy_(result)
            values[node] = result
        return self.graph.run(values, range(self.span.last + 1, len(self.graph.steps)))

    def save(self, path: str) -> None:
        """Export the range with its real inputs, and save it as a .pt2 file."""
        with torch.no_grad():
            torch.export.save(torch.export.export(self.module(), self.arguments(self.examples())), path)
