"""The Triton kernels for `signed_log1p` on CUDA. Autograd and shapes are those of the C++ operator."""

# No `from __future__ import annotations`: Triton reads the kernels' annotations.
import functools

import torch
import triton
import triton.language as tl

# Elements per program. With Triton's four warps a thread moves 8, which is at least one 16-byte access in every dtype.
_BLOCK = 1024
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load values, and widen 16-bit ones to float32."""
    value = tl.load(pointer, mask=mask, other=0.0)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value


@triton.jit
def _forward_kernel(out: tl.tensor, x_pointer: tl.tensor, count: tl.tensor, block: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    x = _load(x_pointer + index, index < count)
    a = tl.abs(x)
    u = 1.0 + a
    # The second term restores what rounding took from u. Where u is 1, log1p(a) is a, denormals included.
    y = tl.where((u == 1.0) | (u == float("inf")), a, tl.log(u) + (a - (u - 1.0)) / u)
    tl.store(out + index, tl.where(x < 0.0, -y, y), mask=index < count)


@triton.jit
def _backward_kernel(
    out: tl.tensor, grad_pointer: tl.tensor, x_pointer: tl.tensor, count: tl.tensor, block: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    grad, x = _load(grad_pointer + index, index < count), _load(x_pointer + index, index < count)
    # As in the unfused form, the gradient at 0 is grad * 0, and a zero is always +0.
    grad = grad * (x != 0.0).to(x.dtype)
    # Triton's float32 `/` is approximate; div_rn is exact, and takes only float32.
    quotient = grad / (1.0 + tl.abs(x)) if x.dtype == tl.float64 else tl.div_rn(grad, 1.0 + tl.abs(x))
    tl.store(out + index, quotient + 0.0, mask=index < count)


def forward(x: torch.Tensor) -> torch.Tensor:
    """Return sign(x) * log1p(|x|)."""
    return _launch(_forward_kernel, x)


def backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Return the gradient of `forward`, which is grad / (1 + |x|), or 0 where x is 0."""
    if (grad.dtype, grad.device, grad.shape) != (x.dtype, x.device, x.shape):
        raise ValueError("signed_log1p_backward takes a gradient of the input's dtype, device and shape")
    return _launch(_backward_kernel, grad, x)


@functools.cache  # which also keeps the library, and so its registrations, alive
def register() -> torch.library.Library:
    """Register the kernels as the CUDA implementations of the `opperf` operators, once."""
    library = torch.library.Library("opperf", "FRAGMENT")
    library.impl("signed_log1p", forward, "CUDA")
    library.impl("signed_log1p_backward", backward, "CUDA")
    return library


def _launch(kernel: triton.JITFunction, *inputs: torch.Tensor) -> torch.Tensor:
    """Run an element-wise kernel, and return its result, which is laid out like the last input.

    The kernel walks through memory in order, so inputs that are laid out otherwise are copied first.
    """
    x = inputs[-1]
    if x.dtype not in _DTYPES:
        raise NotImplementedError(f"signed_log1p takes float32, float64, float16 or bfloat16, not {x.dtype}")
    out = torch.empty_like(x)
    if count := out.numel():
        alike = [given if given.stride() == out.stride() else torch.empty_like(out).copy_(given) for given in inputs]
        with torch.cuda.device_of(x):
            kernel[(triton.cdiv(count, _BLOCK),)](out, *alike, count, block=_BLOCK)
    return out
