"""The replacements in the table of rewrite rules whose text depends on a call's arguments.

Each function takes the arguments that it needs, by the names that `rewrites` lists. It returns the replacement as text,
or None where it has nothing to offer. Keyword-only parameters are set by the table.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

TextFunction = Callable[..., str | None]

_MOST_UNROLLED = 4  # elements of a reduction or a window that are written out one by one
_MOST_EXPONENT = 32  # each squaring doubles the rounding error
_MOST_BROADCAST = 16  # the inner size up to which a product may be faster element by element
_MOST_DIFFERENCES = 2**26  # elements of the temporary that holds the differences of all pairs of points


# Powers and norms


def power(exponent: float, base: str = "x") -> str | None:
    """Write a whole power by repeated squaring, and a half by a root: `x ** 5` is `x.square().square_().mul_(x)`."""
    whole, fraction = divmod(abs(exponent), 1)
    if fraction not in (0, 0.5) or not 0 < abs(exponent) <= _MOST_EXPONENT:
        return None
    text = base
    for bit in f"{int(whole):b}"[1:]:
        text += ".square()" if text == base else ".square_()"
        if bit == "1":
            text += f".mul_({base})"
    if fraction:
        text = f"({text} * {base}.sqrt())" if whole else f"{base}.sqrt()"
    return f"{text}.reciprocal()" if exponent < 0 else text


def _norm_of(vector: str, order: Any, axes: str) -> str | None:
    """Write the norm of an expression from element-wise operators, which are vectorised where `norm`'s loop is not.

    `vector` is `x`, or else gives a temporary. `axes` are the arguments of the sum. The text may begin with a statement
    that defines `v`. The `relu` changes no value: it stops the root's infinite slope at 0, where a row of zeros would
    get NaN for its gradient.
    """
    if not isinstance(order, int | float) or math.isnan(order):
        return None
    if math.isinf(order):
        return f"{vector}.abs().{'amax' if order > 0 else 'amin'}({axes})"
    if order == 0:
        return f"{vector}.ne(0).sum({axes}).type_as(x)"
    if order == 1:
        return f"{vector}.abs().sum({axes})"
    if order == 2:
        return f"{vector}.square().sum({axes}).relu().sqrt()"
    if order == 3 and vector != "x":  # torch vectorises a cube, and a second temporary would cost page faults
        statement, powers = "", f"{vector}.abs_().pow_(3)"
    elif order % 1 == 0 and abs(order) <= _MOST_EXPONENT:  # the sign is dropped after the products, in place
        statement, base = ("", "x") if vector == "x" else (f"v = {vector}; ", "v")
        powers = f"{power(order, base)}{'.abs_()' if order % 2 else ''}"
    else:
        statement = f"v = {vector}.abs(); "
        powers = power(order, "v") or f"v.log().mul_({order!r}).exp_()"
    return f"{statement}{powers}.sum({axes}).relu() ** (1 / {order!r})"


def norm(ord: Any = None, p: Any = None) -> str | None:
    """Write `norm` or `linalg.vector_norm` of any order."""
    order = next((order for order in (ord, p) if order is not None), 2)
    return _norm_of("x", 2 if order == "fro" else order, "dim, keepdim")


def distance(p: float) -> str | None:
    return _norm_of("(x - y)", p, "")


def pairwise_distance(p: float) -> str | None:
    return _norm_of("(x - y).add_(eps)", p, "-1, keepdim")


def all_distances(p: float, shape: list[int], result_shape: list[int], *, other: str) -> str | None:
    """Write `cdist` between the points `x` and `other`, unless their differences would take too much memory."""
    if math.prod(result_shape) * shape[-1] > _MOST_DIFFERENCES:
        return None
    return _norm_of(f"(x.unsqueeze(-2) - {other}.unsqueeze(-3))", p, "-1")


def distances_within(p: float, shape: list[int]) -> str | None:
    """Write `pdist` from the differences of all pairs of rows, unless those would take too much memory."""
    count = shape[0]
    distances = _norm_of("(x.index_select(0, i[0]) - x.index_select(0, i[1]))", p, "-1")
    if not distances or count * math.prod(shape) > _MOST_DIFFERENCES:
        return None
    return f"i = triu_indices({count}, {count}, 1, device=x.device); {distances}"


def renorm(p: float, dim: int, shape: list[int]) -> str | None:
    """Write `renorm`, with the epsilon that torch adds to a norm."""
    other_axes = [axis for axis in range(len(shape)) if axis != dim % len(shape)]
    norms = _norm_of("x", p, f"{other_axes}, True")
    if not norms:
        return None
    *statements, last = norms.split("; ")
    return "; ".join([*statements, f"n = {last}", "x * where(n > maxnorm, maxnorm / (n + 1e-7), 1)"])


# Reductions and pooling


def _folded(pair: str, parts: list[str]) -> str:
    """Combine the parts from left to right. `pair` is a format for two of them, such as `maximum({}, {})`."""
    text = parts[0]
    for part in parts[1:]:
        text = pair.format(text, part)
    return text


def unrolled(count: int, dim: Any, keepdim: bool, *, pair: str, suffix: str = "") -> str | None:
    """Write a reduction over a few elements as operations on whole slices."""
    if not (isinstance(dim, int) and 1 < count <= _MOST_UNROLLED):
        return None
    parts = [f"x.narrow(dim, {index}, 1)" if keepdim else f"x.select(dim, {index})" for index in range(count)]
    return f"({_folded(pair, parts)}){suffix}"


def pooled(shape: list[int], kernel_size: Any, stride: Any, *, rank: int, pair: str, averages: bool) -> str | None:
    """Write pooling with a small window from strided slices, one axis after the other."""
    sizes, steps = (
        [value] * rank if isinstance(value, int) else value for value in (kernel_size, stride or kernel_size)
    )
    if max(sizes) > _MOST_UNROLLED:
        return None
    statements = []
    source = "x"
    for axis, (length, size, step) in enumerate(zip(shape[-rank:], sizes, steps, strict=True)):
        reach = (length - size) // step * step + 1
        later_axes = ", :" * (rank - 1 - axis)
        last = _folded(pair, [f"{source}[..., {start}:{start + reach}:{step}{later_axes}]" for start in range(size)])
        source = f"p{axis}"
        statements.append(f"{source} = {last}")
    return "; ".join([*statements[:-1], f"({last}) / {math.prod(sizes)}" if averages else last])


def variance(count: int, correction: float | None = None, unbiased: bool = True, *, suffix: str) -> str:
    """Write `var` in two passes: the mean, and then the squares about it, in place to spare page faults."""
    degrees_of_freedom = count - (unbiased if correction is None else correction)
    return f"((x - x.mean(dim, keepdim=True)).square_().sum(dim, keepdim) / {degrees_of_freedom}){suffix}"


def variance_and_mean(count: int, correction: float | None = None, unbiased: bool = True, *, suffix: str) -> str:
    """Write `var_mean` in two passes, which share the mean."""
    degrees_of_freedom = count - (unbiased if correction is None else correction)
    squares = "(x - m).square_().sum(dim, keepdim)"
    return f"m = x.mean(dim, True); s = ({squares} / {degrees_of_freedom}){suffix}; (s, m.view_as(s))"


def with_mean(
    dim: Any = None, keepdim: bool = False, correction: float | None = None, unbiased: bool = True, *, name: str
) -> str:
    """Write `var_mean` or `std_mean`."""
    correction = int(unbiased) if correction is None else correction
    return f"{name}_mean(x, {dim}, correction={correction}, keepdim={keepdim})"


def both_extremes(dim: Any = None, keepdim: bool = False) -> str:
    return "x.aminmax()" if dim in (None, []) else f"x.aminmax(dim={dim}, keepdim={keepdim})"


def extremes(dim: int | None, *, names: tuple[str, ...]) -> str:
    """Write one result of `aminmax`, or both, as reductions of their own."""
    return ", ".join(f"x.{name}({'' if dim is None else 'dim, keepdim'})" for name in names)


# Selection in place of sorting. `field` is "values" or "indices", or "both" for the pair. A *rank* is a position in the
# sorted order.


def _picked(field: str, selection: str, suffix: str = "") -> str:
    """Write a field of an operator's named results, followed by `suffix`."""
    if field == "both":
        return f"t = {selection}; (t.values{suffix}, t.indices{suffix})"
    return f"{selection}.{field}{suffix}"


def sorted_part(
    shape: list[int],
    result_shape: list[int],
    stable: bool,
    dim: int = 0,
    descending: bool = False,
    dims: Any = None,
    index: int | None = None,
    start: int | None = None,
    end: int | None = None,
    length: int | None = None,
    *,
    field: str,
    by: Callable[..., str | None],
) -> str | None:
    """Write a slice or one element of a sorted tensor, by `from_nearer_end`, `by_rank` or `by_extreme`.

    `dims` is that of a `flip` after the sort. A stable sort promises the order of equal elements, which no selection
    keeps, so its indices are left alone.
    """
    if (stable and field != "values") or not shape:
        return None
    ranks = range(shape[dim])
    if index is not None:
        ranks = ranks[index:][:1]
    elif length is not None:
        ranks = ranks[start:][:length]
    else:
        ranks = ranks[start:end]
    if not 0 < len(ranks) < shape[dim]:
        return None
    if dims is not None:
        descending = not descending
    return by(field, ranks, shape[dim], dim, descending, keeps_axis=len(result_shape) == len(shape))


def from_nearer_end(field: str, ranks: range, count: int, dim: int, descending: bool, keeps_axis: bool) -> str:
    """Write some ranks as `topk`, from the end of the order that they are nearer to."""
    suffix = ""
    is_from_the_back = count - ranks.start < ranks.stop
    if is_from_the_back:
        ranks = range(count - ranks.stop, count - ranks.start)
        descending = not descending
    if not keeps_axis:
        suffix = f".select({dim}, -1)"
    elif ranks.start:
        suffix = f".narrow({dim}, {ranks.start}, {len(ranks)})"
    if is_from_the_back and len(ranks) > 1:
        suffix += f".flip({dim})"
    return _picked(field, f"x.topk({ranks.stop}, {dim}, largest={descending})", suffix)


def by_rank(field: str, ranks: range, count: int, dim: int, descending: bool, keeps_axis: bool) -> str | None:
    """Write one rank as `kthvalue`."""
    if len(ranks) > 1:
        return None
    k = count - ranks.start if descending else ranks.start + 1
    return _picked(field, f"x.kthvalue({k}, {dim}{', True' if keeps_axis else ''})")


def by_extreme(field: str, ranks: range, count: int, dim: int, descending: bool, keeps_axis: bool) -> str | None:
    """Write the first or the last rank as a reduction. Sorting puts NaN last, so on floats only the largest holds."""
    if len(ranks) > 1 or ranks.start not in (0, count - 1):
        return None
    name = "max" if descending == (ranks.start == 0) else "min"
    method = {"values": f"a{name}", "indices": f"arg{name}", "both": name}[field]
    return f"x.{method}({dim}{', True' if keeps_axis else ''})"


def kth_value(k: int, count: int, dim: int, keepdim: bool, *, field: str, by: Callable[..., str | None]) -> str | None:
    """Write `kthvalue` by `from_nearer_end` or `by_extreme`."""
    return by(field, range(k - 1, k), count, dim, descending=False, keeps_axis=keepdim)


def top_one(k: int, largest: bool, dim: int, *, field: str) -> str | None:
    """Write `topk(1)` as a reduction."""
    return by_extreme(field, range(1), 1, dim, descending=largest, keeps_axis=True) if k == 1 else None


def last_of_top(
    k: int, largest: bool, dim: int, shape: list[int], result_shape: list[int], *, field: str
) -> str | None:
    """Write the last element of `topk`, the usual threshold of sampling, as `kthvalue`."""
    return by_rank(field, range(k - 1, k), shape[dim], dim, largest, keeps_axis=len(result_shape) == len(shape))


def ranks_by_scatter(dim: int, descending: bool, stable: bool) -> str:
    """Write `argsort` of `argsort`. The second only inverts a permutation, which needs no sort."""
    order = f"x.argsort(dim={dim}, descending={descending}{', stable=True' if stable else ''})"
    return f"i = {order}; i.scatter(dim, i, ones_like(i).cumsum(dim) - 1)"


def quantile(
    shape: list[int], dim: int | None = None, keepdim: bool = False, q: float = 0.5, interpolation: str = "linear"
) -> str | None:
    """Write `quantile` without sorting.

    An unsorted `topk` keeps the elements from the nearer end up to the ranks that are wanted, and a second finds the
    last one or two of those. The minimum with `amax` changes only a row that has a NaN, for which `quantile` gives NaN.
    """
    count = math.prod(shape) if dim is None else shape[dim]
    if not count or (dim is None and keepdim):
        return None
    position: float = q * (count - 1)
    rounding: dict[str, Callable[[float], int]] = {"lower": math.floor, "higher": math.ceil, "nearest": round}
    if interpolation in rounding:
        position = rounding[interpolation](position)
    low = math.floor(position)
    high = math.ceil(position)
    source, axis = ("x.flatten()", 0) if dim is None else ("x", dim)
    largest = count - low < high + 1
    kept = count - low if largest else high + 1
    nearest = f"{source}.topk({kept}, {axis}, {largest}, False).values.topk({high - low + 1}, {axis}, {not largest})"
    take = f"t.narrow({axis}, {{}}, 1)" if keepdim else f"t.select({axis}, {{}})"
    text = take.format(0)
    if high > low:
        lower, upper = (take.format(0), take.format(1)) if largest else (take.format(1), take.format(0))
        text = f"{lower}.lerp({upper}, {0.5 if interpolation == 'midpoint' else position - low!r})"
    return f"t = {nearest}.values; {text}.minimum(x.amax({'' if dim is None else 'dim, keepdim'}))"


def median(shape: list[int], dim: int | None = None, keepdim: bool = False) -> str | None:
    """Write the values of `median`, which is the lower of the two middle elements."""
    return quantile(shape, dim, keepdim, 0.5, "lower")


# Others


def flat_unique(shape: list[int], dim: int, return_inverse: bool, return_counts: bool) -> str | None:
    """Write `unique` along the only axis without `dim`, with which torch compares the elements as tensors."""
    if len(shape) != 1:
        return None
    flags = {"return_inverse": return_inverse, "return_counts": return_counts}
    return f"x.unique({', '.join(f'{name}=True' for name, is_set in flags.items() if is_set)})"


def interleaved(shape: list[int]) -> str | None:
    """Write a copy whose last axis is short as a `stack`, which runs along the other axes."""
    return "stack(x.unbind(-1), -1)" if shape and shape[-1] <= _MOST_UNROLLED else None


def small_product(shape: list[int]) -> str | None:
    """Write a product of matrices with a short inner axis element by element."""
    return "(x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2)" if shape[-1] <= _MOST_BROADCAST else None
