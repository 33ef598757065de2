"""Flattens what a call returned into a list of tensors, to check them or to send them to another process."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmark.base.dtypes import find_dtype

_SAMPLED_ELEMENTS = 2**18  # of each output, which keeps the check quick


def leaves(result: Any) -> list[Any]:
    """Return the values in nested lists, tuples and dictionaries, in order and without None."""
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in leaves(item)]
    return [] if result is None else [result]


def tensors_in(result: Any) -> list[Tensor]:
    """Return the tensors among a result's leaves."""
    return [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]


def mapped(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Return nested lists and tuples with the function applied to each item of a kind. Pytrees take far longer."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        items = [mapped(item, kind, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def plain(result: Any) -> list[Tensor]:
    """Return a result's tensors, arrays and numbers as dense tensors on the CPU."""
    tensors = []
    for leaf in leaves(result):
        if type(leaf).__module__ == "numpy":
            leaf = torch.from_numpy(leaf.__array__().copy())
        elif isinstance(leaf, int | float | complex):
            leaf = torch.tensor(leaf)
        elif hasattr(leaf, "__dlpack__") and not isinstance(leaf, Tensor):
            leaf = torch.as_tensor(leaf.copy())
        if isinstance(leaf, Tensor):
            leaf = leaf.detach()
            if leaf.is_quantized:
                leaf = leaf.dequantize()
            elif leaf.is_nested:
                leaf = leaf.to_padded_tensor(0)
            tensors.append(leaf.cpu().to_dense().resolve_conj().resolve_neg())
    return tensors


def is_finite(result: Any) -> bool:
    """Return whether a result's dense floating tensors are all finite. Of a large one, only the start is read."""
    for tensor in tensors_in(result):
        if tensor.layout == torch.strided and not tensor.is_nested and _is_real(tensor.dtype):
            sample = tensor.detach()
            while sample.numel() > _SAMPLED_ELEMENTS:
                sample = sample[: max(_SAMPLED_ELEMENTS * len(sample) // sample.numel(), 1)].squeeze(0)
            if not math.isfinite(sample.cpu().sum(dtype=torch.float64)):  # finite only if they all are
                return False
    return True


def _is_real(dtype: torch.dtype) -> bool:
    """Return whether each element is one real floating-point number, unlike float4's pairs."""
    return dtype.is_floating_point and find_dtype(dtype) is not None


def pack(tensors: list[Tensor] | dict[str, Tensor]) -> bytes:
    """Serialise tensors for `unpack`."""
    buffer = io.BytesIO()
    torch.save(tensors, buffer)
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    """Return the tensors that `pack` has serialised."""
    return torch.load(io.BytesIO(data), weights_only=True)
