"""Exports a model, applies passes to its graph, and cuts out what they touched."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx, nn

from benchmark.base.errors import UsageError, one_line
from benchmark.base.worker.torch_private import erase_cast_checks
from benchmark.kernels import plain
from benchmark.models.worker.models import without_logging
from benchmark.models.worker.rewrite.editor import Editor
from benchmark.models.worker.rewrite.fuse import fuse
from benchmark.models.worker.rewrite.layout import layout

PASSES = {"fuse": fuse, "layout": layout}


@cache
def _markers() -> dict[str, Any]:
    """Define and return operators that stand for `stick` and `unstick` during export, which would take those apart."""
    library = torch.library.Library("opperf_marked", "DEF")
    library.define("stick(Tensor x) -> Tensor")
    library.define("unstick(Tensor y, int rows, int cols) -> Tensor")

    def stick(x: Tensor) -> Tensor:
        tiles = -(-x.shape[2] // plain.TILE_COLS), -(-x.shape[1] // plain.TILE_ROWS)
        return x.new_empty((x.shape[0], *tiles, plain.TILE_ROWS, plain.TILE_COLS), dtype=torch.float16)

    def unstick(y: Tensor, rows: int, cols: int) -> Tensor:
        return y.new_empty((y.shape[0], rows, cols), dtype=torch.float32)

    library.impl("stick", stick, "Meta")
    library.impl("unstick", unstick, "Meta")
    marked = torch.ops.opperf_marked
    return {"stick": marked.stick.default, "unstick": marked.unstick.default, "keeps them registered": library}


@contextlib.contextmanager
def _conversions_kept_whole() -> Iterator[None]:
    """Make `plain.stick` and `plain.unstick` call their marker operators within the block."""
    plain._stand_ins.update({name: _markers()[name] for name in ("stick", "unstick")})
    try:
        yield
    finally:
        plain._stand_ins.clear()


def capture(module: nn.Module, arguments: Sequence[Any]) -> fx.GraphModule:
    """Export the module as a graph on the same weights, in which each `stick` and `unstick` is still one call."""
    try:
        with torch.no_grad(), without_logging(), _conversions_kept_whole():
            exported = torch.export.export(module, tuple(arguments)).module(check_guards=False)
    except Exception as error:
        reason = one_line(str(error).strip().partition("\n")[0], 200)
        raise UsageError(f"--rewrite needs torch.export, which refuses this model ({reason})") from None
    functions = {_markers()["stick"]: plain.stick, _markers()["unstick"]: plain.unstick}
    erase_cast_checks(exported.graph)
    for node in exported.graph.nodes:
        if node.target in functions:
            node.target = functions[node.target]
    return fx.GraphModule(exported, exported.graph)  # without the hook that checks the inputs on every call


@dataclass
class Rewriting:
    """The graph before and after one pass, with the editor that recorded its changes."""

    before: fx.GraphModule
    after: fx.GraphModule
    editor: Editor

    def parts(self, arguments: Sequence[Any]) -> tuple[GraphPart, GraphPart, list[Any]]:
        """Return the touched operators before and after the pass, and the real inputs that both parts take."""
        touched = self.editor.touched
        before = [node for node in self.before.graph.nodes if node.name in touched]
        after = [node for node in self.after.graph.nodes if node.name in touched]
        results = [node.name for node in before if any(user.name not in touched for user in node.users)]
        successors = [self.editor.successor(name) for name in results]
        used = [source.name for node in before + after for source in node.all_input_nodes]
        inputs = [name for name in dict.fromkeys(used + successors) if name not in touched]
        values = _ValueRecorder(self.before, inputs).values(arguments)
        return GraphPart(before, inputs, results), GraphPart(after, inputs, successors), values


class GraphPart(nn.Module):
    """Some nodes of a graph, as a module.

    `forward` drops each result as soon as it can, as the model would, and is for timing. `results` returns them.
    """

    def __init__(self, nodes: Sequence[fx.Node], inputs: Sequence[str], results: Sequence[str]) -> None:
        super().__init__()
        self.forward = _nodes_as_function(nodes, inputs, ())
        self.results = _nodes_as_function(nodes, inputs, results)


def _nodes_as_function(nodes: Sequence[fx.Node], inputs: Sequence[str], results: Sequence[str]) -> Any:
    """Return a function that runs the nodes. `inputs` and `results` name the nodes that it takes and returns."""
    graph = fx.Graph()
    made = {name: graph.placeholder(f"in_{name}") for name in inputs}
    for node in nodes:
        made[node.name] = graph.node_copy(node, lambda source: made[source.name])
    graph.output(tuple(made[name] for name in results))
    return fx.GraphModule(nn.Module(), graph).forward


class _ValueRecorder(fx.Interpreter):
    """An interpreter that keeps the values of the named nodes."""

    def __init__(self, module: fx.GraphModule, names: Collection[str]) -> None:
        super().__init__(module)
        self._kept: dict[str, Any] = dict.fromkeys(names)

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node.name in self._kept:
            self._kept[node.name] = value.detach()
        return value

    def values(self, arguments: Sequence[Any]) -> list[Any]:
        """Run the graph, and return the values of the named nodes, in the order of their names."""
        with torch.no_grad():
            self.run(*arguments)
        return list(self._kept.values())


def rewrite(module: fx.GraphModule, names: Sequence[str]) -> dict[str, Rewriting]:
    """Apply the named passes in order, each to a copy of the graph that the one before left."""
    done = {}
    for name in names:
        editor = Editor(_copy(module.graph))
        PASSES[name](editor)
        editor.graph.lint()
        done[name] = Rewriting(module, fx.GraphModule(module, editor.graph), editor)
        module = done[name].after
    return done


def _copy(graph: fx.Graph) -> fx.Graph:
    """Copy a graph, and keep its nodes' names. fx renames a node that is named like a built-in at every copy."""
    copied = copy.deepcopy(graph)
    for new, original in zip(copied.nodes, graph.nodes, strict=True):
        new.name = original.name
    return copied
