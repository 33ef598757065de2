"""Builds the tensor that a resolved `T` describes."""

from __future__ import annotations

import math
import pickle
from typing import Any

import torch
from torch import Tensor

from benchmark.base.dtypes import dtype_of, find_dtype
from benchmark.base.settings import device_name
from benchmark.base.worker.torch_private import map_tensors_of_module
from benchmark.calls.tensor_spec import SPARSE_LAYOUTS, T, storage_elements, strides_of
from benchmark.calls.tree import Symbol
from benchmark.calls.worker import operators, values
from benchmark.calls.worker.borrowed import BorrowedTensor
from benchmark.process.worker.loading import TENSORS
from benchmark.rules.domains import GENERATORS

SPARSE_DENSITY = 0.01
_MASK_STREAM = 53
_VARIANT_STREAMS = 1009


def torch_dtype(name: object) -> torch.dtype:
    return getattr(torch, dtype_of(name).name)


def constant(symbol: Symbol) -> Any:
    if "." in symbol.name:
        return operators.resolve(symbol.name)
    return torch_dtype(symbol.name) if find_dtype(symbol.name) else getattr(torch, symbol.name)


def stream_of(number: int, variant: int) -> int:
    """Return the stream of random numbers for an input. Variant 0 has its usual values."""
    return number + variant * _VARIANT_STREAMS


def build(spec: T, device: str, seed: int, stream: int) -> Tensor:
    """Equal arguments give equal values. Strides change where the values lie, not what they are."""
    device = spec.device or device
    if spec.values in TENSORS:
        source = TENSORS[spec.values]
        if (
            isinstance(source, BorrowedTensor)
            and (own := source.itself()) is not None
            and _is_placed(own, device, spec.dtype)
        ):
            return own
        given = source.original.clone() if isinstance(source, BorrowedTensor) else pickle.loads(source)
        given = given.to(device, torch_dtype(spec.dtype))
        return given if given.layout != torch.strided else strided(spec, device, given)
    if spec.layout in SPARSE_LAYOUTS:
        dense = _values(
            spec._with(density=SPARSE_DENSITY if spec.density is None else spec.density), "cpu", seed, stream
        )
        blocks = tuple(math.gcd(size, 16) for size in spec.shape[-2:]) if "_b" in spec.layout else None
        return dense.to_sparse(layout=getattr(torch, spec.layout), blocksize=blocks).to(device)
    if spec.layout == "mkldnn":
        return _values(spec, device, seed, stream).to_mkldnn()
    distinct = [min(size, 1) if step == 0 else size for size, step in zip(spec.shape, strides_of(spec), strict=True)]
    return strided(spec, device, _values(spec._with(shape=distinct, layout=None), device, seed, stream))


def _is_placed(tensor: Tensor, device: str | None, dtype: object) -> bool:
    return (dtype is None or tensor.dtype == torch_dtype(dtype)) and device in (None, device_name(tensor.device))


def strided(spec: T, device: str, content: Tensor) -> Tensor:
    strides = strides_of(spec)
    if content.shape == spec.shape and content.stride() == strides and not spec.offset:
        return content
    storage = torch.zeros(storage_elements(spec), dtype=content.dtype, device=device)
    content = content[tuple(slice(1 if step == 0 else None) for step in strides)]
    storage.as_strided(content.shape, strides, spec.offset or 0).copy_(content)
    return storage.as_strided(spec.shape, strides, spec.offset or 0).detach()


def _values(spec: T, device: str, seed: int, stream: int) -> Tensor:
    """A contiguous tensor that owns its memory."""
    dtype, count = torch_dtype(spec.dtype), math.prod(spec.shape)
    if isinstance(spec.values, str):
        block = GENERATORS[spec.values](values.noise(count, seed, stream).double().reshape(spec.shape)).reshape(-1)
        if spec.values == "sorted" and not (dtype.is_floating_point or dtype.is_complex):
            block = (block + 1) * 50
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
    result, block = torch.empty(count, dtype=dtype, device=device), block.to(device)
    whole = count - count % len(block)
    result[:whole].view(-1, len(block)).copy_(block)
    result[whole:].copy_(block[: count - whole])
    return result.view(spec.shape).detach()


def placed(tensor: Tensor, device: str | None, dtype: str) -> Tensor:
    """What is float32 takes the run's dtype. Any other was someone's choice."""
    return tensor.to(device, torch_dtype(dtype) if tensor.dtype == torch.float32 else tensor.dtype)


def place(module: torch.nn.Module, device: str | None, dtype: str) -> None:
    map_tensors_of_module(module, lambda tensor: placed(tensor, device, _of_weights(dtype)))


def is_in_place(module: torch.nn.Module, device: str | None, dtype: str) -> bool:
    """Return whether `place` would change nothing."""
    return all(
        _is_placed(tensor, device, _of_weights(dtype) if tensor.dtype == torch.float32 else None)
        for tensor in (*module.parameters(), *module.buffers())
    )


def _of_weights(dtype: str) -> str:
    """Weights stay floating in a run of integers."""
    return dtype if dtype_of(dtype).kind in ("float", "complex") else "float32"


def memory_of(tensor: Tensor) -> Tensor:
    """A dense tensor's whole storage, as a flat tensor."""
    return tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def duplicate(tensor: Tensor) -> Tensor:
    """A copy with the same strides and offset, which `clone` does not promise."""
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def gradient_for(output: Tensor, seed: int, stream: int) -> Tensor:
    """A gradient of the output's shape, and of its memory format where it has one."""
    if output.layout != torch.strided or output.is_nested:
        return output.detach().clone()
    spec = T(list(output.shape), output.dtype, values=(0.5, 1))
    gradient = _values(spec, str(output.device), seed, stream)
    return gradient if output.is_contiguous() else torch.empty_like(output).copy_(gradient)
