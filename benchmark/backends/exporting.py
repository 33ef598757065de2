"""Exports a function with `torch.export`, for the backends that compile ahead of time."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from benchmark.backends.interface import (
    Arguments,
    Lowered,
    LoweringRequest,
    distinct_examples,
    lower_per_shape,
    signature,
)
from benchmark.base.errors import Unsupported, one_line
from benchmark.base.vocabulary import Flag
from benchmark.base.worker.torch_private import pytree, tree_tensors


class _TensorsOnly(torch.nn.Module):
    """A function as a module that takes only the distinct tensors of its arguments. The rest are constants."""

    def __init__(self, function: Callable[..., Any], example: Arguments) -> None:
        super().__init__()
        self.function = function  # a module's weights stay weights
        leaves, self.structure = pytree.tree_flatten(example)
        numbers = {id(tensor): number for number, tensor in enumerate(distinct_tensors(example))}
        self.leaves = [(numbers[id(leaf)], None) if id(leaf) in numbers else (None, leaf) for leaf in leaves]

    def forward(self, *tensors: torch.Tensor) -> Any:
        leaves = [constant if number is None else tensors[number] for number, constant in self.leaves]
        return self.function(*pytree.tree_unflatten(leaves, self.structure))


def distinct_tensors(arguments: Arguments) -> tuple[torch.Tensor, ...]:
    """Return each tensor among the arguments once. These are the inputs of the exported program."""
    return tuple({id(tensor): tensor for tensor in tree_tensors(arguments)}.values())


def lower_ahead_of_time(
    name: str, request: LoweringRequest, build: Callable[[ExportedProgram], Lowered], dynamic: bool
) -> Lowered:
    """Export the request's function, and have `build` compile the program.

    If it can, it exports one program, in which the sizes that differ between the examples are dynamic. Failing that, it
    exports one for each shape.
    """
    examples = distinct_examples(request.examples)
    if not distinct_tensors(examples[0]):
        raise Unsupported(f"{name} would compute a call without input tensors once, as a constant; use inductor")
    if len(examples) > 1 and (program := _export_for_all(request.function, examples, dynamic)):
        return _with_dynamic(build(program), True)

    def lower(single: LoweringRequest) -> Lowered:
        try:
            program = _export(single.function, single.examples, dynamic)
        except Exception as error:
            reason = one_line(str(error).strip().partition("\n")[0], 200)
            raise Unsupported(f"{name} needs torch.export, which refuses this ({reason}); use inductor") from None
        return _with_dynamic(build(program), dynamic)

    lowered = lower_per_shape(request, lower)
    return replace(lowered, flags=[*lowered.flags, Flag.PER_SHAPE]) if len(examples) > 1 else lowered


def _with_dynamic(lowered: Lowered, dynamic: bool) -> Lowered:
    """Return `lowered` with `dynamic` among its recorded options."""
    return replace(lowered, options={"dynamic": dynamic, **lowered.options})


def _export(function: Callable[..., Any], examples: Sequence[Arguments], dynamic: bool) -> ExportedProgram:
    # Export takes a size of 1 for a constant, so the largest example leaves most room.
    """Export the function. The sizes that differ between the examples are dynamic, or all sizes with `dynamic`."""
    largest = max(examples, key=lambda example: sum(tensor.numel() for tensor in distinct_tensors(example)))
    shapes = []
    for versions in zip(*map(distinct_tensors, examples), strict=True):  # one input, as each example has it
        sizes = [{tensor.shape[dim] for tensor in versions} for dim in range(versions[0].dim())]
        shapes.append({dim: Dim.AUTO for dim, seen in enumerate(sizes) if dynamic or len(seen) > 1})
    module = _TensorsOnly(function, largest)
    return torch.export.export(
        module, distinct_tensors(largest), dynamic_shapes=(tuple(shapes),) if any(shapes) else None
    )


def _export_for_all(
    function: Callable[..., Any], examples: Sequence[Arguments], dynamic: bool
) -> ExportedProgram | None:
    """Return one exported program that is right for every example, or None if there is none.

    Compiled code does not check its inputs, so each example must pass the exported program's own checks.
    """

    def all_but_sizes(example: Arguments) -> str:
        return signature(pytree.tree_map_only(torch.Tensor, lambda t: (t.dtype, t.dim()), example))

    if len(set(map(all_but_sizes, examples))) > 1:
        return None
    try:
        program = _export(function, examples, dynamic)
        checked = program.module()
        for example in examples:
            checked(*distinct_tensors(example))
    except Exception:
        return None
    # The checks let sizes of 0 and 1 through, though the graph was traced on the assumption that there are none.
    placeholders = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    for example in examples:
        tensors = distinct_tensors(example)
        for traced, tensor in zip(placeholders[-len(tensors) :], tensors, strict=True):
            for size, traced_size in zip(tensor.shape, traced.shape, strict=True):
                if size < 2 and not isinstance(traced_size, int):
                    return None
    return program


def cache_content(program: ExportedProgram) -> tuple[Any, ...]:
    """Return all that decides what a compiler makes of the program, weights included, for use as a cache key."""
    text = program.graph_module.print_readable(print_output=False, include_stride=True, include_device=True)
    weights = hashlib.sha256()
    for value in (*program.state_dict.values(), *program.constants.values()):
        if isinstance(value, torch.Tensor):
            dense = value.detach().to_dense().cpu()
            flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).flatten()
            weights.update((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr()) if flat.nbytes else b"")
    code = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    kinds = [spec.kind.name for spec in (*program.graph_signature.input_specs, *program.graph_signature.output_specs)]
    return code, kinds, str(program.range_constraints), str(program.call_spec.out_spec), weights.hexdigest()
