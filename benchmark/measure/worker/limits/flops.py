"""Sorts ATen's operators by what they do with their data, and counts a running one's floating-point operations."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from benchmark.analysis import flops as formulas
from benchmark.analysis.flops import Arguments

# These do so little with an element that a vectorised loop keeps up with memory.
SIMPLE = re.compile(
    r"(_foreach_)?(add|sub|mul|div|neg|abs|addcmul|addcdiv|lerp|reciprocal|sign|maximum|minimum|clamp(_min|_max)?)"
    r"|rsub|relu|(leaky_relu|hardtanh|threshold)(_backward)?|(sigmoid|tanh)_backward|where|eq|ne|[lg][te]|sgn"
    r"|(logical|bitwise)_(and|or|xor|not)|sum|mean|amax|amin|floor|ceil|round|trunc|dot|vdot|mv|addmv"
    r"|(index|scatter)_add|scatter|_?index_put(_impl)?|put|embedding_dense_backward|_embedding_bag\w*"
)
# These visit memory in an order that their shapes do not show.
JUMPS = re.compile(
    r"_?(unsafe_)?index.*|.*(embedding|scatter|sparse|unpool|unique).*|gather|take|put|cum.*|searchsorted"
)

_MAY_BE_KNOWN = re.compile(r"mm$|conv|attention|::")  # spares other operators the import of torch's flop counter


def elementwise_flops(name: str, arguments: Arguments, outputs: Sequence[Tensor]) -> int | None:
    """Return the FLOPs of element-wise arithmetic or a sum on floating-point numbers, or None for anything else."""
    if not outputs or not (outputs[0].is_floating_point() or outputs[0].is_complex()):
        return None
    elements = sum(output.numel() for output in outputs)
    return formulas.elementwise_flops(name, arguments, elements, outputs[0].is_complex())


def product_flops(name: str, arguments: Arguments, call: tuple[Any, Any, Any], output: Any) -> int | None:
    """Return the FLOPs of a product by our formulas, or else by torch's flop counter, or None for other operators.

    `call` is the operator with its args and kwargs.
    """
    counted = formulas.product_flops(name, arguments, output)
    if counted is not None or not _MAY_BE_KNOWN.search(name):
        return counted
    from torch.utils.flop_counter import flop_registry

    operator, args, kwargs = call
    formula = flop_registry.get(operator.overloadpacket)
    keywords = {key: value for key, value in kwargs.items() if key != "out"}
    return formula and formula(*args, **keywords, out_val=output)
