"""Counts the FLOPs and bytes of one call from the arguments that a profiler recorded.

The FLOPs come from the formulas that `run` uses. The bytes are the least that must move: each input is read once, and
the output written once. A profile does not record outputs, so their sizes are worked out for each family of operators.
An operator that belongs to none has no count, since a guess would give a wrong rate.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmark.analysis import flops
from benchmark.analysis.flops import Arguments
from benchmark.dumps.events import Inputs
from benchmark.dumps.records import CPP_DTYPES
from benchmark.dumps.signatures import Schema, literal, schemas_of

_GIVES_BOOLEANS = re.compile(r"eq|ne|[lg][te]|logical_\w+|is(nan|inf|posinf|neginf|finite)|signbit")
_REDUCES = re.compile(r"sum|mean|prod|a?max|a?min|argm(ax|in)|all|any|norm|linalg_vector_norm|var|std|logsumexp")
# These read their inputs, and write one tensor like the first of them.
_KEEPS_THE_SHAPE = re.compile(
    r"_(log_|safe_)?softmax(_backward_data)?|(native|cudnn|miopen)_(layer|batch|group)_norm(_backward)?"
    r"|_fused_rms_norm(_backward)?|native_dropout(_backward)?|cumsum|cumprod|flip|roll|tri[lu]"
)
# Allocating takes no work, and neither does asking a tensor about itself.
_KEEPS_BOOKS = re.compile(r"resize_|resolve_(conj|neg)|result_type|_unsafe_view|set_|is_\w+|item|_local_scalar_dense")


class Work(NamedTuple):
    """What one call has to do."""

    flops: int | None  # None where they are not defined, as for a logarithm
    bytes_moved: int
    product_dtype: str | None = None  # that of the operands, if the FLOPs are those of a product, such as "bf16"


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    strides: Any = None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def element_bytes(self) -> int:
        return int(re.findall(r"\d+", self.dtype)[0]) // 8

    @property
    def bytes(self) -> int:
        """The size of its distinct elements. An expanded dimension, whose stride is 0, adds none."""
        has_strides = isinstance(self.strides, list) and len(self.strides) == len(self.shape)
        strides = self.strides if has_strides else [1] * len(self.shape)
        sizes = (size if stride else min(size, 1) for size, stride in zip(self.shape, strides, strict=True))
        return math.prod(sizes) * self.element_bytes

    def like(self, *shape: int) -> _Tensor:
        return _Tensor(shape, self.dtype)


# From an operator's name and arguments: its output, and the bytes that it reads.
_Family = Callable[[str, Arguments], tuple[_Tensor, int]]


def _stem(event_name: str) -> str:
    """Return `add` for `aten::add_`."""
    return re.sub(r"(?<!_)_$", "", event_name.removeprefix("aten::").partition(".")[0])


@functools.lru_cache(maxsize=8192)
def _family_of(event_name: str) -> _Family | None:
    """Return the function that gives this operator's output and the bytes that it reads, or None if there is none."""
    name = _stem(event_name)
    if not event_name.startswith("aten::") or not (schemas := schemas_of(name)):
        return None
    if name in flops.MATRIX_OPERANDS:
        return _matrix_product
    if flops.ATTENTION.fullmatch(name):
        return _attention
    if _REDUCES.fullmatch(name):
        return _reduction
    if _KEEPS_THE_SHAPE.fullmatch(name):
        return _same_shape
    return _OTHER_FAMILIES.get(name) or (_pointwise if any(schema.is_pointwise for schema in schemas) else None)


def has_formula(event_name: str) -> bool:
    """Return whether the work of this operator can be counted from its arguments."""
    return _family_of(event_name) is not None


def does_no_work(event_name: str) -> bool:
    """Return whether an operator only makes a view, allocates, or looks at a tensor's metadata."""
    name = event_name.removeprefix("aten::")
    if name == event_name:
        return False
    is_view = any(schema.is_view for schema in schemas_of(_stem(name)))
    return is_view or bool(flops.ALLOCATES.fullmatch(name) or _KEEPS_BOOKS.fullmatch(name))


def work_of(event_name: str, inputs: Inputs) -> Work | None:
    """Return the work of one call, or None if its operator has no formula or the profile lacks what that needs."""
    family, name = _family_of(event_name), _stem(event_name)
    arguments = named_arguments(event_name, inputs)
    if family is None or arguments is None:
        return None
    try:
        output, bytes_read = family(name, arguments)
        products = flops.product_flops(name, arguments, output)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):  # an argument was not recorded
        return None
    bytes_moved = bytes_read + output.bytes
    if products is not None:
        dtype = _operands(name, arguments)[0].dtype
        return Work(products * (4 if dtype.startswith("c") else 1), bytes_moved, dtype)
    if flops.MOVES.fullmatch(name):
        return Work(0, bytes_moved)
    if output.dtype.startswith(("f", "bf", "c")):
        return Work(flops.elementwise_flops(name, arguments, output.elements, output.dtype[0] == "c"), bytes_moved)
    return Work(None, bytes_moved)


def named_arguments(event_name: str, inputs: Inputs) -> dict[str, Any] | None:
    """Return the recorded tensors and values by their names in the schema, without those that only receive a result."""
    if inputs.types is None:
        return None
    nothing = [None] * len(inputs.dims)
    recorded = zip(inputs.types, inputs.dims, inputs.strides or nothing, inputs.values or nothing, strict=True)
    values = [_tensor(str(kind), dims, strides) or literal(text) for kind, dims, strides, text in recorded]
    name, _, overload = event_name.removeprefix("aten::").partition(".")
    schemas = [schema for schema in schemas_of(name) if overload in ("", schema.overload) and _fits(schema, values)]
    if not schemas:
        return None
    parameters = min(schemas, key=lambda schema: abs(len(schema.parameters) - len(values))).parameters
    return {
        parameter.name: value
        for parameter, value in zip(parameters, values, strict=False)
        if value is not None and not (parameter.keyword and parameter.type == "Tensor" and not parameter.optional)
    }


def _tensor(kind: str, dims: Any, strides: Any) -> _Tensor | None:
    """Return a recorded argument as a tensor, or None if it is anything else."""
    dtype = "f8" if "Float8" in kind else CPP_DTYPES.get(kind.removeprefix("struct "))
    if dtype and isinstance(dims, list) and all(type(size) is int and size >= 0 for size in dims):
        return _Tensor(tuple(dims), dtype, strides)
    return None


def _fits(schema: Schema, values: list[Any]) -> bool:
    """Return whether the tensors stand where the schema has them. Other versions of torch may have more parameters."""
    pairs = zip(schema.parameters, values, strict=False)
    return all(
        value is None or isinstance(value, _Tensor) == (parameter.type == "Tensor") for parameter, value in pairs
    )


def _tensors(arguments: Arguments) -> list[_Tensor]:
    return [value for value in arguments.values() if isinstance(value, _Tensor)]


def _all_bytes(arguments: Arguments) -> int:
    return sum(tensor.bytes for tensor in _tensors(arguments))


def _operands(name: str, arguments: Arguments) -> list[_Tensor]:
    """Return the tensors that a product multiplies, without its bias or scales where those come first."""
    if name in flops.MATRIX_OPERANDS:
        return [arguments[operand] for operand in flops.MATRIX_OPERANDS[name]]
    return _tensors(arguments)


def _matrix_product(name: str, arguments: Arguments) -> tuple[_Tensor, int]:
    """Return the output of a matrix product, and the bytes that it reads."""
    left, right = _operands(name, arguments)
    rows = left.shape[1:-1] if name == "addbmm" else left.shape[:-1]
    dtype = {"_int_mm": "i32", "_scaled_mm": "bf16", "_scaled_mm_v2": "bf16"}.get(name, left.dtype)
    return _Tensor((*rows, right.shape[-1] if len(right.shape) > 1 else 1), dtype), _all_bytes(arguments)


def _attention(name: str, arguments: Arguments) -> tuple[_Tensor, int]:
    """Return a tensor as large as attention's output, or as its three gradients, and the bytes that it reads."""
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    if "is_causal" not in arguments:
        raise LookupError("the mask halves the work")
    if name.endswith("_backward"):
        return query.like(query.elements + key.elements + value.elements), _all_bytes(arguments)
    return query.like(*query.shape[:-1], value.shape[-1]), _all_bytes(arguments)


def _convolution(name: str, arguments: Arguments) -> tuple[_Tensor, int]:
    """Return the output of a convolution, and the bytes that it reads."""
    image, weight = arguments["input"], arguments["weight"]
    sizes = []
    for axis, (size, window) in enumerate(zip(image.shape[2:], weight.shape[2:], strict=True)):
        # One value may stand for every axis.
        stride, padding, dilation, extra = (
            arguments[option][axis % len(arguments[option])]
            for option in ("stride", "padding", "dilation", "output_padding")
        )
        reach = dilation * (window - 1) + 1 - 2 * padding
        sizes.append((size - 1) * stride + reach + extra if arguments["transposed"] else (size - reach) // stride + 1)
    channels = weight.shape[1] * arguments["groups"] if arguments["transposed"] else weight.shape[0]
    return image.like(image.shape[0], channels, *sizes), _all_bytes(arguments)


def _convolution_backward(name: str, arguments: Arguments) -> tuple[_Tensor, int]:
    """Return a tensor as large as the wanted gradients, and the bytes read: each operand only for the other's."""
    image, weight, gradient = arguments["input"], arguments["weight"], arguments["grad_output"]
    for_image, for_weight, _ = arguments["output_mask"]
    output = image.like(for_image * image.elements + for_weight * weight.elements)
    return output, gradient.bytes + for_image * weight.bytes + for_weight * image.bytes


def _pointwise(name: str, arguments: Arguments) -> tuple[_Tensor, int]:
    """Return the broadcast output of an element-wise operator, and the bytes that it reads."""
    tensors = _tensors(arguments)
    rank = max(len(tensor.shape) for tensor in tensors)
    padded = [(1,) * (rank - len(tensor.shape)) + tensor.shape for tensor in tensors]
    shape = tuple(max(sizes) if all(sizes) else 0 for sizes in zip(*padded, strict=True))
    # A tensor with no dimensions counts as a Python number, and does not widen the result.
    widest = max(
        tensors,
        key=lambda tensor: (
            bool(tensor.shape),
            tensor.dtype[0] in "fc" or tensor.dtype == "bf16",
            tensor.element_bytes,
        ),
    )
    return _Tensor(shape, "b8" if _GIVES_BOOLEANS.fullmatch(name) else widest.dtype), _all_bytes(arguments)


def _reduction(name: str, arguments: Arguments) -> tuple[_Tensor, int]:
    """Return the output of a reduction, and the bytes that it reads."""
    if "other" in arguments:  # max(a, b)
        return _pointwise(name, arguments)
    source = arguments["self"]
    axes = arguments.get("dim", [])
    axes = {axis % max(len(source.shape), 1) for axis in (axes if isinstance(axes, list) else [axes])}
    kept = [size for axis, size in enumerate(source.shape) if axes and axis not in axes]
    return source.like(*kept), source.bytes


def _same_shape(name: str, arguments: Arguments) -> tuple[_Tensor, int]:
    first = _tensors(arguments)[0]
    return first.like(*first.shape), _all_bytes(arguments)


def _overwrite(name: str, arguments: Arguments) -> tuple[_Tensor, int]:
    return arguments["self"], _all_bytes(arguments) - arguments["self"].bytes


def _lookup(name: str, arguments: Arguments) -> tuple[_Tensor, int]:
    """Return the output of a lookup, and the bytes that it reads: only those that the indices pick."""
    table, indices = _tensors(arguments)[:2]
    per_index = 1 if name == "gather" else table.elements // table.shape[arguments["dim"] if "self" in arguments else 0]
    output = table.like(indices.elements * per_index)
    return output, min(output.bytes, table.bytes) + indices.bytes


_OTHER_FAMILIES: dict[str, _Family] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(("copy", "fill", "zero"), _overwrite),
    **dict.fromkeys(("embedding", "index_select", "gather"), _lookup),
}
