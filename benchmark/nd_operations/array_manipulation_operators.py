"""Operators that rearrange, reshape, expand, join and split. Most views have a `_copy` twin with the same cases."""

from __future__ import annotations

from collections.abc import Callable

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import VIEW, by_size
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import COSTLY, MEDIUM, OPPERF, TINY, VERY_COSTLY, Sizes, sized, tensors
from benchmark.rules.rule import Cases, Category, args

_array = Category("array_manipulation", tensors(sizes=VIEW))
_COPIES = COSTLY._replace(default=(TINY, (512, 512)))
_FEATURE_MAP = (8, 64, 28, 28)


def _view(names: str, case: Callable[[int, int], Call], twin: str = "", **fields: object) -> None:
    """Register views with the cases `case(rows, columns)`, and `twin`, which copies what they would show."""
    _array.op(names, by_size(case, VIEW), **fields)
    _array.op(twin, by_size(case, _COPIES))


def _matrix(*rest: object, **keywords: object) -> Callable[[int, int], Call]:
    """Return a case for `_view` whose arguments are one matrix and then these."""
    return lambda m, n: args(T([m, n]), *rest, **keywords)


def _joined(count: int, **keywords: object) -> Cases:
    """Return cases whose argument is a list of `count` matrices, which together have the preset's shape."""
    return by_size(lambda m, n: args([T([m // count, n])] * count, **keywords))


# Rearrange
_view("t Tensor.T H mT mH", _matrix(), "t_copy")
_view("transpose", _matrix(0, 1), "transpose_copy")
_view("permute", lambda m, n: args(T([2, m // 2, 4, n // 4]), [0, 2, 1, 3]), "permute_copy")
_view("movedim", lambda m, n: args(T([2, m // 2, n]), 0, -1))
_array.op("flip", tensors(1, [1], sizes=COSTLY).plus(args(T(OPPERF), [0])))
_array.op("fliplr flipud rot90 tril triu", tensors(sizes=COSTLY))
_array.op("roll", tensors(1, 1, 1, sizes=COSTLY).plus(args(T([1, 56, 56, 96]), (-3, -3), (1, 2))))  # Swin's shift
_array.op("clone", tensors().plus(args(T(OPPERF, layout="sliced"))))
_array.op(
    "contiguous",
    sized(lambda shape: args(T(shape, layout="transposed")), COSTLY).plus(
        args(T(_FEATURE_MAP, layout="channels_last")),
        args(T([4, 128, 12, 64], stride=(98304, 64, 8192, 1))),  # merging attention heads
    ),
)

# Shape
_view("view", lambda m, n: args(T([m, n]), [m, 4, n // 4]), "view_copy")
_view("view_as reshape_as", lambda m, n: args(T([m, n]), T([m, 4, n // 4], grad=False)))
_array.op("reshape", tensors(1, [-1], sizes=VIEW).plus(args(T(OPPERF, layout="transposed"), [-1])))
_array.op("flatten", tensors(sizes=VIEW).plus(args(T(_FEATURE_MAP, layout="channels_last"), 1)))
_array.op("ravel atleast_3d")
_view("unflatten", _matrix(1, [4, -1]))
_view("unsqueeze", _matrix(0), "unsqueeze_copy")
_view("", lambda m, n: args(T([1, m, n]), 0), "squeeze_copy")
_view("", _matrix(), "alias_copy")
_array.op("atleast_1d", [args(T([]))])
_view("atleast_2d", lambda m, n: args(T([m * n])))
_view("as_strided", lambda m, n: args(T([m, n]), [m, n // 2], [n, 2]), "as_strided_copy")
_view("diagonal", _matrix(), "diagonal_copy")
_view("narrow", lambda m, n: args(T([m, n]), 1, 1, n // 2), "narrow_copy")
_view("select", _matrix(0, 1), "select_copy")
_view("slice", lambda m, n: args(T([m, n]), 1, 0, n // 2), "slice_copy", function="aten.slice.Tensor")
_view("Tensor.unfold", lambda m, n: args(T([m, n]), 1, n // 4, n // 4), "unfold_copy")
_view("resize_", lambda m, n: args(T([m, n]), [m // 2, n]), backward=False)
_view("resize_as_", lambda m, n: args(T([m, n]), T([m // 2, n])), backward=False)
_array.op("positive", backward=False)  # returns its input, so autograd records nothing
_array.op("detach", backward=False)
_array.op("detach_copy", tensors(sizes=_COPIES), backward=False)

# Complex views. Only another operator can set the conjugate or negative bit that the last two resolve.
_array.op("real imag conj view_as_real", kind="complex")
_view("view_as_complex", lambda m, n: args(T([m, n, 2])))
_array.op("view_as_complex_copy", by_size(lambda m, n: args(T([m, n, 2])), _COPIES), backward=False)
_array.op("view_as_real_copy", tensors(sizes=_COPIES), kind="complex")
_array.op("resolve_conj", sized(lambda shape: args(Call("conj", (T(shape),))), VERY_COSTLY), kind="complex")
_array.op("resolve_neg", sized(lambda shape: args(Call("_neg_view", (T(shape),))), COSTLY))

# Expand
_view("expand broadcast_to", lambda m, n: args(T([m, 1]), [m, n]), "expand_copy")
_view("expand_as", lambda m, n: args(T([m, 1]), T([m, n], grad=False)))
_view("broadcast_tensors", lambda m, n: args(T([m, 1]), T([1, n])))
_view("meshgrid", lambda m, n: args(T([m]), T([n]), indexing="ij"))
_array.op("broadcast_shapes", [args([8, 1, 128], [12, 1])], backward=False, dispatches=False)
_array.op("repeat tile", by_size(lambda m, n: args(T([m // 2, n // 2]), [2, 2]), _COPIES))
_array.op(
    "repeat_interleave",
    by_size(lambda m, n: args(T([m // 4, n]), 4, dim=0)).plus(args(T(MEDIUM), T([256], "i64", values=(1, 4)), dim=0)),
)
_array.op("diag diag_embed diagflat", by_size(lambda m, _: args(T([m]))))
_array.op("cartesian_prod", by_size(lambda m, n: args(T([m]), T([n])), VERY_COSTLY))
_array.op("combinations", by_size(lambda n: args(T([n])), Sizes((32,), ((4,), (64,), (256,)), ((8192,),))))

# Join
_array.op(
    "cat",
    _joined(2).plus(
        args([T([1024, 512])] * 2, dim=1),
        args([T([1024, 4096])] * 2),
        args([T([16, 64])] * 32),
        args([T(_FEATURE_MAP, layout="channels_last")] * 2, dim=1),
        args([T([1, 12, 511, 64]), T([1, 12, 1, 64])], dim=2),  # one token onto a key cache
    ),
)
_array.op("stack", _joined(4).plus(args([T(MEDIUM)] * 2, dim=-1)))
_array.op("hstack vstack column_stack", _joined(2))
_array.op("block_diag", by_size(lambda m, n: args(*[T([m // 2, n // 2])] * 2)))
_array.op("dstack", by_size(lambda m, n: args([T([m // 2, n])] * 2), VERY_COSTLY))

# Split
_view("split unsafe_split", lambda m, n: args(T([m, n]), n // 4, dim=1), "split_copy")
_view("chunk unsafe_chunk tensor_split", _matrix(4, dim=1))
_view(
    "split_with_sizes unsafe_split_with_sizes",
    lambda m, n: args(T([m, n]), [n // 2, n // 4, n // 4], dim=1),
    "split_with_sizes_copy",
)
_view("hsplit vsplit", _matrix(2))
_view("dsplit", lambda m, n: args(T([2, m // 2, n]), 2))
_view("unbind", lambda m, n: args(T([4, m // 4, n])), "unbind_copy")

run_array_manipulation_operators_benchmarks = category_runner("array_manipulation")
