"""Dtype names and sizes, known without importing torch."""

from __future__ import annotations

from typing import NamedTuple

from benchmark.base.errors import unknown


class DType(NamedTuple):
    """One of torch's dtypes, with every name that a user may give it."""

    short: str  # as in a call's label
    name: str  # torch's
    size: int  # of an element, in bytes
    kind: str  # float, complex, int, uint or bool
    nicknames: tuple[str, ...] = ()


DTYPES = (
    DType("f32", "float32", 4, "float", ("float", "fp32")),
    DType("f64", "float64", 8, "float", ("double", "fp64")),
    DType("f16", "float16", 2, "float", ("half", "fp16")),
    DType("bf16", "bfloat16", 2, "float"),
    DType("f8e4m3fn", "float8_e4m3fn", 1, "float"),
    DType("f8e5m2", "float8_e5m2", 1, "float"),
    DType("f8e4m3fnuz", "float8_e4m3fnuz", 1, "float"),  # this and the next are AMD's
    DType("f8e5m2fnuz", "float8_e5m2fnuz", 1, "float"),
    DType("f8e8m0fnu", "float8_e8m0fnu", 1, "float"),  # only powers of two: the scales of the MX formats
    DType("i8", "int8", 1, "int"),
    DType("i16", "int16", 2, "int", ("short",)),
    DType("i32", "int32", 4, "int", ("int",)),
    DType("i64", "int64", 8, "int", ("long",)),
    DType("u8", "uint8", 1, "uint"),
    DType("u16", "uint16", 2, "uint"),
    DType("u32", "uint32", 4, "uint"),
    DType("u64", "uint64", 8, "uint"),
    DType("b8", "bool", 1, "bool"),
    DType("c32", "complex32", 4, "complex", ("chalf",)),
    DType("c64", "complex64", 8, "complex", ("cfloat",)),
    DType("c128", "complex128", 16, "complex", ("cdouble",)),
)

_BY_NAME = {name: dtype for dtype in DTYPES for name in (dtype.short, dtype.name, *dtype.nicknames)}


def find_dtype(name: object) -> DType | None:
    """Return the dtype that a short name, a long name, or a torch or NumPy dtype stands for, or None."""
    return _BY_NAME.get(name.__name__ if isinstance(name, type) else str(name).removeprefix("torch."))


def dtype_of(name: object) -> DType:
    """Return the dtype that `find_dtype` finds, or raise a UsageError that suggests a name."""
    dtype = find_dtype(name)
    if dtype is None:
        raise unknown("dtype", name, (dtype.name for dtype in DTYPES))
    return dtype
