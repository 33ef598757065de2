"""Counterparts of the sixteen miscellaneous operators of MXNet OpPerf."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import argument, domain_of
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import BEYOND_CACHE, COSTLY, GPU, MEDIUM, OPPERF, SMALL, TINY, Sizes, sized, tensors
from benchmark.rules.domains import POSITIVE, WIDE
from benchmark.rules.rule import Cases, Category, args

_misc = Category("misc")
_three = tensors(3, sizes=COSTLY)


@_misc.composite(_three, backward=False)
def reset_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Set every tensor to zero, in place."""
    torch._foreach_zero_(arrays)
    return arrays


@_misc.composite(tensors(sizes=COSTLY), backward=False)
def all_finite(data: Tensor) -> Tensor:
    """Return whether the tensor holds no NaN and no infinity."""
    return torch.isfinite(data).all()


@_misc.composite(_three, backward=False)
def multi_all_finite(*arrays: Tensor) -> Tensor:
    """Return whether none of the tensors holds a NaN or an infinity."""
    return torch.stack([all_finite(array) for array in arrays]).all()


@_misc.composite(_three, backward=False)
def multi_sum_sq(*arrays: Tensor) -> Tensor:
    """Return each tensor's sum of squares."""
    return torch.stack(torch._foreach_norm(arrays)).square()


@_misc.composite(_three)
def add_n(*arrays: Tensor) -> Tensor:
    """Return the element-wise sum of the tensors, as a new tensor."""
    return sum(arrays[1:], arrays[0]) if len(arrays) > 1 else arrays[0].clone()


@_misc.composite(
    sized(lambda shape: args(*[T(shape)] * 4, eta=0.001, eps=1e-8), Sizes((64,), ((5,), (161,), (4096,)), ((2**20,),))),
    domain=POSITIVE,
    backward=False,
)
def multi_lars(
    lrs: Tensor,
    weights_sum_sq: Tensor,
    grads_sum_sq: Tensor,
    wds: Tensor,
    eta: float,
    eps: float,
    rescale_grad: float = 1.0,
) -> Tensor:
    """Return each layer's learning rate under LARS. A layer whose weights or gradients are all zero keeps its own."""
    weights, grads = weights_sum_sq.sqrt(), grads_sum_sq.sqrt() * rescale_grad
    return torch.where((weights > 0) & (grads > 0), lrs * eta * weights / (grads + wds * weights + eps), lrs)


def _images(*shapes: tuple[int, ...]) -> list[Call]:
    """Return cases that double the size of images of these shapes, by each kind of sampling."""
    return [args(T(shape), scale=2, sample_type=kind) for shape in shapes for kind in ("nearest", "bilinear")]


@_misc.composite(Cases(_images((1, 4, 16, 16))[:1], _images((1, 1, 4, 4), (1, 64, 56, 56)), _images((64, 256, 56, 56))))
def upsampling(data: Tensor, scale: int = 2, sample_type: str = "nearest") -> Tensor:
    """Enlarge images by `scale`."""
    return functional.interpolate(data, scale_factor=scale, mode=sample_type)


def _add_one(x: Tensor) -> Tensor:
    return x + 1


def _add_one_backward(context: Any, gradient: Tensor) -> Tensor:
    return gradient.clone()


def _define_custom_add_one() -> None:
    """Register an operator written in Python, which shows what such an operator costs to call.

    It uses `define` and not `custom_op`, whose first call imports the whole compiler stack.
    """
    name = "opperf::custom_add_one"
    if not hasattr(torch.ops.opperf, "custom_add_one"):
        torch.library.define(name, "(Tensor x) -> Tensor")
        torch.library.impl(name, "default", _add_one)
        torch.library.register_fake(name, _add_one)
        torch.library.register_autograd(name, _add_one_backward)


_define_custom_add_one()
_misc.op("custom_add_one", tensors(), function=torch.ops.opperf.custom_add_one)


def _sequences(**keywords: Any) -> Cases:
    """Return cases of data of [steps, batch, features], and each sequence's length."""
    sizes = Sizes((16, 8, 32), ((4, 2, 4), (35, 20, 200), (128, 32, 256)), ((512, 256, 1024),))
    return sized(lambda shape: args(T(shape), T([shape[1]], "i64"), **keywords), sizes)


def _lengths_domain(call: Call) -> dict[Any, Values]:
    """Return the domain that keeps each sequence's length between 1 and the number of steps."""
    return domain_of(1, "sequence_length", (1, argument(call, 0, "data").shape[0] + 1))


def _step_indices(data: Tensor) -> Tensor:
    """Return the number of each step, as a column."""
    return torch.arange(data.shape[0], device=data.device).unsqueeze(1)


def _batch_indices(data: Tensor) -> Tensor:
    """Return the number of each sequence in the batch."""
    return torch.arange(data.shape[1], device=data.device)


@_misc.composite(_sequences(), domain=_lengths_domain)
def sequence_reverse(data: Tensor, sequence_length: Tensor | None = None) -> Tensor:
    """Reverse each sequence within its length, and leave its padding in place."""
    if sequence_length is None:
        return data.flip(0)
    steps = _step_indices(data)
    return data[torch.where(steps < sequence_length, sequence_length - 1 - steps, steps), _batch_indices(data)]


@_misc.composite(_sequences(), domain=_lengths_domain)
def sequence_last(data: Tensor, sequence_length: Tensor | None = None) -> Tensor:
    """Return the last step of each sequence, before its padding."""
    return data[-1].clone() if sequence_length is None else data[sequence_length - 1, _batch_indices(data)]


@_misc.composite(_sequences(value=0), domain=_lengths_domain)
def sequence_mask(data: Tensor, sequence_length: Tensor | None = None, value: float = 0) -> Tensor:
    """Return a copy in which each sequence's padding is `value`."""
    if sequence_length is None:
        return data.clone()
    padding = _step_indices(data) >= sequence_length
    return data.masked_fill(padding.view(*padding.shape, *[1] * (data.dim() - 2)), value)


@_misc.composite(
    Cases(
        [args(T(SMALL, density=0.1), stype="csr")],
        [
            args(T(TINY, density=0.5), stype="csr"),
            args(T(OPPERF, density=0.01), stype="csr"),
            args(T(MEDIUM, density=0.001), stype="row_sparse"),
            args(T(OPPERF, layout="sparse_csr", density=0.01), stype="default"),
        ],
        [args(T(GPU, density=0.01), stype="csr")],
    )
)
def cast_storage(data: Tensor, stype: str) -> Tensor:
    """Convert to one of MXNet's storage types: default (dense), csr or row_sparse."""
    if stype == "default":
        return data.to_dense()
    if stype == "csr":
        return data.to_sparse_csr()
    if stype == "row_sparse":
        return data.to_sparse(1)
    raise ValueError(f"stype must be 'default', 'csr' or 'row_sparse', not {stype!r}")


@_misc.composite(
    sized(lambda shape: args(T(shape), T(shape[:1]), T(shape[:1], "i64")), COSTLY),
    domain=lambda call: domain_of(2, "rhs", (0, argument(call, 0, "lhs").shape[1])),
    backward=False,
)
def fill_element_0index(lhs: Tensor, mhs: Tensor, rhs: Tensor) -> Tensor:
    """Return a copy of `lhs` in which row i holds `mhs[i]` at column `rhs[i]`."""
    return lhs.scatter(1, rhs.unsqueeze(1), mhs.unsqueeze(1))


_misc.op("squeeze", sized(lambda shape: args(T([1, *shape]), dim=0), Sizes(SMALL, (TINY, OPPERF), (BEYOND_CACHE,))))
_misc.op("clip", tensors(1, min=-2, max=2, sizes=COSTLY), domain=WIDE)
_misc.op("cumsum", tensors(1, dim=1, sizes=COSTLY).plus(args(T(OPPERF), dim=0)))

run_misc_operators_benchmarks = category_runner("misc")
