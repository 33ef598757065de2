"""Supplies what kernels and their wrappers expect of a GPU, and Triton's interpreter lacks."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import autotuner, driver, interpreter
from triton.runtime.interpreter import TensorHandle

_NAMED_AS_IN_TORCH = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod hypot"
    " isinf isnan lgamma log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc"
)
# For each function of libdevice, the one of torch that stands in for it.
_LIBDEVICE = {name: name for name in _NAMED_AS_IN_TORCH.split()} | {
    "rint": "round",
    "nearbyint": "round",
    "fast_expf": "exp",
    "fast_logf": "log",
    "fast_dividef": "div",
    "div_rn": "div",
}
# Wrappers choose their grids and blocks by these.
_DEVICE_PROPERTIES = {"multiprocessor_count": 4, "max_num_regs": 65536, "max_shared_mem": 232448, "warpSize": 32}


@cache
def install() -> None:
    """Patch Triton and torch, once, so that code that is written for a GPU runs in the interpreter."""
    autotuner.Autotuner._bench = lambda *args, **kwargs: [0.0] * 3  # so the first configuration is taken
    driver.set_active(
        SimpleNamespace(
            get_active_torch_device=lambda: torch.device("cpu"),
            get_current_device=lambda: 0,
            get_current_target=lambda: SimpleNamespace(backend="cpu", arch=0, warp_size=32),
            utils=SimpleNamespace(get_device_properties=lambda index: _DEVICE_PROPERTIES),
        )
    )
    for name, torch_name in _LIBDEVICE.items():
        for module in (libdevice, cuda_libdevice):
            setattr(module, name, partial(_apply_elementwise, getattr(torch, torch_name)))
    interpreter._implicit_cvt = partial(_convert_as_on_a_gpu, interpreter._implicit_cvt)
    _patch_is_cuda()
    _patch_bfloat16()


def _convert_as_on_a_gpu(convert: Callable[[Any], Any], argument: Any) -> Any:
    """Return a kernel's scalar argument in the type that it would have on a GPU.

    The interpreter's own `convert` would leave a float as Python's, and hold an integer just beyond int32 as uint32.
    """
    if type(argument) is float:
        return tl.tensor(TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
    if type(argument) is int and 2**31 <= argument < 2**32:
        return tl.tensor(TensorHandle(np.array([argument], np.int64), tl.int64), tl.int64)
    return convert(argument)


def _as_torch_tensor(operand: Any) -> torch.Tensor:
    """Return a Triton tensor, a `constexpr` or a Python number as a tensor of torch."""
    data = operand.handle.data if isinstance(operand, tl.tensor) else getattr(operand, "value", operand)
    return torch.from_numpy(np.array(data))


def _apply_elementwise(function: Callable[..., torch.Tensor], *operands: Any) -> Any:
    """Apply a function of torch to a kernel's operands. Numbers come back in the first tensor's dtype."""
    tensors = [operand for operand in operands if isinstance(operand, tl.tensor)]
    data = function(*map(_as_torch_tensor, operands)).numpy()
    if data.dtype == bool:
        dtype = tl.int1
    else:
        dtype = tensors[0].dtype
        data = data.astype(tensors[0].handle.data.dtype)
    is_block = any(tensor.type.is_block() for tensor in tensors)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)) if is_block else dtype)


def _patch_is_cuda() -> None:
    """Make `x.is_cuda` true in any file but torch's that has imported Triton, since wrappers assert it."""
    real_property = torch.Tensor.is_cuda

    def is_cuda(tensor: torch.Tensor) -> bool:
        caller = getattr(inspect.currentframe(), "f_back", None)
        callers_names = getattr(caller, "f_globals", {})
        is_wrapper = "triton" in callers_names and not callers_names.get("__name__", "").startswith("torch.")
        return is_wrapper or real_property.__get__(tensor)  # type: ignore[attr-defined]

    torch.Tensor.is_cuda = property(is_cuda)  # type: ignore[assignment]


def _is_bfloat16(handle: Any) -> bool:
    return isinstance(handle, TensorHandle) and handle.dtype.scalar == tl.bfloat16 and handle.data.dtype == np.uint16


def _to_float32(handle: Any) -> Any:
    """Return the interpreter's handle of bfloat16 values as one of float32, and anything else as it is."""
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(data: Any) -> Any:
    """Return the interpreter's handle of these numbers, rounded to the nearest bfloat16."""
    rounded = torch.from_numpy(np.array(data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _through_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return an arithmetic method of the interpreter that computes bfloat16 in float32, and rounds the result."""

    def compute(builder: Any, first: Any, *args: Any) -> Any:
        if not _is_bfloat16(first):
            return method(builder, first, *args)
        result = method(builder, *map(_to_float32, (first, *args)))
        return _to_bfloat16(result.data) if result.data.dtype == np.float32 else result

    return compute


def _patch_bfloat16() -> None:
    """Have the interpreter compute in bfloat16 as a GPU does.

    It holds bfloat16 as its bits, would compute on those, and truncates where a GPU rounds.
    """
    builder_class = interpreter.InterpreterBuilder
    cast = builder_class.cast_impl
    dot = builder_class.create_dot
    reduce = interpreter.ReduceScanOpInterface.apply

    def rounding_cast(builder: Any, source: Any, target_type: Any) -> Any:
        source = _to_float32(source)
        return _to_bfloat16(source.data) if target_type.scalar == tl.bfloat16 else cast(builder, source, target_type)

    def widening_reduce(reduction: Any, block: Any) -> Any:
        if not (isinstance(block, tl.tensor) and _is_bfloat16(block.handle)):
            return reduce(reduction, block)
        result = reduce(reduction, block.to(tl.float32))
        return result.to(tl.bfloat16) if isinstance(result, tl.tensor) else result

    builder_class.binary_op = _through_float32(builder_class.binary_op)
    builder_class.unary_op = _through_float32(builder_class.unary_op)
    builder_class.cast_impl = rounding_cast
    builder_class.get_bf16 = lambda builder, value: _to_bfloat16([value])
    builder_class.create_dot = lambda builder, *args: dot(builder, *map(_to_float32, args))
    interpreter.ReduceScanOpInterface.apply = widening_reduce
