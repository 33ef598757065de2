"""Matrix and vector products."""

import math

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import by_size, elements, shape_of
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import BEYOND_CACHE, COSTLY, GPU, INT64, OPPERF, SMALL, TINY, Sizes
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
_BYTES = (-128, 128)  # all of int8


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
    domain=_BYTES,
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
    domain={1: _BYTES, 2: (0.005, 0.01)},
    backward=False,
    flops=lambda call: 2 * elements(call) * shape_of(call, 1, "mat2")[0],
)

run_gemm_operators_benchmarks = category_runner("gemm")
