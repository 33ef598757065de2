"""`T`, the description of an input tensor, and the strides and size that follow from it. No tensor is built here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

from benchmark.base.dtypes import dtype_of
from benchmark.base.errors import UsageError, unknown
from benchmark.base.settings import device_name

Values = tuple[float, float] | str  # a half-open range, or the name of a generator

CACHE_LINE = 64  # bytes. Of a real tensor's offset only the alignment matters.
SPARSE_LAYOUTS = ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")
LAYOUTS = ("contiguous", "transposed", "sliced", "expanded", "channels_last", "mkldnn", *SPARSE_LAYOUTS)
# torch's own names for these layouts, so that `layout=torch.strided` and its like work.
_LAYOUT_ALIASES = {
    "strided": "contiguous",
    "contiguous_format": "contiguous",
    "channels_last_3d": "channels_last",
    "_mkldnn": "mkldnn",
}


@dataclass(frozen=True, init=False, repr=False)
class T:
    """An input tensor: `T([8, 16, 112, 112], "bf16", layout="channels_last")`.

    `dtype` and `device` default to the run's, `values` to the operator's domain, and `grad` to true for a floating
    input that can have a gradient and is not mutated. `values` is a half-open range or the name of a generator;
    `scale` multiplies the values; `density` is the share of elements that are not zero.
    """

    shape: tuple[int, ...]
    dtype: str | None
    stride: tuple[int, ...] | None
    offset: int | None
    device: str | None
    layout: str | None
    values: Values | None
    scale: float | None
    density: float | None
    grad: bool | None

    def __init__(
        self,
        shape: Sequence[int],
        dtype: object = None,
        stride: Sequence[int] | None = None,
        *,
        offset: int | None = None,
        device: object = None,
        layout: object = None,
        values: Sequence[float] | str | None = None,
        scale: float | None = None,
        density: float | None = None,
        grad: bool | None = None,
    ) -> None:
        vars(self).update(
            shape=_read_sizes("shape", shape),
            dtype=None if dtype is None else dtype_of(dtype).short,
            stride=None if stride is None else _read_sizes("stride", stride),
            offset=_read_sizes("offset", [offset])[0] if offset else None,
            device=None if device is None else device_name(device),
            layout=_read_layout(layout),
            values=_read_values(values),
            scale=scale,
            density=density,
            grad=grad,
        )
        self._check()

    def _check(self) -> None:
        """Raise `UsageError` if shape, stride and layout clash, or scale, density or grad is invalid."""
        rank = len(self.shape)
        if self.stride is not None and len(self.stride) != rank:
            raise UsageError(f"T: stride {self.stride} does not fit shape {list(self.shape)}")
        if self.stride is not None and self.layout is not None:
            raise UsageError("T: give a stride or a layout, not both")
        if self.layout == "channels_last" and rank not in (4, 5):
            raise UsageError(f"T: layout 'channels_last' needs 4 or 5 dimensions, not {rank}")
        least_rank = {None: 0, "sliced": 1, "expanded": 1, "sparse_coo": 1, "mkldnn": 1}.get(self.layout, 2)
        if rank < least_rank:
            raise UsageError(f"T: layout {self.layout!r} needs at least {least_rank} dimensions, not {rank}")
        if self.scale is not None and not _is_number(self.scale):
            raise UsageError(f"T: scale must be a number, not {self.scale!r}")
        if self.density is not None and not (_is_number(self.density) and 0 <= self.density <= 1):
            raise UsageError(f"T: density must lie between 0 and 1, not {self.density!r}")
        if self.grad is not None and not isinstance(self.grad, bool):
            raise UsageError(f"T: grad must be True or False, not {self.grad!r}")

    def _with(self, **changes: Any) -> T:
        """Return a copy with some fields changed. The underscore keeps it out of the public API."""
        return replace(self, **changes)

    def __repr__(self) -> str:
        parts = [str(list(self.shape))]
        if self.dtype:
            parts.append(self.dtype)
        for field in fields(self)[2:]:  # all but the shape and the dtype are written as keywords
            if (value := getattr(self, field.name)) is not None:
                parts.append(f"{field.name}={value!r}")
        return f"T({', '.join(parts)})"


def strides_of(spec: T) -> tuple[int, ...]:
    """Return the strides, in elements, of the dense tensor that `spec` describes."""
    if spec.stride is not None:
        return spec.stride
    order = list(range(len(spec.shape)))  # from the slowest dimension to the fastest
    if spec.layout == "transposed":
        order[-2:] = order[-1], order[-2]
    elif spec.layout == "channels_last":
        order.append(order.pop(1))
    strides = [0] * len(order)
    step = 2 if spec.layout == "sliced" else 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(spec.shape[dim], 1)
    if spec.layout == "expanded":
        strides[0] = 0
    return tuple(strides)


def storage_elements(spec: T) -> int:
    """Return how many elements the tensor's storage needs, counting its offset and the gaps between strides."""
    if not math.prod(spec.shape):
        return spec.offset or 0
    return (spec.offset or 0) + 1 + sum((n - 1) * step for n, step in zip(spec.shape, strides_of(spec), strict=True))


def storage_bytes(spec: T) -> int:
    """Return the size of the tensor's storage. `spec` must name its dtype."""
    return storage_elements(spec) * dtype_of(spec.dtype).size


def common_values(first: Values | None, second: Values | None) -> Values | None:
    """Return the overlap of two ranges of values. If there is none, return the first that is given."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        low, high = max(first[0], second[0]), min(first[1], second[1])
        return (low, high) if low < high else first
    return first or second


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _read_sizes(what: str, sizes: Any) -> tuple[int, ...]:
    """Return a list of whole numbers as a tuple. `what` names the argument in the error."""
    if not isinstance(sizes, list | tuple) or not all(
        isinstance(n, Integral) and not isinstance(n, bool) and 0 <= int(n) < 2**63 for n in sizes
    ):
        raise UsageError(f"T: {what} must be one list of whole numbers from 0 up, as in T([64, 64]), not {sizes!r}")
    return tuple(int(n) for n in sizes)


def _read_layout(layout: object) -> str | None:
    """Return the layout's canonical name, or None for a contiguous tensor."""
    name = "contiguous" if layout is None else str(layout).removeprefix("torch.")
    name = _LAYOUT_ALIASES.get(name, name)
    if name not in LAYOUTS:
        raise unknown("layout", name, LAYOUTS)
    return None if name == "contiguous" else name


def _read_values(values: Any) -> Values | None:
    """Return `values` in canonical form, so that (0.0, 1.0) and [0, 1] give the same label."""
    if values is None or isinstance(values, str):
        return values
    is_pair = isinstance(values, list | tuple) and len(values) == 2 and all(map(_is_number, values))
    if not (is_pair and -math.inf < values[0] < values[1] < math.inf):
        raise UsageError(f"T: values must be a generator's name or a range (low, high) with low < high, not {values!r}")
    low, high = (int(end) if end == int(end) and abs(end) < 1e15 else end for end in values)
    return low, high
