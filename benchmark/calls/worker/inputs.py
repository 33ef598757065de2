"""Builds the tensor that a resolved `T` describes, and copies and converts tensors without changing their layout."""

from __future__ import annotations

import math
import operator
import pickle
from typing import Any

import torch
from torch import Tensor

from benchmark.base.dtypes import dtype_of, find_dtype
from benchmark.base.settings import device_name
from benchmark.base.worker.torch_private import map_tensors_of_module
from benchmark.calls.tensor_spec import SPARSE_LAYOUTS, T, storage_elements, strides_of
from benchmark.calls.tree import RUN_DTYPE, SCALING_CONSTANTS, Symbol
from benchmark.calls.worker import operators, values
from benchmark.calls.worker.borrowed import BorrowedTensor
from benchmark.process.worker.loading import TENSORS

SPARSE_DENSITY = 0.01  # of a sparse tensor that names none
_MASK_STREAM = 53  # added to an input's stream, so that which elements are zero does not depend on their values
_VARIANT_STREAMS = 1009  # between the streams of two variants; more than a call usually has inputs
_MOST_BLOCK_SIZE = 16  # along each side of a block of the layouts sparse_bsr and sparse_bsc


def torch_dtype(name: object) -> torch.dtype:
    """Return torch's dtype for any of its names, such as `f32`."""
    return getattr(torch, dtype_of(name).name)


def constant(symbol: Symbol) -> Any:
    """Return the object of torch's that a symbol names."""
    if symbol == RUN_DTYPE:  # in a call that has not been resolved
        return torch.get_default_dtype()
    if symbol.name in SCALING_CONSTANTS:
        return operator.attrgetter(symbol.name)(torch.nn.functional)
    if "." in symbol.name:
        return operators.resolve(symbol.name)
    return torch_dtype(symbol.name) if find_dtype(symbol.name) else getattr(torch, symbol.name)


def stream_of(number: int, variant: int) -> int:
    """Return the stream of random numbers for an input. Variant 0 has its usual values."""
    return number + variant * _VARIANT_STREAMS


def build(spec: T, device: str, seed: int, stream: int) -> Tensor:
    """Build the tensor of `spec`, on `device` unless it names its own.

    Equal arguments give equal values. Strides change where the values lie, not what they are.
    """
    device = spec.device or device
    if spec.values in TENSORS:
        return _from_user(spec, device, TENSORS[spec.values])
    if spec.layout in SPARSE_LAYOUTS:
        return _sparse(spec, spec.layout, seed, stream).to(device)
    if spec.layout == "mkldnn":
        return _contiguous_values(spec, device, seed, stream).to_mkldnn()
    distinct = [min(size, 1) if step == 0 else size for size, step in zip(spec.shape, strides_of(spec), strict=True)]
    return strided(spec, device, _contiguous_values(spec._with(shape=distinct, layout=None), device, seed, stream))


def _from_user(spec: T, device: str, source: BorrowedTensor | bytes) -> Tensor:
    """Return a tensor that the user gave: the very one if it is borrowed and needs no conversion, else a copy."""
    if isinstance(source, BorrowedTensor):
        borrowed = source.itself()
        if borrowed is not None and _is_placed(borrowed, device, spec.dtype):
            return borrowed
        copy = source.original.clone()
    else:
        copy = pickle.loads(source)
    copy = copy.to(device, torch_dtype(spec.dtype))
    return strided(spec, device, copy) if copy.layout == torch.strided else copy


def _sparse(spec: T, layout: str, seed: int, stream: int) -> Tensor:
    """Build a sparse tensor on the CPU."""
    density = SPARSE_DENSITY if spec.density is None else spec.density
    dense = _contiguous_values(spec._with(density=density), "cpu", seed, stream)
    block_size = None
    if layout in ("sparse_bsr", "sparse_bsc"):
        block_size = tuple(math.gcd(size, _MOST_BLOCK_SIZE) for size in spec.shape[-2:])
    return dense.to_sparse(layout=getattr(torch, layout), blocksize=block_size)


def _is_placed(tensor: Tensor, device: str | None, dtype: object) -> bool:
    """Return whether the tensor is on this device and has this dtype. None allows any."""
    return (dtype is None or tensor.dtype == torch_dtype(dtype)) and device in (None, device_name(tensor.device))


def strided(spec: T, device: str, content: Tensor) -> Tensor:
    """Return `content` with the strides and offset of `spec`. Along a stride of 0, only its first element is used."""
    strides = strides_of(spec)
    if content.shape == spec.shape and content.stride() == strides and not spec.offset:
        return content
    storage = torch.zeros(storage_elements(spec), dtype=content.dtype, device=device)
    content = content[tuple(slice(1 if step == 0 else None) for step in strides)]
    storage.as_strided(content.shape, strides, spec.offset or 0).copy_(content)
    return storage.as_strided(spec.shape, strides, spec.offset or 0).detach()


def _contiguous_values(spec: T, device: str, seed: int, stream: int) -> Tensor:
    """Return the values of `spec` as a contiguous tensor that owns its memory."""
    dtype = torch_dtype(spec.dtype)
    count = math.prod(spec.shape)
    if isinstance(spec.values, str):
        generate = values.find_generator(spec.values)
        block = generate(values.noise(count, seed, stream).double().reshape(spec.shape)).reshape(-1)
        if spec.values == "sorted" and not (dtype.is_floating_point or dtype.is_complex):
            block = (block + 1) * 50  # from (-1, 1) to (0, 100), since integers would all round to 0
    else:
        assert spec.values is not None
        block = values.in_range(min(count, values.PERIOD), *spec.values, dtype, seed, stream)
    if spec.scale is not None:
        block = block.to(torch.complex128 if block.is_complex() else torch.float64) * spec.scale
    if spec.density is not None:
        kept = values.noise(len(block), seed, stream + _MASK_STREAM) < spec.density
        block = torch.where(kept, torch.ones_like(block) if dtype == torch.bool else block, torch.zeros_like(block))
    block = block.to(dtype)
    if len(block) == count:
        return block.reshape(spec.shape).to(device).detach()
    # A tensor that is longer than the period of the random numbers repeats the block.
    result = torch.empty(count, dtype=dtype, device=device)
    block = block.to(device)
    whole = count - count % len(block)
    result[:whole].view(-1, len(block)).copy_(block)
    result[whole:].copy_(block[: count - whole])
    return result.view(spec.shape).detach()


def placed(tensor: Tensor, device: str | None, dtype: str) -> Tensor:
    """Return the tensor on `device`, and in `dtype` if it is float32. Any other was someone's choice, and stays."""
    return tensor.to(device, torch_dtype(dtype) if tensor.dtype == torch.float32 else tensor.dtype)


def place(module: torch.nn.Module, device: str | None, dtype: str) -> None:
    """Move a module's parameters and buffers to `device`, and convert the float32 ones to `dtype`."""
    map_tensors_of_module(module, lambda tensor: placed(tensor, device, _weight_dtype(dtype)))


def is_in_place(module: torch.nn.Module, device: str | None, dtype: str) -> bool:
    """Return whether `place` would change nothing."""
    return all(
        _is_placed(tensor, device, _weight_dtype(dtype) if tensor.dtype == torch.float32 else None)
        for tensor in (*module.parameters(), *module.buffers())
    )


def _weight_dtype(dtype: str) -> str:
    """Return the dtype of weights in a run of `dtype`. They stay floating in a run of integers."""
    return dtype if dtype_of(dtype).kind in ("float", "complex") else "float32"


def memory_of(tensor: Tensor) -> Tensor:
    """Return a dense tensor's whole storage as a flat tensor."""
    return tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def duplicate(tensor: Tensor) -> Tensor:
    """Return a copy with the same strides and offset, which `clone` does not promise."""
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def gradient_for(output: Tensor, seed: int, stream: int) -> Tensor:
    """Return a gradient of the output's shape, and of its memory format where it has one."""
    if output.layout != torch.strided or output.is_nested:
        return output.detach().clone()
    spec = T(list(output.shape), output.dtype, values=(0.5, 1))
    gradient = _contiguous_values(spec, str(output.device), seed, stream)
    return gradient if output.is_contiguous() else torch.empty_like(output).copy_(gradient)
