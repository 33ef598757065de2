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
    for node in editor.calls():
        if node.target in _MUL and (found := _match(*node.args[:2]) or _match(*node.args[1::-1])):
            x, inner = found
            value, result = value_of(x), value_of(node)
            if value is None or result is None or value.dtype not in _DTYPES:
                continue
            if editor.is_written([x], after=inner, before=node):
                continue
            kernel = kernels.load("signed_log1p", value.device.type, value.dtype)
            if _strides_on(value) == result.stride():  # a later `view` relies on them
                editor.retarget(node, kernel, x)
                editor.erase_unused(inner)
                editor.counts["patterns fused"] += 1


def _match(sign: Any, log1p: Any) -> tuple[fx.Node, list[fx.Node]] | None:
    """The input and the intermediates, if nothing else uses those."""
    if not (_is_private(sign, _SIGN) and _is_private(log1p, _LOG1P) and _is_private(log1p.args[0], _ABS)):
        return None
    magnitude = log1p.args[0]
    return (sign.args[0], [sign, log1p, magnitude]) if sign.args[0] is magnitude.args[0] else None


def _is_private(node: Any, targets: tuple[Any, ...]) -> bool:
    return isinstance(node, fx.Node) and node.target in targets and len(node.users) == 1


def _strides_on(value: torch.Tensor) -> tuple[int, ...] | None:
    if not all(isinstance(size, int) for size in (*value.shape, *value.stride())):  # they depend on the data
        return None
    blank = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.ops.opperf.signed_log1p.default(blank).stride()
