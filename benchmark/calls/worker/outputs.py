"""What a call returned, as a flat list of tensors."""

from __future__ import annotations

import io
import math
from typing import Any

import torch
from torch import Tensor

_SUMMED_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_SAMPLED_ELEMENTS = 2**18


def leaves(result: Any) -> list[Any]:
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in leaves(item)]
    return [] if result is None else [result]


def tensors_in(result: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]


def plain(result: Any) -> list[Tensor]:
    """The tensors and numbers of a result, dense and on the CPU."""
    found = []
    for leaf in leaves(result):
        if type(leaf).__module__ == "numpy":
            leaf = torch.from_numpy(leaf.__array__().copy())
        elif isinstance(leaf, int | float | complex):
            leaf = torch.tensor(leaf)
        elif hasattr(leaf, "__dlpack__") and not isinstance(leaf, Tensor):
            leaf = torch.as_tensor(leaf.copy())
        if isinstance(leaf, Tensor):
            leaf = leaf.detach()
            leaf = leaf.dequantize() if leaf.is_quantized else leaf.to_padded_tensor(0) if leaf.is_nested else leaf
            found.append(leaf.to_dense().cpu().resolve_conj().resolve_neg())
    return found


def is_finite(result: Any) -> bool:
    """Looks at no more than a sample of each tensor."""
    for tensor in tensors_in(result):
        if tensor.layout == torch.strided and not tensor.is_nested and tensor.dtype in _SUMMED_DTYPES:
            sample = tensor.detach()
            while sample.numel() > _SAMPLED_ELEMENTS:
                sample = sample[: max(_SAMPLED_ELEMENTS * len(sample) // sample.numel(), 1)].squeeze(0)
            if not math.isfinite(sample.cpu().sum(dtype=torch.float64)):
                return False
    return True


def pack(tensors: list[Tensor] | dict[str, Tensor]) -> bytes:
    buffer = io.BytesIO()
    torch.save(tensors, buffer)
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)
