"""Which of its arguments an ATen operator reads and writes, and how many distinct bytes of each.

By default an operator reads all of each tensor that it is given. The exceptions are listed here: `embedding` reads only
the rows that it picks, and `zeros_like` reads nothing.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.analysis.flops import GROUPED_PRODUCTS, Arguments
from benchmark.base.worker.torch_private import storage_id

# Operators that touch no data.
READS_METADATA = re.compile(r"sym_\w+|is_(?!nonzero)\w+|size|stride|dim|numel|_nnz|(sparse|dense)_dim|q_\w+|qscheme")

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
    """Return the most elements that the operator reads, for each argument that it does not read whole."""
    if _IGNORES_SELF.fullmatch(name):
        return {"self": 0}
    if name in _GATHERS:
        return {_GATHERS[name]: output.numel()}
    if name.startswith("_embedding_bag") and "weight" in arguments:
        return {"weight": arguments["indices"].numel() * arguments["weight"].shape[1]}
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        return {"self": arguments["target"].numel()}
    if name in GROUPED_PRODUCTS and arguments["self"].dim() < arguments["mat2"].dim():  # an idle expert is not read
        used_groups = len(set(arguments["offs"].tolist()) - {0})
        return {"mat2": used_groups * arguments["mat2"].shape[1:].numel()}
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
    """Return how many elements of `self` an in-place operator writes if it picks some, and else None."""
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
    """Return the names of the arguments that the operator writes to, though its schema does not say so."""
    if arguments.get("training") and _UPDATES_STATISTICS.fullmatch(name):
        return "running_mean", "running_var"
    return ()


class Region(NamedTuple):
    """A part of one storage, in bytes. `size` is less than `end - start` where it has gaps."""

    start: int
    end: int
    size: int


def parts_of(tensor: Tensor) -> list[Tensor]:
    """Return the strided tensors that hold a tensor's data: itself, or a sparse one's indices and values."""
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def storage_of(tensor: Tensor) -> int:
    """Return a number that is the same for all tensors that share a storage."""
    return storage_id(tensor.untyped_storage())


def region_of(tensor: Tensor, most_elements: int | None = None) -> Region:
    """Return the part of its storage that a tensor covers, counting no more than `most_elements` as its size.

    An element that a stride of 0 or overlapping windows repeat counts once.
    """
    count = span = 0  # the distinct elements, and the range of elements that they lie in
    if tensor.numel() > 0:
        count = span = 1
        for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            span += stride * (length - 1)
            if stride:
                count = min(count * length, span)
    if most_elements is not None:
        count = min(count, most_elements)
    start = int(tensor.storage_offset())
    width = tensor.element_size()
    return Region(start * width, (start + span) * width, count * width)


def bytes_covered(regions: Iterable[Region]) -> int:
    """Return the distinct bytes in regions of one storage. Those that overlap hold at most the range that they span."""
    total = start = end = size = 0
    for region in sorted(set(regions)):
        if region.start >= end:
            total += min(size, end - start)
            start = region.start
            size = 0
        end = max(end, region.end)
        size += region.size
    return total + min(size, end - start)
