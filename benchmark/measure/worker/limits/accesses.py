"""Which of its arguments an ATen operator reads and writes, and how many distinct bytes of each."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.base.worker.torch_private import storage_id

Arguments = Mapping[str, Any]  # by their names in the schema

ALLOCATES = re.compile(r"(new_)?empty(_\w+)?|_empty_\w+|_efficientzerotensor")
ASKS_METADATA = re.compile(r"sym_\w+|is_(?!nonzero)\w+|size|stride|dim|numel|_nnz|(sparse|dense)_dim|q_\w+|qscheme")

# `self` gives only a shape, or is overwritten.
_IGNORES_SELF = re.compile(
    r"\w+_like|new_\w+|(_foreach_)?(fill|zero|copy)_?|(uniform|normal|bernoulli|random|exponential|cauchy|geometric)_"
    r"|log_normal_|\w*(_pool|_pad)\dd(_with_indices)?_backward|nll_loss(2d)?_backward"
)
# The argument of which each element of the output picks one.
_GATHERS = {
    "embedding": "weight",
    **dict.fromkeys(("index", "_unsafe_index", "index_select", "gather", "take", "masked_select"), "self"),
    **dict.fromkeys(("narrow_copy", "slice_copy", "select_copy", "diagonal_copy", "as_strided_copy"), "self"),
}
_UPDATES_STATISTICS = re.compile(r"(native|cudnn|miopen)_batch_norm")  # their schemas do not say so


def elements_read(name: str, arguments: Arguments, output: Any) -> dict[str, int]:
    """The most that is read of each argument that is not read whole."""
    if _IGNORES_SELF.fullmatch(name):
        return {"self": 0}
    if name in _GATHERS:
        return {_GATHERS[name]: output.numel()}
    if name.startswith("_embedding_bag") and "weight" in arguments:
        return {"weight": arguments["indices"].numel() * arguments["weight"].shape[1]}
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        return {"self": arguments["target"].numel()}
    if name == "trace":
        return {"self": min(arguments["self"].shape)}
    if name == "sparse_mask":
        return {"self": arguments["mask"]._nnz()}
    if name == "searchsorted":
        return {"sorted_sequence": output.numel() * arguments["sorted_sequence"].shape[-1].bit_length()}
    if name == "convolution_backward":  # each operand is needed only for the other's gradient
        for_input, for_weight, _ = arguments["output_mask"]
        return {key: 0 for key, needed in (("weight", for_input), ("input", for_weight)) if not needed}
    scattered = elements_scattered(name, arguments)
    if scattered is None:
        return {}
    adds = "add" in name or "reduce" in name or arguments.get("accumulate") or arguments.get("reduce")
    return {"self": scattered if adds else 0, "src": scattered, "source": scattered}


def elements_scattered(name: str, arguments: Arguments) -> int | None:
    """How many elements of `self` an in-place operator writes, if it picks some."""
    target = arguments.get("self")
    if target is None or not name.endswith("_"):
        return None
    if name in ("scatter_", "scatter_add_", "scatter_reduce_", "put_"):
        return arguments["index"].numel()
    if name in ("index_add_", "index_copy_", "index_fill_", "index_reduce_"):
        length = target.shape[arguments["dim"]] if target.dim() else 1
        return arguments["index"].numel() * target.numel() // max(length, 1)
    if name in ("index_put_", "_index_put_impl_"):
        return torch.ops.aten.index(target, arguments["indices"]).numel()
    if name in ("masked_fill_", "masked_scatter_"):
        return int(arguments["mask"].count_nonzero()) * target.numel() // max(arguments["mask"].numel(), 1)
    return None


def also_written(name: str, arguments: Arguments) -> tuple[str, ...]:
    return ("running_mean", "running_var") if arguments.get("training") and _UPDATES_STATISTICS.fullmatch(name) else ()


class Region(NamedTuple):
    """A part of one storage, in bytes. `size` is less than `end - start` where it has gaps."""

    start: int
    end: int
    size: int


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The strided tensors that hold its data."""
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def storage_of(tensor: Tensor) -> int:
    return storage_id(tensor.untyped_storage())


def region_of(tensor: Tensor, most_elements: int | None = None) -> Region:
    """An element that a stride of 0 or overlapping windows repeat counts once."""
    count = span = int(tensor.numel() > 0)
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)) if count else ():
        span += stride * (length - 1)
        count = min(count * length, span) if stride else count
    start, width = int(tensor.storage_offset()), tensor.element_size()
    count = count if most_elements is None else min(count, most_elements)
    return Region(start * width, (start + span) * width, count * width)


def covered(regions: Iterable[Region]) -> int:
    """Regions that overlap hold at most the range that they span together."""
    total = start = end = size = 0
    for region in sorted(set(regions)):
        if region.start >= end:
            total += min(size, end - start)
            start, size = region.start, 0
        end, size = max(end, region.end), size + region.size
    return total + min(size, end - start)
