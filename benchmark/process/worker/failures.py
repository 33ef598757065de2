"""Turns an exception into a row's status and reason.

Above all it tells a case that torch cannot run here (`skipped`) from one that is broken (`error`). Torch's exception
types do not say which, so this goes by their messages.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import torch

from benchmark.base.errors import (
    TooLarge,
    Unsupported,
    UsageError,
    WrongAccess,
    describe,
    missing_from_machine,
    one_line,
)
from benchmark.base.units import format_bytes
from benchmark.base.vocabulary import Status
from benchmark.process.messages import Failure

# The dispatcher's own words. The exception's type does not tell: a wrong shape can raise NotImplementedError too.
_NO_KERNEL = re.compile(
    r"not implemented for '\w+'|Could not run '[\w:.]+' with arguments from the '\w+' backend"
    r"|is not currently implemented for the \w+ device|doesn't support float64"
)
# Operators refuse a dtype in their own words, so these count only if the same call works in float32.
_ABOUT_DTYPE = re.compile(
    r"dtype|type|float|complex|integ|bool|half|double|\b(u?int\d*|long|short|char|byte)\b|support|not implemented",
    re.IGNORECASE,
)
_DTYPE_CLASH = re.compile(
    r"(have|be) the same (d?type|scalar type)|expected (scalar type|dtype) \w+ but (found|got)", re.IGNORECASE
)
_NO_DERIVATIVE = re.compile(
    r"derivative for .* is not implemented|not differentiable with respect to|no autograd formula"
    r"|does not support automatic differentiation|don't support automatic differentiation"
    r"|does not require grad|[Cc]an't call numpy\(\) on Tensor that requires grad|ill-defined"
    r"|does not support backward on \w+"
)
_REMOVED = re.compile(
    r"deprecated since version [\d.]+ and is now removed"
)  # torch keeps such a name only to raise this
_CPU_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator: .* allocate (\d+) bytes")


def lacks_derivative(error: BaseException) -> bool:
    """Return whether the error says that autograd cannot differentiate the call."""
    return bool(_NO_DERIVATIVE.search(str(error)))


def is_clash(error: BaseException) -> bool:
    """Return whether the error says that two operands have different dtypes."""
    return bool(_DTYPE_CLASH.search(str(error)))


def wrong_access_behind(error: BaseException | None) -> WrongAccess | None:
    """Return the `WrongAccess` among an error's causes, if any. Triton's interpreter wraps what a kernel raises."""
    while error is not None and not isinstance(error, WrongAccess):
        error = error.__cause__
    return error


def classify(error: BaseException, fails_only_by_dtype: Callable[[BaseException], bool] | None = None) -> Failure:
    """Return the `Failure` that stands for an exception.

    `fails_only_by_dtype` tells whether the same call works in float32. It is used only if the message mentions a dtype.
    """
    message = str(error)
    summary = one_line(re.split(r"\. This could be because", message)[0])
    if access := wrong_access_behind(error):
        return Failure(Status.MISMATCH, str(access))
    if isinstance(error, UsageError):
        return Failure(Status.ERROR, describe(error), is_usage=True)
    if isinstance(error, Unsupported):
        return Failure(Status.SKIPPED, describe(error), lacks_memory=isinstance(error, TooLarge))
    if advice := missing_from_machine(message):
        return Failure(Status.SKIPPED, advice)
    if match := _CPU_OUT_OF_MEMORY.search(message):
        return Failure(
            Status.SKIPPED, f"out of memory: needs a further {format_bytes(int(match[1]))}", lacks_memory=True
        )
    if isinstance(error, torch.OutOfMemoryError):
        return Failure(Status.SKIPPED, f"out of memory: {one_line(message, 200)}", lacks_memory=True)
    if isinstance(error, torch.AcceleratorError) or message.startswith(("CUDA error", "HIP error")):
        return Failure(Status.ERROR, describe(error))  # its URL has TYPES in it, which would pass for a dtype
    if lacks_derivative(error) or _REMOVED.search(message):
        return Failure(Status.SKIPPED, summary)
    if _NO_KERNEL.search(message):
        return Failure(Status.SKIPPED, f"no kernel: {summary}")
    if fails_only_by_dtype and _ABOUT_DTYPE.search(message) and fails_only_by_dtype(error):
        return Failure(Status.SKIPPED, f"no kernel for this dtype: {summary}")
    return Failure(Status.ERROR, describe(error))
