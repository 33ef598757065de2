"""`torch.export`, for the backends that compile ahead of time."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from benchmark.backends.interface import Arguments, Lowered, LoweringRequest, distinct, per_shape, signature
from benchmark.base.errors import Unsupported, one_line
from benchmark.base.vocabulary import Flag
from benchmark.base.worker.torch_private import pytree, tree_tensors


class _OnTensors(torch.nn.Module):
    """Takes each distinct tensor of the arguments, and holds the rest of them as constants."""

    def __init__(self, function: Callable[..., Any], example: Arguments) -> None:
        super().__init__()
        self.function = function  # a module's weights stay weights
        leaves, self.structure = pytree.tree_flatten(example)
        numbers = {id(tensor): number for number, tensor in enumerate(inputs_of(example))}
        self.leaves = [(numbers[id(leaf)], None) if id(leaf) in numbers else (None, leaf) for leaf in leaves]

    def forward(self, *tensors: torch.Tensor) -> Any:
        leaves = [constant if number is None else tensors[number] for number, constant in self.leaves]
        return self.function(*pytree.tree_unflatten(leaves, self.structure))


def inputs_of(arguments: Arguments) -> tuple[torch.Tensor, ...]:
    """The arguments of an exported program."""
    return tuple({id(tensor): tensor for tensor in tree_tensors(arguments)}.values())


def ahead_of_time(
    name: str, request: LoweringRequest, build: Callable[[ExportedProgram], Lowered], dynamic: bool
) -> Lowered:
    """One program in which the sizes that differ between examples are dynamic; failing that, one a shape."""
    examples = distinct(request.examples)
    if not inputs_of(examples[0]):
        raise Unsupported(f"{name} would compute a call without input tensors once, as a constant; use inductor")
    if len(examples) > 1 and (program := _for_all(request.function, examples, dynamic)):
        return _with_dynamic(build(program), True)

    def lower(one: LoweringRequest) -> Lowered:
        try:
            program = _export(one.function, one.examples, dynamic)
        except Exception as error:
            reason = one_line(str(error).strip().partition("\n")[0], 200)
            raise Unsupported(f"{name} needs torch.export, which refuses this ({reason}); use inductor") from None
        return _with_dynamic(build(program), dynamic)

    lowered = per_shape(request, lower)
    return replace(lowered, flags=[*lowered.flags, Flag.PER_SHAPE]) if len(examples) > 1 else lowered


def _with_dynamic(lowered: Lowered, dynamic: bool) -> Lowered:
    return replace(lowered, options={"dynamic": dynamic, **lowered.options})


def _export(function: Callable[..., Any], examples: Sequence[Arguments], dynamic: bool) -> ExportedProgram:
    # Export takes a size of 1 for a constant, so the largest example leaves most room.
    largest = max(examples, key=lambda example: sum(tensor.numel() for tensor in inputs_of(example)))
    shapes = tuple(
        {dim: Dim.AUTO for dim in range(same[0].dim()) if dynamic or len({t.shape[dim] for t in same}) > 1}
        for same in zip(*map(inputs_of, examples), strict=True)
    )
    module = _OnTensors(function, largest)
    return torch.export.export(module, inputs_of(largest), dynamic_shapes=(shapes,) if any(shapes) else None)


def _for_all(function: Callable[..., Any], examples: Sequence[Arguments], dynamic: bool) -> ExportedProgram | None:
    """Compiled code does not check its inputs, so each example must pass the exported program's own checks."""

    def all_but_sizes(example: Arguments) -> str:
        return signature(pytree.tree_map_only(torch.Tensor, lambda t: (t.dtype, t.dim()), example))

    if len(set(map(all_but_sizes, examples))) > 1:
        return None
    try:
        program = _export(function, examples, dynamic)
        checked = program.module()
        for example in examples:
            checked(*inputs_of(example))
    except Exception:
        return None
    # The checks let sizes of 0 and 1 through, though the graph was traced on the assumption that there are none.
    placeholders = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    for example in examples:
        tensors = inputs_of(example)
        for traced, tensor in zip(placeholders[-len(tensors) :], tensors, strict=True):
            if any(size < 2 and not isinstance(s, int) for size, s in zip(tensor.shape, traced.shape, strict=True)):
                return None
    return program


def cache_content(program: ExportedProgram) -> tuple[Any, ...]:
    """All that decides what a compiler makes of the program, weights included."""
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
