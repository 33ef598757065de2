"""The functions that `load` returns. Importing this module builds the library and registers its operators.

Each first tries a direct binding to C++, which saves the cost of the dispatcher. It calls the operator through
`torch.ops` when the binding declines the arguments, or when Dynamo is tracing. `plain.py` says what each computes.
"""

from __future__ import annotations

import torch
from torch.compiler import is_dynamo_compiling

from benchmark.kernels._build import import_module

_direct = import_module()


def signed_log1p(x: torch.Tensor) -> torch.Tensor:
    if is_dynamo_compiling() or (out := _direct.signed_log1p(x)) is NotImplemented:
        return torch.ops.opperf.signed_log1p.default(x)
    return out


def stick(x: torch.Tensor) -> torch.Tensor:
    if is_dynamo_compiling() or (out := _direct.stick(x)) is NotImplemented:
        return torch.ops.opperf.stick.default(x)
    return out


def unstick(y: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    if is_dynamo_compiling() or (out := _direct.unstick(y, rows, cols)) is NotImplemented:
        return torch.ops.opperf.unstick.default(y, rows, cols)
    return out
