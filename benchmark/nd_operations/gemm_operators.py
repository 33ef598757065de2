"""Matrix and vector products, also of quantised and of grouped matrices."""

import math
from typing import Any

from benchmark.analysis.flops import grouped_product_flops
from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call, Symbol
from benchmark.nd_operations._declaring import argument, by_size, domain_of, elements, needs_kernel, shape_of
from benchmark.nd_operations._runner import category_runner
from benchmark.rules import products
from benchmark.rules.default_params import BEYOND_CACHE, COSTLY, GPU, INT64, OPPERF, SMALL, TINY, Sizes
from benchmark.rules.domains import BYTES, SCALES, group_ends
from benchmark.rules.rule import Cases, Category, args

_gemm = Category("gemm")

# (m, k, n). Default: BERT-base's projection of 128 tokens. Large: Llama-7B's feed-forward layer.
_PRODUCTS = Sizes(
    (32, 64, 48),
    ((4, 4, 4), (256, 256, 256), (128, 768, 768)),
    ((8192, 8192, 8192), (8192, 4096, 11008)),
    ((*INT64, 8),),
)
# (batch, m, k, n): attention scores of 12 heads, and one decoding step over 512 cached keys.
_BATCHES = Sizes(
    (4, 16, 32, 16),
    ((2, 4, 4, 4), (12, 128, 64, 128), (12, 1, 64, 512)),
    ((256, 2048, 128, 2048),),
    ((2**11 + 1, 1024, 1024, 8),),
)
_MATRIX_VECTOR = Sizes(SMALL, (TINY, (768, 768), (3072, 768)), (GPU,), (INT64,))
_VECTORS = Sizes((4096,), ((16,), (2**16,), (2**20,)), ((2**28,),))  # BLAS counts in 32 bits
# CUDA's int8 product wants more than 16 rows, and other sizes that are multiples of 8.
_INT8 = Sizes((32, 64, 48), ((32, 32, 32), (64, 256, 256), (32, 768, 768)), _PRODUCTS.large)


def _inner_flops(call: Call) -> int:
    """Count the operations of `inner`, which only multiplies if either side is a scalar."""
    first, second = shape_of(call), shape_of(call, 1, "other")
    return 2 * math.prod(first) * math.prod(second[:-1]) if first and second else math.prod(first + second)


_gemm.op(
    "mm",
    by_size(lambda m, k, n: args(T([m, k]), T([k, n])), _PRODUCTS).plus(
        args(T([128, 768]), T([768, 768], layout="transposed")),
        args(T([128, 768], layout="transposed"), T([768, 768])),
        args(T([1, 768]), T([768, 3072], layout="transposed")),
        args(T([512, 512]), T([512, 512])),
    ),
)
_gemm.op("addmm", by_size(lambda m, k, n: args(T([n]), T([m, k]), T([k, n], layout="transposed")), _PRODUCTS))
_gemm.op("addmm_", by_size(lambda m, k, n: args(T([m, n]), T([m, k]), T([k, n])), _PRODUCTS))
_gemm.op(
    "bmm",
    by_size(lambda b, m, k, n: args(T([b, m, k]), T([b, k, n])), _BATCHES).plus(
        args(T([12, 128, 64]), T([12, 64, 128], layout="transposed"))
    ),
)
_gemm.op("baddbmm", by_size(lambda b, m, k, n: args(T([b, m, n]), T([b, m, k]), T([b, k, n])), _BATCHES))
_gemm.op("addbmm", by_size(lambda b, m, k, n: args(T([m, n]), T([b, m, k]), T([b, k, n])), _BATCHES))
_gemm.op(
    "matmul",
    by_size(lambda m, k, n: args(T([2, m // 2, k]), T([k, n])), _PRODUCTS).plus(
        args(T([1, 12, 128, 64]), T([1, 12, 64, 128], layout="transposed")),
        args(T([4, 3, 64, 64]), T([4, 1, 64, 64])),
    ),
)
_gemm.op(
    "einsum",
    by_size(lambda b, m, k, n: args("bqd,bkd->bqk", T([b, m, k]), T([b, n, k])), _BATCHES).plus(
        args("bi,oij,bj->bo", T([32, 64]), T([32, 64, 64]), T([32, 64]))
    ),
)
_gemm.op("tensordot", by_size(lambda m, k, n: args(T([m, 4, k // 4]), T([4, k // 4, n]), dims=2), _PRODUCTS))
_gemm.op("inner", by_size(lambda m, k, n: args(T([m, k]), T([n, k])), _PRODUCTS), flops=_inner_flops)

_gemm.op(
    "mv",
    by_size(lambda m, n: args(T([m, n]), T([n])), _MATRIX_VECTOR).plus(args(T(OPPERF, layout="transposed"), T([1024]))),
    flops=lambda call: 2 * elements(call),
)
_gemm.op(
    "addmv",
    by_size(lambda m, n: args(T([m]), T([m, n]), T([n])), _MATRIX_VECTOR),
    flops=lambda call: 2 * elements(call, 1, "mat"),
)
_gemm.op("dot vdot", by_size(lambda n: args(T([n]), T([n])), _VECTORS), flops=lambda call: 2 * elements(call))
_gemm.op(
    "outer",
    by_size(lambda m, n: args(T([m]), T([n])), COSTLY),
    flops=lambda call: elements(call) * elements(call, 1, "vec2"),
)
_gemm.op(
    "addr",
    by_size(lambda m, n: args(T([m, n]), T([m]), T([n])), COSTLY),
    flops=lambda call: 2 * elements(call, 1, "vec1") * elements(call, 2, "vec2"),
)
_gemm.op(
    "kron",
    by_size(lambda m, n: args(T([m, m]), T([n, n])), Sizes((8, 8), ((2, 2), (128, 2), (16, 32)), ((128, 128),))),
    flops=lambda call: elements(call) * elements(call, 1, "other"),
)

_gemm.op(
    "_int_mm",
    by_size(lambda m, k, n: args(T([m, k], "i8"), T([k, n], "i8", layout="transposed")), _INT8),
    domain=BYTES,
    backward=False,
    flops=lambda call: 2 * elements(call) * shape_of(call, 1, "mat2")[1],
)
# Floating activations times int8 weights with a scale for each output, as in weight-only quantized decoding.
_gemm.op(
    "_weight_int8pack_mm",
    Cases(
        [args(T([4, 64]), T(SMALL, "i8"), T([64]))],
        [args(T([m, k]), T([n, k], "i8"), T([n])) for m, k, n in ((4, 64, 64), (1, 768, 3072), (8, 768, 768))],
        [args(T([m, 4096]), T(BEYOND_CACHE, "i8"), T([4096])) for m in (1, 256)],
    ),
    domain={1: BYTES, 2: SCALES},
    backward=False,
    flops=lambda call: 2 * elements(call) * shape_of(call, 1, "mat2")[0],
)

# The same with int4 weights. The CPU and CUDA each have an operator and a packing of their own.
_INT4 = Sizes((4, 128, 64), ((4, 128, 64), (1, 768, 768)), ((1, 4096, 14336), (256, 4096, 4096)))
_int4 = Category(
    "gemm",
    domain={1: "any_bits", 3: SCALES},
    backward=False,
    flops=lambda call: 2 * elements(call) * shape_of(call, 3, "qScaleAndZeros")[1],
)


def _without_int4_tiles(device_type: str) -> str | None:
    """Return why this type of device cannot multiply by int4 weights in CUDA's tiles, or None if it can."""
    if device_type == "xpu":
        return "an XPU packs int4 weights in another layout than these cases have"
    return needs_kernel("_weight_int4pack_mm")(device_type)


_int4.op(
    "_weight_int4pack_mm_for_cpu",
    by_size(products.int4_for_cpu, _INT4),
    unavailable=needs_kernel("_weight_int4pack_mm_for_cpu"),
)
_int4.op("_weight_int4pack_mm", by_size(products.int4_in_tiles, _INT4), unavailable=_without_int4_tiles)

# Products in float8, with a scale for each matrix or for each row. Most CPUs emulate them, so the default is small.
_FLOAT8 = Sizes((16, 64, 32), ((16, 64, 32), (32, 256, 256)), ((16, 4096, 14336), *_PRODUCTS.large))
_scaled = Category("gemm", backward=False, flops=lambda call: 2 * elements(call, 0, "mat_a") * _columns(call))
_SCALES_OF_RECIPES = domain_of(2, "scale_a", SCALES) | domain_of(4, "scale_b", SCALES)


def _columns(call: Call) -> int:
    """Return the number of columns of a scaled product's right operand."""
    return shape_of(call, 1, "mat_b")[-1]


def _scaled_by_tensor(m: int, k: int, n: int) -> Call:
    """Return a case of `_scaled_mm`, which tells the kind of its scales from their shapes."""
    return args(*products.float8_operands(m, k, n), T([], "f32"), T([], "f32"), out_dtype=Symbol("bf16"))


_by_tensor = by_size(products.scaled_by_tensor, _FLOAT8)
_by_row = by_size(products.scaled_by_row, _FLOAT8)
_scaled.op(
    "scaled_mm",
    Cases(_by_tensor.quick, [*_by_tensor.default, _by_row.default[-1]], [*_by_tensor.large, *_by_row.large]),
    domain=_SCALES_OF_RECIPES,
)
_scaled.op(  # the only form that torch 2.9 has
    "_scaled_mm",
    by_size(_scaled_by_tensor, _FLOAT8),
    domain=domain_of(2, "scale_a", SCALES) | domain_of(3, "scale_b", SCALES),
)

# Each expert's rows times its own matrix: (experts, rows of all of them, k, n). Large: Qwen3-30B-A3B and Mixtral.
# Every expert gets a multiple of 16 rows, which CUDA's backward needs.
_EXPERTS = Sizes(
    (2, 32, 64, 32), ((2, 32, 64, 32), (8, 256, 256, 256)), ((128, 32768, 2048, 1536), (8, 8192, 4096, 28672))
)


def _offsets(call: Call) -> dict[Any, Values]:
    """Return the domain that makes a grouped product's offsets divide it into equal groups."""
    ends = group_ends(shape_of(call, 0, "mat_a"), shape_of(call, 1, "mat_b"))
    return domain_of(2, "offs", ends)


def _grouped_flops(call: Call) -> int:
    return grouped_product_flops(argument(call, 0, "mat_a"), argument(call, 1, "mat_b"))


# torch 2.9 has only the second name.
_gemm.op("grouped_mm _grouped_mm", by_size(products.grouped, _EXPERTS), domain=_offsets, flops=_grouped_flops)
_scaled.op(
    "scaled_grouped_mm",
    by_size(products.scaled_grouped, _EXPERTS),
    domain=lambda call: _offsets(call) | _SCALES_OF_RECIPES,
    unavailable=needs_kernel("_scaled_grouped_mm_v2"),
    flops=_grouped_flops,
)


run_gemm_operators_benchmarks = category_runner("gemm")
