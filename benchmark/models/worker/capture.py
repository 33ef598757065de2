"""`torch.export`, once: the graph that every backend is given."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from benchmark.base.errors import UsageError, describe, one_line
from benchmark.base.worker.torch_private import pytree, tree_tensors
from benchmark.calls.worker import outputs
from benchmark.models.graph_summary import NodeSummary
from benchmark.models.range_cases import Origin
from benchmark.models.worker.models import load_model, without_logging
from benchmark.models.worker.numbered import ROOT, NumberedGraph

_held: list[tuple[Origin, NumberedGraph]] = []


class _Flat(nn.Module):
    """Takes and returns only tensors, so that the saved program needs none of the model's classes."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        super().__init__()
        self.add_module(ROOT, module)
        leaves, self.structure = pytree.tree_flatten(args)
        self.leaves = [(isinstance(leaf, Tensor), None if isinstance(leaf, Tensor) else leaf) for leaf in leaves]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        leaves = [next(given) if is_tensor else constant for is_tensor, constant in self.leaves]
        result = getattr(self, ROOT)(*pytree.tree_unflatten(leaves, self.structure))
        return tuple(outputs.tensors_in(pytree.tree_leaves(result)))


def export(module: nn.Module, args: tuple[Any, ...]) -> ExportedProgram:
    tensors = tuple(tree_tensors(args))
    with torch.no_grad(), without_logging():
        return torch.export.export(_Flat(module, args), tensors)


def numbered_graph(origin: Origin) -> NumberedGraph:
    if not _held or _held[0][0] != origin:
        _held[:] = [(origin, NumberedGraph(_shared(origin) or _captured(origin)))]
    return _held[0][1]


def nodes_of(origin: Origin) -> list[NodeSummary]:
    if not (nodes := numbered_graph(origin).describe()):
        raise UsageError(f"{origin.model} calls no operator")
    return nodes


def _shared(origin: Origin) -> ExportedProgram | None:
    """None also if the file names operators that exist only once the model has been built."""
    if origin.file and os.path.exists(origin.file):
        with contextlib.suppress(Exception):
            return torch.export.load(origin.file)
    return None


def _captured(origin: Origin) -> ExportedProgram:
    module, args = load_model(origin.model, dict(origin.variables), origin.device, origin.dtype, origin.seed)
    try:
        program = export(module, args)
    except Exception as error:
        reason = one_line(describe(error), 240)
        raise UsageError(f"torch.export cannot capture {origin.model} ({reason}); opperf model still works") from None
    # A wrapper of ours is no part of a module's path.
    if type(module).__module__.startswith("benchmark.models.worker."):
        for stack in (node.meta.get("nn_module_stack") or {} for node in program.graph.nodes):
            stack |= {
                key: (re.sub(rf"^{ROOT}\.model\b", f"{ROOT}_", path), kind) for key, (path, kind) in stack.items()
            }
    if origin.file:
        with contextlib.suppress(Exception):  # the other workers then capture for themselves
            torch.export.save(program, unfinished := f"{origin.file}.part.pt2")
            os.replace(unfinished, origin.file)
    return program
