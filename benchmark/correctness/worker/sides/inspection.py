"""Reads what a call has done: its outputs' values and forms, the memory that they share, and what it has written to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from benchmark.calls.worker import outputs
from benchmark.calls.worker.inputs import duplicate, memory_of
from benchmark.calls.worker.mutation import geometry_of
from benchmark.correctness.messages import OutputForm
from benchmark.correctness.worker.distance import output_name


def is_safe_to_read(leaf: Any) -> bool:
    """Return whether an output is no subclass of Tensor. Reading one would run its code, and any work it put off."""
    return not isinstance(leaf, Tensor) or type(leaf) in (Tensor, nn.Parameter)


def copy_outputs(result: Any) -> dict[str, Tensor]:
    """Return copies of a call's outputs, on the CPU and by name. Those that are no numbers are left out."""
    leaves = outputs.leaves(result)
    copies = {}
    for number, leaf in enumerate(leaves):
        if is_safe_to_read(leaf) and (tensors := outputs.plain(leaf)):
            copies[output_name(number, len(leaves))] = tensors[0].clone()
    return copies


def form_of(leaf: Any) -> OutputForm:
    """Return an output's type and, for a tensor or another library's array, its dtype, shape and device."""
    if isinstance(leaf, Tensor):
        if is_safe_to_read(leaf):
            shape = [] if leaf.is_nested else list(leaf.shape)
            return OutputForm("Tensor", str(leaf.dtype).removeprefix("torch."), shape, str(leaf.device))
    elif hasattr(leaf, "shape") and (tensors := outputs.plain(leaf)):
        return form_of(tensors[0])._replace(type=type(leaf).__name__)
    return OutputForm(type(leaf).__name__, "", [], "")


def find_aliases(result: Any, given: Mapping[str, Tensor]) -> tuple[str, ...]:
    """Return a sentence for each output that shares memory with a given tensor or with an earlier output.

    Outputs may be parts of one allocation, so two of them count as shared only if they start at the same address.
    """
    leaves = outputs.leaves(result)
    dense = {name: tensor for name, tensor in given.items() if tensor.layout == torch.strided}
    earlier: dict[str, Tensor] = {}
    aliases = []
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and is_safe_to_read(leaf) and leaf.layout == torch.strided and leaf.numel():
            name = output_name(number, len(leaves))
            storage = leaf.untyped_storage().data_ptr()
            shared = [other for other, tensor in dense.items() if tensor.untyped_storage().data_ptr() == storage]
            shared += [other for other, output in earlier.items() if output.data_ptr() == leaf.data_ptr()]
            aliases += [f"{name} shares memory with {other}" for other in shared]
            earlier[name] = leaf
    return tuple(aliases)


@contextlib.contextmanager
def restoring(tensors: Mapping[str, Tensor]) -> Iterator[Callable[[], list[str]]]:
    """Undo any change to the tensors on leaving. Yields a function that names those that have changed so far."""
    saved = {name: duplicate(tensor) for name, tensor in tensors.items() if tensor.layout == torch.strided}

    def changed() -> list[str]:
        return [name for name, before in saved.items() if not _is_unchanged(tensors[name], before)]

    try:
        yield changed
    finally:
        for name in changed():
            with torch.no_grad():
                if geometry_of(tensors[name]) == geometry_of(saved[name]):
                    memory_of(tensors[name]).copy_(memory_of(saved[name]))
                else:
                    tensors[name].set_(saved[name])  # type: ignore[call-overload]


def _is_unchanged(tensor: Tensor, before: Tensor) -> bool:
    """Return whether a tensor is as it was, bit for bit, and in the memory between its elements too."""
    if geometry_of(tensor) != geometry_of(before):
        return False
    return not before.numel() or torch.equal(memory_of(tensor).view(torch.uint8), memory_of(before).view(torch.uint8))
