"""Counts the floating-point operations of one ATen operator. A multiplication and an addition are two.

The formulas read only shapes and options, so they serve both real tensors in a worker and the arguments that a trace
recorded. Operators go by their names without `aten::` or a trailing underscore.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

Arguments = Mapping[str, Any]  # by their names in the operator's schema


class HasShape(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...


# These operators only move data.
MOVES = re.compile(
    r"(_foreach_)?(copy|clone|fill|zero)|_to_copy|\w+_copy|(new_)?(zeros|ones|full)(_like)?|scalar_tensor|eye|cat|stack"
    r"|flip|roll|repeat|tri[lu]|constant_pad_nd|(reflection|replication)_pad\dd|(pixel|channel)_(un)?shuffle|im2col"
    r"|embedding|(_unsafe_)?index|index_(select|fill)|gather|take|masked_(select|fill|scatter)|_local_scalar_dense"
    r"|(select|slice|diagonal|as_strided)_(scatter|backward)|diag_embed|block_diag|upsample_nearest\dd"
)
# These only allocate.
ALLOCATES = re.compile(r"(new_)?empty(_\w+)?|_empty_\w+|_efficientzerotensor")
ATTENTION = re.compile(r"_scaled_dot_product_(?:flash|efficient|cudnn)_attention(?:_for_cpu)?(?P<backward>_backward)?")

_PER_ELEMENT = {"add": 1, "sub": 1, "rsub": 1, "mul": 1, "div": 1, "neg": 1, "addcmul": 2, "addcdiv": 2, "lerp": 3}
_PER_COMPLEX_ELEMENT = {"add": 2, "sub": 2, "rsub": 2, "neg": 2, "mul": 6}

# The two operands of each matrix product. A vector counts as a matrix of one column.
MATRIX_OPERANDS = {
    **dict.fromkeys(("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), ("self", "mat2")),
    **dict.fromkeys(("addbmm", "baddbmm"), ("batch1", "batch2")),
    **dict.fromkeys(("addmm", "_addmm_activation"), ("mat1", "mat2")),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
    "dot": ("self", "tensor"),
    "vdot": ("self", "other"),
}

# Products of each group of rows with a matrix of its own, as in a mixture of experts. They multiply `self` by `mat2`.
GROUPED_PRODUCTS = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")


def _elements(tensor: HasShape) -> int:
    return math.prod(tensor.shape)


def elementwise_flops(name: str, arguments: Arguments, output_elements: int, is_complex: bool) -> int | None:
    """Count those of plain arithmetic and sums. Return None for the rest: what a logarithm takes is not defined."""
    name = name.removeprefix("_foreach_")
    if name in ("sum", "mean"):
        return _elements(arguments["self"]) * (2 if is_complex else 1)
    each = (_PER_COMPLEX_ELEMENT if is_complex else _PER_ELEMENT).get(name)
    if each is None or arguments.get("rounding_mode"):
        return None
    scalings = sum(arguments.get(factor, 1) != 1 for factor in ("alpha", "value"))
    return (each + scalings) * output_elements


def product_flops(name: str, arguments: Arguments, output: Any) -> int | None:
    """Count those of a matrix product, a convolution, attention or a recurrent layer. Return None for the rest.

    Unlike torch's flop counter, this leaves out what a causal mask hides, and allows for groups in a convolution's
    backward.
    """
    if name in MATRIX_OPERANDS:
        left, right = (arguments[operand] for operand in MATRIX_OPERANDS[name])
        return 2 * _elements(left) * (right.shape[-1] if len(right.shape) > 1 else 1)
    if name in GROUPED_PRODUCTS:
        return grouped_product_flops(arguments["self"], arguments["mat2"])
    if attention := ATTENTION.fullmatch(name):
        # Backward computes the scores again, and then the gradients of both products.
        return _attention(arguments, 3, 2) if attention["backward"] else _attention(arguments, 1, 1)
    if name == "convolution":
        return _convolution(arguments, output)
    if name == "convolution_backward":
        return _convolution(arguments, arguments["grad_output"]) * sum(arguments["output_mask"][:2])
    return _RECURRENT[name](arguments) if name in _RECURRENT else None


def grouped_product_flops(left: HasShape, right: HasShape) -> int:
    """Count those of a grouped product whose offsets cover the whole of the dimension that they divide."""
    divides_columns = len(left.shape) > len(right.shape)  # each column then meets only one of the left's matrices
    elements = math.prod(left.shape[1:]) if divides_columns else _elements(left)
    return 2 * elements * right.shape[-1]


def _convolution(arguments: Arguments, output: HasShape) -> int:
    """Each element of the output, or of a transposed convolution's input, meets one filter."""
    elements = _elements(arguments["input"] if arguments["transposed"] else output)
    return 2 * elements * math.prod(arguments["weight"].shape[1:])


def _attention(arguments: Arguments, products_with_keys: int, products_with_values: int) -> int:
    """Count so many products of the scores' size. A causal mask leaves out what lies above the diagonal."""
    *batch, queries, width = arguments["query"].shape
    keys = arguments["key"].shape[-2]
    side = min(queries, keys)
    scores = side * (side + 1) // 2 + (queries - side) * keys if arguments.get("is_causal") else queries * keys
    widths = products_with_keys * width + products_with_values * arguments["value"].shape[-1]
    return 2 * math.prod(batch) * scores * widths


def _recurrent(sequence: HasShape, weights: Sequence[HasShape]) -> int:
    """Every step of every sequence multiplies by each weight matrix once."""
    return 2 * math.prod(sequence.shape[:-1]) * sum(_elements(weight) for weight in weights if len(weight.shape) == 2)


_RECURRENT: dict[str, Callable[[Arguments], int]] = {
    "mkldnn_rnn_layer": lambda given: _recurrent(given["input"], [given["weight0"], given["weight1"]]),
    "mkldnn_rnn_layer_backward": lambda given: 2 * _recurrent(given["input"], [given["weight1"], given["weight2"]]),
    "_cudnn_rnn": lambda given: _recurrent(given["input"], given["weight"]),
    "_cudnn_rnn_backward": lambda given: (1 + given["output_mask"][3]) * _recurrent(given["input"], given["weight"]),
}
