"""Runs a model without its weights, so that its calls can be recorded from its configuration alone.

Each weight is a `Hollow` tensor, which has a shape, strides, a dtype and a device, and no memory. So is every floating
tensor that is computed from one. Everything else is computed for real: token ids, positions and masks have their true
values, and the model takes the same branches as with its weights. On the meta device or with plain fake tensors it
would not, since transformers then builds masks that it otherwise leaves out.

Torch's fake tensors work out each result's form, once for each distinct call. Integers that depend on the weights, such
as the experts that a router picks, cannot be known and are made up; see `_made_up`.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmark.base.worker import torch_private
from benchmark.calls.worker.outputs import mapped

_aten = torch.ops.aten

EVEN_ROUTING = "tokens are spread evenly over the experts"
assumptions: set[str] = set()  # what has been made up in this process, in words


class _Form(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> _Form:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype, tensor.device)

    def allocate(self) -> Tensor:
        """Return a tensor of this form that is full of zeros, or a fake one under the fake mode."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        memory = torch.zeros(self.offset + max(last, 0) + 1, dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.stride, self.offset)


class _Same(NamedTuple):
    """A result that is one of the call's own tensors, as that of an in-place operator is."""

    number: int
    form: _Form


class Hollow(Tensor):
    """A floating tensor without memory. Operators on it give results of the right form, and compute nothing."""

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, form: _Form) -> Hollow:
        return torch_private.make_wrapper_subclass(
            cls, form.shape, form.stride, form.offset, dtype=form.dtype, device=form.device
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Hollow({list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.overloadpacket in (_aten.item, _aten.is_nonzero) or func is torch_private.READ_SCALAR:
            assumptions.add("numbers that the model reads from its tensors are 0")
            return False if func.overloadpacket is _aten.is_nonzero else 0.0
        if func.overloadpacket is _aten.index:  # a mask's values decide the result's shape
            args = args[0], [part for index in args[1] for part in _as_positions(index)]
        tensors: list[Tensor] = []

        def describe(tensor: Tensor) -> _Form:
            tensors.append(tensor)
            return _Form.of(tensor)

        described = mapped((args, tuple((kwargs or {}).items())), Tensor, describe)
        key = func, repr(described)  # as text, since 1 and 1.0 give results of different dtypes
        if key not in _known_results:
            _known_results[key] = _result_forms(func, described, tensors)

        def make(form: _Form | _Same) -> Tensor:
            if isinstance(form, _Same):
                return _reshaped(tensors[form.number], form.form)
            return Hollow(form) if _is_inexact(form.dtype) else _made_up(func, args, form)

        return mapped(_known_results[key], _Form | _Same, make)


_known_results: dict[tuple[Any, str], Any] = {}  # the forms of each distinct call's results


def leave_meta_device(model: Any) -> None:
    """Give a transformers model that was built on the meta device hollow weights, and real buffers."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # computes the buffers, as loading does; the weights are still on the meta device
    hollow: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in hollow:
                form = _Form.of(weight)._replace(device=torch.device("cpu"))
                values = Hollow(form) if _is_inexact(form.dtype) else form.allocate()
                hollow[weight] = nn.Parameter(values, weight.requires_grad)
            setattr(module, name, hollow[weight])


def _as_positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """Return an index as it is, or a mask as the positions of its true elements."""
    return index.nonzero(as_tuple=True) if index is not None and index.dtype == torch.bool else (index,)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@cache
def _fake_mode() -> Any:
    return torch_private.fake_tensors()


def _result_forms(func: Any, described: Any, tensors: list[Tensor]) -> Any:
    """Run a call on fake tensors, and return its result with a `_Form` or a `_Same` for each tensor."""
    inputs: list[Tensor] = []
    # The fake grouped product takes only bfloat16, though the real one takes any floating dtype.
    own_dtype = tensors[0].dtype if func.overloadpacket is torch_private.GROUPED_MM else None

    def fake(form: _Form) -> Tensor:
        inputs.append((form._replace(dtype=torch.bfloat16) if form.dtype == own_dtype else form).allocate())
        return inputs[-1]

    def describe(result: Tensor) -> _Form | _Same:
        form = _Form.of(result)._replace(dtype=own_dtype or result.dtype)
        return next((_Same(number, form) for number, tensor in enumerate(inputs) if tensor is result), form)

    # A composite such as attention must fall apart by the rules of its device, which happens at autograd's keys.
    with torch_private.with_all_dispatch_keys(), torch.no_grad(), _fake_mode():
        args, kwargs = mapped(described, _Form, fake)
        return mapped(func(*args, **dict(kwargs)), Tensor, describe)


def _reshaped(tensor: Tensor, form: _Form) -> Tensor:
    """Return the tensor itself, with the form that an operator such as `squeeze_` has given it."""
    if _Form.of(tensor) != form:
        tensor.data = Hollow(form)
    return tensor


def _made_up(func: Any, args: Any, form: _Form) -> Tensor:
    """Return integers or booleans in place of those that depend on the weights.

    The indices of `topk` and `sort` go round all choices, which spreads tokens evenly over experts. All else is zero.
    """
    result = form.allocate()
    if func.overloadpacket in (_aten.topk, _aten.sort, _aten.argsort) and result.dim():
        changed = [dim for dim in range(result.dim()) if result.shape[dim] != args[0].shape[dim]]
        choices = args[0].shape[changed[0] if changed else -1]
        result.copy_(torch.arange(result.numel()).view(result.shape) % choices)
        assumptions.add(EVEN_ROUTING)
    elif func.overloadpacket is not _aten.argmax:  # a chosen token changes no shape
        assumptions.add("other integers and masks that are computed from the weights are zero")
    return result
