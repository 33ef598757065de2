"""The table of ATen operators as NumPy expressions with torch's meaning.

`TRANSLATORS` maps an operator's name to a function that writes its expression. Most entries are one template:

    _op("mv", "np.matmul({x}, {vec})")

An operator that NumPy lacks is not built from others.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmark.base.errors import Unsupported

USES_BLAS = re.compile(r"np\.(matmul|dot|inner|einsum|linalg)")
_DTYPES = "float16 float32 float64 complex64 complex128 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"


@dataclass(frozen=True)
class Operand:
    """An array, by its name in the generated code."""

    name: str
    value: Any  # a tensor of its shape and dtype

    def __repr__(self) -> str:
        return self.name


# Takes the arguments by their names in the schema, the traced result, and whether the operator is the in-place form.
# Returns the expression, or None if NumPy has none for these arguments.
Translator = Callable[[dict[str, Any], Any, bool], str | None]
TRANSLATORS: dict[str, Translator] = {}


def array_type(dtype: torch.dtype) -> str:
    """Return the text of NumPy's type for a dtype, such as "np.float32". Raises `Unsupported` if it has none."""
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES.split():
        raise Unsupported(f"NumPy has no {name}; use float16 or float32")
    return "np.bool_" if name == "bool" else f"np.{name}"


def _dtype_keywords(operands: list[Any], result: torch.Tensor) -> str:
    """Return the keywords that make a ufunc compute in torch's result dtype, or "" if none are needed.

    NumPy promotes mixed dtypes, and integers under `sin`, further than torch does.
    """
    dtypes = {item.value.dtype for item in operands if isinstance(item, Operand)}
    is_plain = dtypes == {result.dtype} or result.dtype == torch.bool or any(dtype.is_complex for dtype in dtypes)
    return "" if is_plain else f", dtype={array_type(result.dtype)}, casting='unsafe'"


def _ufunc(function: str) -> Translator:
    """Return the translator for an element-wise operator that is the NumPy ufunc of this name."""

    def translate(arguments: dict[str, Any], result: Any, in_place: bool) -> str | None:
        rest = dict(arguments)
        alpha = rest.pop("alpha", 1)
        mode = rest.pop("rounding_mode", None)
        operands = list(rest.values())
        if mode == "trunc" or "decimals" in rest or not isinstance(result, torch.Tensor):
            return None
        if function == "heaviside" and not result.is_floating_point():
            return None
        texts = [repr(item) for item in operands]
        if function == "rsub":
            texts.reverse()
        if alpha != 1:
            texts[1] = f"{alpha!r} * {texts[1]}"
        name = function
        if function == "rsub":
            name = "subtract"
        elif mode == "floor":
            name = "floor_divide"
        elif function == "rint" and not result.is_floating_point():
            name = "positive"
        if in_place:
            texts.append(f"out={operands[0]}")
        return f"np.{name}({', '.join(texts)}{_dtype_keywords(operands, result)})"

    return translate


def _register(names: str, translator: Translator) -> None:
    """Enter a translator for each of the operators in `names`, which are separated by spaces."""
    TRANSLATORS.update(dict.fromkeys(names.split(), translator))


def _op(names: str, template: str | Callable[..., str | None]) -> None:
    """Enter a template for each of the operators in `names`, which have no in-place form.

    A template is a format string or a function. It gets the schema's arguments by name, with `self` called `x`. It also
    gets `op` (the operator's name) and `out` (the result), and for a tensor result its `type` and `shape`.
    """

    def translate(op: str, arguments: dict[str, Any], result: Any, in_place: bool) -> str | None:
        known = {"x" if name == "self" else name: value for name, value in arguments.items()}
        known |= {"op": op, "out": result}
        if isinstance(result, torch.Tensor):
            known |= {"type": array_type(result.dtype), "shape": tuple(result.shape)}
        if in_place:
            return None
        try:
            return template.format(**known) if isinstance(template, str) else template(**known)
        except (KeyError, TypeError):  # another overload
            return None

    TRANSLATORS.update({name: partial(translate, name) for name in names.split()})


# Element-wise operators: those that have the same name in NumPy, and then the others as TORCH:NUMPY.
_SAME_NAME = """abs sign square sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc
reciprocal deg2rad rad2deg isnan isinf isfinite signbit add maximum minimum fmax fmin fmod remainder floor_divide hypot
copysign nextafter logaddexp logaddexp2 heaviside gcd lcm float_power logical_not logical_and logical_or logical_xor
bitwise_not bitwise_and bitwise_or bitwise_xor"""
_RENAMED = """neg:negative sub:subtract rsub:rsub mul:multiply div:divide true_divide:divide pow:power round:rint
asin:arcsin acos:arccos atan:arctan asinh:arcsinh acosh:arccosh atanh:arctanh atan2:arctan2 eq:equal ne:not_equal
lt:less le:less_equal gt:greater ge:greater_equal conj_physical:conjugate bitwise_left_shift:left_shift
bitwise_right_shift:right_shift"""
for _entry in (*_SAME_NAME.split(), *_RENAMED.split()):
    _register(_entry.partition(":")[0], _ufunc(_entry.rpartition(":")[2]))


def _clip(arguments: dict[str, Any], result: Any, in_place: bool) -> str:
    """Translate `clamp`."""
    x, low, high = arguments["self"], arguments.get("min"), arguments.get("max")
    out = f", out={x}" if in_place else ""
    return f"np.clip({x}, {low}, {high}{out}{_dtype_keywords([x, low, high], result)})"


def _assign(arguments: dict[str, Any], result: Any, in_place: bool) -> str:
    """Translate `copy_`, `fill_` and `zero_`. `np.copyto` returns None, so `or` gives the target."""
    target, *rest = arguments.values()
    return f"np.copyto({target}, {rest[0] if rest else 0}, 'unsafe') or {target}"


_register("clamp clip", _clip)
_register("copy_ fill_ zero_", _assign)
_register("relu", lambda a, result, in_place: _ufunc("maximum")({**a, "other": 0}, result, in_place))
_op("nan_to_num", lambda x, nan, posinf, neginf, **_: f"np.nan_to_num({x}, True, {nan or 0.0}, {posinf}, {neginf})")
_op("isclose", "np.isclose({x}, {other}, {rtol}, {atol}, {equal_nan})")
_op("where", "np.where({condition}, {x}, {other}).astype({type}, copy=False)")
_op("masked_fill", "np.where({mask}, {type}({value}), {x})")
_op("sinc angle i0", "np.{op}({x}).astype({type}, copy=False)")
_op("isposinf isneginf isreal real imag argwhere", "np.{op}({x})")


def _axes(dim: Any) -> Any:
    """Return torch's `dim` as NumPy's `axis`. An empty list means all dimensions, which is None in NumPy."""
    if dim is None or isinstance(dim, int):
        return dim
    return tuple(dim) or None


def _reduction(op: str, x: Operand, out: Any, dim: Any = None, keepdim: bool = False, **rest: Any) -> str | None:
    """Translate a reduction. With `typed=True` it is one that takes a `dtype` in NumPy."""
    if "other" in rest:
        return _ufunc(f"{op}imum")({"self": x, "other": rest["other"]}, out, False)
    if not isinstance(out, torch.Tensor):  # values with their indices
        return None
    words = []
    if _axes(dim) is not None:
        words.append(f"axis={_axes(dim)}")
    if keepdim:
        words.append("keepdims=True")
    if op in ("var", "std"):
        correction = rest["unbiased"] if "unbiased" in rest else rest["correction"]
        words.append(f"ddof={1 if correction is None else correction + 0}")  # + 0 makes a bool a number
    if rest.get("typed") and out.dtype != x.value.dtype:
        words.append(f"dtype={rest['type']}")
    return f"np.{op}({', '.join([x.name, *words])})"


_op("sum mean prod nansum nanmean", partial(_reduction, typed=True))
_op("amax amin max min argmax argmin all any var std count_nonzero", _reduction)
_op("cumsum cumprod", "np.{op}({x}, {dim}, {type})")
_op("argsort", lambda x, dim, descending, **_: None if descending else f"np.argsort({x}, {dim}, 'stable')")
_op("msort", "np.sort({x}, 0)")
_op("nonzero", "np.argwhere({x})")

_op("mm bmm", "np.matmul({x}, {mat2})")
_op("matmul inner kron", "np.{op}({x}, {other})")
_op("mv", "np.matmul({x}, {vec})")
_op("dot", "np.dot({x}, {tensor})")
_op("outer", "np.outer({x}, {vec2})")
_op("trace", "np.trace({x}, dtype={type})")
_op(
    "linear",
    lambda input, weight, bias, **_: f"np.matmul({input}, {weight}.T)" + ("" if bias is None else f" + {bias}"),
)
_op("einsum", lambda equation, tensors, **_: f"np.einsum({equation!r}, {str(tensors)[1:-1]}, optimize=True)")
_op("linalg_inv", "np.linalg.inv({A})")
_op("linalg_det", "np.linalg.det({A})")
_op("linalg_solve", lambda A, B, left, **_: f"np.linalg.solve({A}, {B})" if left else None)
_op("linalg_cholesky", lambda x, upper, **_: None if upper else f"np.linalg.cholesky({x})")
_op("linalg_svdvals", "np.linalg.svd({A}, compute_uv=False)")
_op("linalg_eigvalsh", "np.linalg.eigvalsh({x}, {UPLO!r})")
for _name in ("fft", "ifft", "rfft", "irfft"):
    _op(f"fft_{_name}", f"np.fft.{_name}({{x}}, {{n}}, {{dim}}, {{norm!r}}).astype({{type}}, copy=False)")


def _slice(x: Operand, dim: int, text: str) -> str:
    """Return an expression that indexes dimension `dim` of `x` with `text`."""
    return f"{x}[{':, ' * (dim % x.value.dim())}{text}]"


def _cast_or_copy(x: Operand, out: torch.Tensor, type: str, copy: bool = False, **_: Any) -> str | None:
    """Translate a cast or a copy, so that the array gets the order in memory that torch's result has."""
    if out.dtype == x.value.dtype and out.stride() == x.value.stride() and not copy:
        return x.name
    if out.is_contiguous():
        return f"{x}.astype({type}, 'C')"
    order = sorted(range(out.dim()), key=lambda dim: -out.stride()[dim])
    back = [order.index(dim) for dim in range(out.dim())]
    return f"{x}.transpose({order}).astype({type}, 'C').transpose({back})"


_op("to contiguous type_as", _cast_or_copy)
_op("clone _to_copy lift_fresh_copy", lambda x, out, type, **_: _cast_or_copy(x, out, type, copy=True))
_op("detach alias", "{x}")
_op("reshape flatten unflatten squeeze unsqueeze ravel", "{x}.reshape({shape})")
_op("view", lambda x, size, **_: f"{x}.reshape({size})")
_op("expand broadcast_to", "np.broadcast_to({x}, {shape})")
_op("t numpy_T", "{x}.T")
_op("transpose", "{x}.swapaxes({dim0}, {dim1})")
_op("permute", "{x}.transpose({dims})")
_op("slice", lambda x, dim, start, end, step, **_: _slice(x, dim, f"{start}:{end}:{step}"))
_op("select", lambda x, dim, index, **_: _slice(x, dim, f"{index}, ..."))
_op("chunk", lambda x, dim, out, **_: f"np.split({x}, {[out[0].shape[dim] * n for n in range(1, len(out))]}, {dim})")
_op("cat concat concatenate", "np.concatenate({tensors}, {dim}, dtype={type})")
_op("stack", "np.stack({tensors}, {dim}, dtype={type})")
_op("flip", lambda x, dims, **_: f"np.flip({x}, {tuple(dims)}).copy()")  # torch's copies
_op("roll", lambda x, shifts, dims, **_: f"np.roll({x}, {tuple(shifts)}, {tuple(dims) or None})")
_op("repeat", "np.tile({x}, {repeats})")
_op("tile", "np.tile({x}, {dims})")
_op("tril triu", "np.{op}({x}, {diagonal})")
_op("diagonal", "np.diagonal({x}, {offset}, {dim1}, {dim2})")
_op("index_select", "np.take({x}, {index}, {dim})")
_op("take", "np.take({x}, {index})")
_op("embedding", "np.take({weight}, {indices}, 0)")
_op("masked_select", lambda x, mask, **_: f"{x}[{mask}]" if x.value.shape == mask.value.shape else None)
_op("index", lambda x, indices, **_: f"{x}[{', '.join(':' if item is None else item.name for item in indices)}]")
for _name in ("zeros", "ones", "empty"):
    _op(f"{_name} {_name}_like new_{_name}", f"np.{_name}({{shape}}, {{type}})")
_op("full full_like", "np.full({shape}, {fill_value}, {type})")
