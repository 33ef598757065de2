"""The methods and attributes that a call may use. They come from lists, so none leads to a file or to Python's
internals.
"""

from __future__ import annotations

import inspect
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from benchmark.base.errors import UsageError, hint_for
from benchmark.calls.forms import CallForm
from benchmark.calls.refusals import IN_A_FILE
from benchmark.calls.tree import Call
from benchmark.calls.worker import operators

_METADATA = ("shape", "ndim", "dtype", "device", "layout", "data", "itemsize", "nbytes", "requires_grad")
_MORE_METHODS: tuple[str, ...] = ("numpy", "_nnz", "_indices", "_values", "astype", "copy")  # the last two are NumPy's
_MORE_METHODS += ("sample", "rsample", "log_prob", "entropy", "cdf", "icdf")  # of distributions
# Each gives a changed copy of a module, outside the timing.
MODULE_CHANGES = ("eval", "train", "to", "half", "float", "double", "bfloat16", "cpu", "cuda", "requires_grad_")


@cache
def _attributes() -> frozenset[str]:
    """Return the attributes that are allowed, with the fields of named results such as those of `max`."""
    kinds = [kind for kind in vars(torch.return_types).values() if isinstance(kind, type) and issubclass(kind, tuple)]
    fields = {name for kind in kinds for name, item in vars(kind).items() if inspect.ismemberdescriptor(item)}
    return frozenset({*operators.PROPERTIES, *_METADATA, *fields})


@cache
def _methods() -> frozenset[str]:
    """Return the methods that are allowed."""
    return frozenset({*operators.tensor_members(), *_MORE_METHODS} - {*operators.PROPERTIES})


def checked(call: Call) -> str:
    """Return the name of the call's method or attribute, or raise `UsageError` if it is not allowed.

    This is for members of anything but a module; see `of_module` for those.
    """
    name = call.op
    is_method = call.form is CallForm.METHOD
    if name in (_methods() if is_method else _attributes()):
        return name
    if name in _attributes() or name in _methods():
        fix = f"write .{name} without parentheses" if is_method else f"write .{name}()"
    elif name == "grad":
        fix = "gradients are timed for you, as backward; for one as an input, write T(...)"
    elif hasattr(Tensor, name):
        fix = f"it does more than compute, so {IN_A_FILE}"
    elif operators.find(name):
        fix = f"write {name}(x, ...)"
    else:
        hint = hint_for(name, sorted(_methods() | _attributes())).removeprefix("; ")
        fix = f"{hint} if it is another object's, {IN_A_FILE}".strip()
    raise UsageError(f"a call cannot use the {'method' if is_method else 'attribute'} .{name}; {fix}")


def of_module(module: nn.Module, name: str) -> Any:
    """Return a member of a module, or raise `UsageError` if it is not allowed.

    Allowed are a weight, a buffer, a submodule, a plain setting, `forward`, and a method that the user's class adds.
    """
    registered = dict(module.named_children()) | dict(module.named_parameters()) | dict(module.named_buffers())
    member = None if name.startswith("_") else getattr(module, name, None)
    if name in registered or isinstance(member, Tensor | nn.Module | int | float):
        return registered.get(name, member)
    if inspect.ismethod(member) and (name == "forward" or _is_users(member)) and not operators.is_impure(name):
        return member
    hint = hint_for(name, [key for key in registered if "." not in key])
    raise UsageError(f"a call cannot use .{name} of {type(module).__name__}{hint or f'; {IN_A_FILE}'}")


def _is_users(method: Any) -> bool:
    """Return whether the user wrote the method, and not an installed package, as with `save_pretrained`."""
    file = getattr(sys.modules.get(method.__module__), "__file__", None) or ""
    return method.__module__.partition(".")[0] != "torch" and "-packages" not in file
