"""Exports a model once with `torch.export`, so that every backend and every worker is given the same graph."""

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

_latest: tuple[Origin, NumberedGraph] | None = None


class _Flat(nn.Module):
    """A model as a module that takes and returns only tensors, so that the saved program needs none of its classes."""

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
    """Export a module for inference, as a program that takes and returns only tensors."""
    tensors = tuple(tree_tensors(args))
    with torch.no_grad(), without_logging():
        return torch.export.export(_Flat(module, args), tensors)


def numbered_graph(origin: Origin) -> NumberedGraph:
    """Return the model's graph. The latest one is kept, so that a worker exports or loads it only once."""
    global _latest
    if _latest is None or _latest[0] != origin:
        _latest = origin, NumberedGraph(_load_saved(origin) or _export_and_save(origin))
    return _latest[1]


def describe_nodes(origin: Origin) -> list[NodeSummary]:
    """Return a summary of each node of the model's graph. Raises `UsageError` if it has none."""
    if not (nodes := numbered_graph(origin).describe()):
        raise UsageError(f"{origin.model} calls no operator")
    return nodes


def _load_saved(origin: Origin) -> ExportedProgram | None:
    """Return the program that another worker has saved, or None if there is none that loads.

    A file does not load if it names operators that exist only once the model has been built.
    """
    if origin.file and os.path.exists(origin.file):
        with contextlib.suppress(Exception):
            return torch.export.load(origin.file)
    return None


def _export_and_save(origin: Origin) -> ExportedProgram:
    """Build and export the model, and save the program in the origin's file, if it names one."""
    module, args = load_model(origin.model, dict(origin.variables), origin.device, origin.dtype, origin.seed)
    try:
        program = export(module, args)
    except Exception as error:
        reason = one_line(describe(error), 240)
        raise UsageError(f"torch.export cannot capture {origin.model} ({reason}); opperf model still works") from None
    # A wrapper that opperf has put around the model is no part of a module's path.
    if type(module).__module__.startswith("benchmark.models.worker."):
        for node in program.graph.nodes:
            stack = node.meta.get("nn_module_stack") or {}
            stack |= {
                key: (re.sub(rf"^{ROOT}\.model\b", f"{ROOT}_", path), kind) for key, (path, kind) in stack.items()
            }
    if origin.file:
        with contextlib.suppress(Exception):  # the other workers then capture for themselves
            unfinished = f"{origin.file}.part.pt2"
            torch.export.save(program, unfinished)
            os.replace(unfinished, origin.file)
    return program
