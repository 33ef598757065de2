"""Making and filling tensors, casting them, and quantizing."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from benchmark.base.vocabulary import Agreement
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import RUN_DTYPE, Symbol
from benchmark.nd_operations._declaring import VIEW, by_size, in_place
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import COSTLY, OPPERF, STREAMING, VERY_COSTLY, Sizes, sized, tensors
from benchmark.rules.rule import Cases, Category, args

_creation = Category("creation", tensors(sizes=COSTLY))
_from_tensor = Category("creation", tensors(sizes=COSTLY), backward=False)
_from_nothing = Category("creation", fills=("dtype", "device"), backward=False)

_IMAGES = (4, 3, 224, 224)
_BYTE = (0, 100)  # fits every integer dtype


def _shaped(*rest: object, before: tuple[T, ...] = (), sizes: Sizes = COSTLY) -> Cases:
    """Return cases for a factory, whose arguments are the tensors `before`, the shape as a list, and the `rest`."""
    return sized(lambda shape: args(*before, list(shape), *rest), sizes)


_from_nothing.op("zeros", _shaped(sizes=STREAMING))
_from_nothing.op("ones", _shaped())
_from_nothing.op("full", by_size(lambda m, n: args([m, n], 1, dtype=RUN_DTYPE)))
_from_nothing.op("empty", _shaped(sizes=VIEW), agreement=Agreement.SHAPE)
_from_nothing.op("empty_permuted", _shaped([1, 0], sizes=VIEW), agreement=Agreement.SHAPE)
_from_nothing.op("empty_strided", by_size(lambda m, n: args([m, n], [1, m]), VIEW), agreement=Agreement.SHAPE)
_from_nothing.op("eye", by_size(args))
_from_nothing.op("arange", by_size(lambda m, n: args(m * n, dtype=RUN_DTYPE)))
_from_nothing.op("linspace", by_size(lambda m, n: args(0, 100, m * n)))
_from_nothing.op("logspace", by_size(lambda m, n: args(0, 2, m * n), VERY_COSTLY))
_from_nothing.op("scalar_tensor", [args(1)])
_from_nothing.op("tril_indices triu_indices", by_size(lambda m, _: args(m, m)), fills=("device",))

_from_tensor.op("zeros_like ones_like")
_from_tensor.op("full_like", tensors(1, 1, sizes=COSTLY))
_from_tensor.op("empty_like", tensors(sizes=VIEW), agreement=Agreement.SHAPE)
_from_tensor.op("new_zeros new_ones", _shaped(before=(T([1]),)))
_from_tensor.op("new_full", _shaped(1, before=(T([1]),)))
_from_tensor.op("new_empty", _shaped(before=(T([1]),), sizes=VIEW), agreement=Agreement.SHAPE)
_from_tensor.op(
    "new_empty_strided", by_size(lambda m, n: args(T([1]), [m, n], [1, m]), VIEW), agreement=Agreement.SHAPE
)
_creation.op("fill", tensors(1, 1, sizes=COSTLY), function="torch.fill")
_creation.op("fill_", in_place(1))
_creation.op("zero_", in_place())
_creation.op("fill_diagonal_", in_place(1))

# Casts
_creation.op("half bfloat16 double cfloat")
_creation.op("cdouble chalf", tensors(sizes=VERY_COSTLY))
_creation.op("float", sized(lambda shape: args(T(shape, "bf16")), COSTLY).plus(args(T(OPPERF, "f16"))))
_from_tensor.op("byte char short int long", domain=_BYTE)
_creation.op("type_as", sized(lambda shape: args(T(shape), T([1], "bf16", grad=False)), COSTLY))
_from_tensor.op("bool")
_from_tensor.op("item", [args(T([]))])
_creation.op(
    "to",
    tensors(1, Symbol("bf16"), sizes=COSTLY).plus(
        args(T(_IMAGES), memory_format=Symbol("channels_last")), args(T(OPPERF), copy=True)
    ),
)
_creation.op(
    "copy_",
    tensors(2).plus(
        args(T(OPPERF), T(OPPERF, layout="transposed")),
        args(T(OPPERF), T([1024])),
        args(T(_IMAGES, grad=True), T(_IMAGES, "u8", values=(0, 256))),
    ),
)

# Quantization to int8, of values within (-1, 1)
_STEP = 2**-7  # the scale
_STEPS = {1: (_STEP, 2 * _STEP), 2: "zeros"}  # each channel's scale and zero point
_QINT8 = Symbol("qint8")

_from_tensor.op("quantize_per_tensor", tensors(1, _STEP, 0, _QINT8, sizes=COSTLY))
_from_tensor.op("quantize_per_tensor_dynamic", tensors(1, _QINT8, False, sizes=COSTLY))
_from_tensor.op(
    "quantize_per_channel",
    by_size(lambda m, n: args(T([m, n]), T([m]), T([m], "i64"), 0, _QINT8), VERY_COSTLY),
    domain=_STEPS,
)
_creation.op("fake_quantize_per_tensor_affine", tensors(1, _STEP, 0, -128, 127, sizes=VERY_COSTLY))
_creation.op(
    "fake_quantize_per_channel_affine",
    by_size(lambda m, n: args(T([m, n]), T([m], "f32", grad=False), T([m], "i32"), 0, -128, 127), VERY_COSTLY),
    domain=_STEPS,
)


@_from_tensor.composite(sized(lambda shape: args(T(shape, "i8"), _STEP, 0), COSTLY), domain=(-128, 128), setup=True)
def dequantize_per_tensor(integers: Tensor, scale: float, zero_point: int) -> Callable[[], Tensor]:
    """Set up `dequantize` of the quantized tensor that holds these integers, which `T` cannot describe."""
    quantized = torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)
    return lambda: quantized.dequantize()


run_creation_operators_benchmarks = category_runner("creation")
