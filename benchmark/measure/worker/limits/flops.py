"""Counts the floating-point operations (FLOPs) of one ATen operator. A multiplication and an addition are two."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from benchmark.measure.worker.limits.accesses import Arguments

# These only move data.
MOVES = re.compile(
    r"(_foreach_)?(copy|clone|fill|zero)|_to_copy|\w+_copy|(new_)?(zeros|ones|full)(_like)?|scalar_tensor|eye|cat|stack"
    r"|flip|roll|repeat|tri[lu]|constant_pad_nd|(reflection|replication)_pad\dd|(pixel|channel)_(un)?shuffle|im2col"
    r"|embedding|(_unsafe_)?index|index_(select|fill)|gather|take|masked_(select|fill|scatter)|_local_scalar_dense"
    r"|(select|slice|diagonal|as_strided)_(scatter|backward)|diag_embed|block_diag|upsample_nearest\dd"
)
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

# The FLOPs for each element of the output.
_PER_ELEMENT = {"add": 1, "sub": 1, "rsub": 1, "mul": 1, "div": 1, "neg": 1, "addcmul": 2, "addcdiv": 2, "lerp": 3}
_PER_COMPLEX_ELEMENT = {"add": 2, "sub": 2, "rsub": 2, "neg": 2, "mul": 6}


def elementwise_flops(name: str, arguments: Arguments, outputs: Sequence[Tensor]) -> int | None:
    """Return the FLOPs of element-wise arithmetic or a sum, or None for any other operator.

    What a logarithm takes, say, is not defined.
    """
    name = name.removeprefix("_foreach_")
    if not outputs or not (outputs[0].is_floating_point() or outputs[0].is_complex()):
        return None
    if name in ("sum", "mean"):
        return arguments["self"].numel() * (2 if outputs[0].is_complex() else 1)
    per_element = (_PER_COMPLEX_ELEMENT if outputs[0].is_complex() else _PER_ELEMENT).get(name)
    if per_element is None or arguments.get("rounding_mode"):
        return None
    scalings = sum(arguments.get(factor, 1) != 1 for factor in ("alpha", "value"))
    return (per_element + scalings) * sum(output.numel() for output in outputs)


def _convolution_flops(image: Tensor, weight: Tensor, output: Tensor, transposed: bool) -> int:
    """Return a convolution's FLOPs: a filter's worth of products for each output, or each input if it is transposed."""
    return 2 * (image if transposed else output).numel() * math.prod(weight.shape[1:])


def _convolution_backward_flops(given: Arguments) -> int:
    """Return the forward pass's FLOPs once for each of the input's and the weight's gradients that is wanted."""
    forward = _convolution_flops(given["input"], given["weight"], given["grad_output"], given["transposed"])
    return forward * sum(given["output_mask"][:2])


def _attention_flops(given: Arguments, with_keys: int, with_values: int) -> int:
    """Return the FLOPs of so many products of the scores' size, with the keys' width and with the values'.

    A causal mask leaves out what lies above the diagonal.
    """
    *batch, queries, width = given["query"].shape
    keys = given["key"].shape[-2]
    side = min(queries, keys)
    scores = queries * keys
    if given.get("is_causal"):
        scores = side * (side + 1) // 2 + (queries - side) * keys
    return 2 * math.prod(batch) * scores * (with_keys * width + with_values * given["value"].shape[-1])


def _recurrent_flops(sequence: Tensor, weights: Sequence[Tensor]) -> int:
    """Return a recurrent layer's FLOPs: every step of every sequence multiplies by each weight matrix once."""
    return 2 * math.prod(sequence.shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)


# What torch's flop counter lacks, and what it overstates: causal attention, and a grouped convolution's backward.
_PRODUCTS: dict[str, Callable[[Arguments], int]] = {
    "dot": lambda given: 2 * given["self"].numel(),
    "vdot": lambda given: 2 * given["self"].numel(),
    "mv": lambda given: 2 * given["self"].numel(),
    "addmv": lambda given: 2 * given["mat"].numel(),
    "addbmm": lambda given: 2 * given["batch1"].numel() * given["batch2"].shape[-1],
    "baddbmm": lambda given: 2 * given["batch1"].numel() * given["batch2"].shape[-1],
    "addmm": lambda given: 2 * given["mat1"].numel() * given["mat2"].shape[-1],
    "_int_mm": lambda given: 2 * given["self"].numel() * given["mat2"].shape[-1],
    "convolution_backward": _convolution_backward_flops,
    "mkldnn_rnn_layer": lambda given: _recurrent_flops(given["input"], [given["weight0"], given["weight1"]]),
    "mkldnn_rnn_layer_backward": lambda given: (
        2 * _recurrent_flops(given["input"], [given["weight1"], given["weight2"]])
    ),
    "_cudnn_rnn": lambda given: _recurrent_flops(given["input"], given["weight"]),
    "_cudnn_rnn_backward": lambda given: (
        (1 + given["output_mask"][3]) * _recurrent_flops(given["input"], given["weight"])
    ),
}
_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?(_backward)?")
_MAY_BE_KNOWN = re.compile(r"mm$|conv|attention|::")  # spares other operators the import of torch's flop counter


def product_flops(name: str, arguments: Arguments, call: tuple[Any, Any, Any], output: Any) -> int | None:
    """Return the FLOPs of a matrix product, convolution, attention or recurrent layer, or None for other operators.

    `call` is the operator with its args and kwargs.
    """
    if name in _PRODUCTS:
        return _PRODUCTS[name](arguments)
    if match := _ATTENTION.fullmatch(name):
        if match[3]:  # backward computes the scores again, and then four gradients
            return _attention_flops(arguments, with_keys=3, with_values=2)
        return _attention_flops(arguments, with_keys=1, with_values=1)
    if name == "convolution":
        return _convolution_flops(arguments["input"], arguments["weight"], output, arguments["transposed"])
    if not _MAY_BE_KNOWN.search(name):
        return None
    from torch.utils.flop_counter import flop_registry

    operator, args, kwargs = call
    formula = flop_registry.get(operator.overloadpacket)
    keywords = {key: value for key, value in kwargs.items() if key != "out"}
    return formula and formula(*args, **keywords, out_val=output)
