"""The `fuse` pass: sign(x) * log1p(abs(x)) becomes one call of the native kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from benchmark import kernels
from benchmark.models.worker.rewrite.editor import Editor, value_of

_aten = torch.ops.aten
_MUL = (_aten.mul.Tensor, _aten.mul_.Tensor, _aten.multiply.Tensor)
_SIGN = (_aten.sign.default, _aten.sgn.default)
_LOG1P = (_aten.log1p.default, _aten.log1p_.default, _aten.special_log1p.default)
_ABS = (_aten.abs.default, _aten.absolute.default)
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def fuse(editor: Editor) -> None:
    """Replace each sign(x) * log1p(abs(x)) in the graph by the kernel, where that cannot change the result."""
    for node in editor.calls():
        if node.target not in _MUL:
            continue
        match = _match(node.args[0], node.args[1]) or _match(node.args[1], node.args[0])
        if match is None:
            continue
        x, inner = match
        value, result = value_of(x), value_of(node)
        if value is None or result is None or value.dtype not in _DTYPES:
            continue
        if editor.is_written([x], after=inner, before=node):
            continue
        kernel = kernels.load("signed_log1p", value.device.type, value.dtype)
        if _kernel_strides(value) == result.stride():  # a later `view` relies on them
            editor.retarget(node, kernel, x)
            editor.erase_unused(inner)
            editor.counts["patterns fused"] += 1


def _match(sign: Any, log1p: Any) -> tuple[fx.Node, list[fx.Node]] | None:
    """Return x and the three inner nodes if the factors are sign(x) and log1p(abs(x)), and nothing else uses them."""
    if not (_is_used_once(sign, _SIGN) and _is_used_once(log1p, _LOG1P) and _is_used_once(log1p.args[0], _ABS)):
        return None
    magnitude = log1p.args[0]
    return (sign.args[0], [sign, log1p, magnitude]) if sign.args[0] is magnitude.args[0] else None


def _is_used_once(node: Any, targets: tuple[Any, ...]) -> bool:
    """Return whether this is a call of one of `targets` whose result has a single user."""
    return isinstance(node, fx.Node) and node.target in targets and len(node.users) == 1


def _kernel_strides(value: torch.Tensor) -> tuple[int, ...] | None:
    """Return the strides that the kernel's result has for this input, or None if they cannot be known."""
    if not all(isinstance(size, int) for size in (*value.shape, *value.stride())):  # they depend on the data
        return None
    blank = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.ops.opperf.signed_log1p.default(blank).stride()
