"""Puts the eigenvalues of a general matrix into one order, since torch promises none and devices differ in it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

OPERATORS = ("linalg.eig", "linalg.eigvals")
# Eigenvalues are sorted along a slanted line. By the real part or the magnitude alone, a conjugate pair would tie.
_SLANT = 0.618


def in_order(result: Any) -> Any:
    """Return the result of one of `OPERATORS` with its eigenvalues sorted, and their vectors with them.

    Gradients pass through. The work is done on the CPU, so that it needs no further kernel of a device.
    """
    values, *vectors = result if isinstance(result, tuple) else [result]
    if not isinstance(values, Tensor) or not values.is_complex() or len(vectors) > 1:
        return result
    on_cpu = values.cpu()
    order = (on_cpu.real + _SLANT * on_cpu.imag).detach().argsort(dim=-1, stable=True)
    sorted_values = on_cpu.gather(-1, order).to(values.device)
    if not vectors:
        return sorted_values
    return sorted_values, torch.take_along_dim(vectors[0].cpu(), order.unsqueeze(-2), -1).to(values.device)
