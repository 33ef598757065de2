"""The arguments of quantised and grouped matrix products, in the layouts that their kernels need.

Each function makes the case that multiplies [m, k] by [k, n]. Both the catalogue and the preset `llm` use them.
"""

from __future__ import annotations

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call, Symbol
from benchmark.rules.rule import args

_FLOAT8 = "f8e4m3fn"  # for weights and activations; e5m2 is for gradients
_BY_TENSOR = Symbol("ScalingType.TensorWise")
_BY_ROW = Symbol("ScalingType.RowWise")
_INT4_GROUP = 128  # so many weights of a row share a scale and a zero point
_INNER_TILES = 8  # of 16 weights each, that CUDA's packing keeps together


def int8_weights(m: int, k: int, n: int) -> Call:
    """Return a case of `_weight_int8pack_mm` in bfloat16, the dtype that its vectorised kernel takes."""
    return args(T([m, k], "bf16"), T([n, k], "i8"), T([n], "bf16"))


def _int4_weights(m: int, k: int, n: int, packed: T) -> Call:
    """Return a case of an int4 product. Any bits are valid packed weights, so nothing has to be packed."""
    return args(T([m, k], "bf16"), packed, _INT4_GROUP, T([k // _INT4_GROUP, n, 2], "bf16"))


def int4_for_cpu(m: int, k: int, n: int) -> Call:
    """Return a case of `_weight_int4pack_mm_for_cpu`, which holds two weights in a byte."""
    return _int4_weights(m, k, n, T([n, k // 2], "u8"))


def int4_in_tiles(m: int, k: int, n: int) -> Call:
    """Return a case of `_weight_int4pack_mm`, whose weights lie in the tiles of a tensor core."""
    return _int4_weights(m, k, n, T([n // 8, k // (16 * _INNER_TILES), 32, _INNER_TILES // 2], "i32"))


def float8_operands(m: int, k: int, n: int) -> tuple[T, T]:
    """Return a row-major and a column-major matrix, the only layouts that CUDA's float8 product takes."""
    return T([m, k], _FLOAT8), T([k, n], _FLOAT8, layout="transposed")


def scaled_by_tensor(m: int, k: int, n: int) -> Call:
    """Return a case of `scaled_mm` with one scale for each operand."""
    return args(*float8_operands(m, k, n), T([], "f32"), _BY_TENSOR, T([], "f32"), _BY_TENSOR)


def scaled_by_row(m: int, k: int, n: int) -> Call:
    """Return a case of `scaled_mm` with a scale for each row and each column of the result."""
    return args(*float8_operands(m, k, n), T([m, 1], "f32"), _BY_ROW, T([1, n], "f32"), _BY_ROW)


def grouped(groups: int, m: int, k: int, n: int) -> Call:
    """Return a case of `grouped_mm` in which the groups share the `m` rows."""
    return args(T([m, k]), T([groups, k, n], layout="transposed"), offs=T([groups], "i32"))


def scaled_grouped(groups: int, m: int, k: int, n: int) -> Call:
    """Return a case of `scaled_grouped_mm` with a scale for each row, and for each column of each group."""
    operands = T([m, k], _FLOAT8), T([groups, k, n], _FLOAT8, layout="transposed")
    return args(*operands, T([m], "f32"), _BY_ROW, T([groups, n], "f32"), _BY_ROW, offs=T([groups], "i32"))
