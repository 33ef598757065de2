"""Reading and writing by index, mask or slice, with Python's own indexing and the in-place forms."""

from __future__ import annotations

import math
from typing import Any

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call, Index
from benchmark.nd_operations._declaring import SLOW, argument, by_size, elements, shape_of
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import BEYOND_CACHE, COSTLY, GPU, INT64, MEDIUM, OPPERF, SMALL, TINY, Sizes, sized
from benchmark.rules.rule import ByArgument, Cases, Category, args, s

_indexing = Category("indexing")

# (rows of the table, width, rows picked). The last default is 512 tokens of BERT-base's width.
_TABLES = Sizes(
    (64, 64, 16), ((4, 4, 2), (2**14, 16, 4096), (2048, 768, 512)), ((2**17, 4096, 2**14),), ((*INT64, 64),)
)
_ELEMENTWISE = COSTLY._replace(large=(BEYOND_CACHE, (GPU[0], 4096)), int64=())


def _below(size: int, *arguments: int | str) -> ByArgument:
    """Return the domain that keeps these arguments, given by position or keyword, to indices below `size`."""
    return dict.fromkeys(arguments, (0, max(size, 1)))


def _along_dim(call: Call) -> ByArgument:
    """Return the domain of the index in `op(input, dim, index, ...)`."""
    return _below((shape_of(call) or (1,))[argument(call, 1, "dim")], 2, "index")


def _flat_domain(call: Call) -> ByArgument:
    """Return the domain of the index in `op(input, index, ...)`, which counts through all elements."""
    return _below(elements(call), 1, "index")


def _along_dim_or_flat(call: Call) -> ByArgument:
    """Return the domain of the index in `op(input, indices, dim=None)`."""
    dim = argument(call, 2, "dim", None)
    return _below(elements(call) if dim is None else shape_of(call)[dim], 1, "indices")


def _dims_taken(item: Any) -> int:
    """Return how many dimensions of a tensor one item of a subscript consumes."""
    if isinstance(item, T) and item.dtype == "b8":
        return len(item.shape)
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1


def _key_domain(call: Call) -> ByArgument:
    """Return the domain of the tensors in a subscript.

    They share one range, so the shortest dimension that any of them indexes sets it.
    """
    shape = shape_of(call)
    key = argument(call, 1, "indices")
    key = key.key if isinstance(key, Index) else key
    items = key if isinstance(key, list | tuple) else [key]
    dim = 0
    sizes = []
    for item in items:
        if isinstance(item, T) and item.dtype != "b8":
            sizes.append(shape[dim])
        dim += len(shape) - sum(map(_dims_taken, items)) if item is Ellipsis else _dims_taken(item)
    return _below(min(sizes), 1, "indices") if sizes else {}


def _index(*shape: int) -> T:
    return T(shape, "i64")


def _distinct(*shape: int, among: int) -> T:
    """Return indices spread over `among` places without repeats, since which of two writes to one place wins is
    undefined.
    """
    return T(shape, "i64", values="permutation", scale=among // shape[-1])


def _mask(*shape: int) -> T:
    return T(shape, "b8")


def _rows(*rest: object, distinct: bool = False) -> Cases:
    """Return cases of `op(table, 0, index, rows, ...)`. With `distinct`, no row is written twice."""
    return by_size(
        lambda n, width, k: args(
            T([n, width]), 0, _distinct(k, among=n) if distinct else _index(k), T([k, width]), *rest
        ),
        _TABLES,
    )


def _scattered(*rest: object, sizes: Sizes = _ELEMENTWISE) -> Cases:
    """Return cases that scatter into each row, and one that scatters whole rows by an expanded index.

    Graph networks do the latter, and it has a kernel of its own.
    """
    cases = by_size(lambda m, n: args(T([m, n]), 1, _index(m, n // 4), T([m, n // 4]), *rest), sizes)
    return cases.plus(args(T([512, 64]), 0, T([2048, 64], "i64", stride=(1, 0)), T([2048, 64]), *rest))


_indexing.op(
    "index_select",
    by_size(lambda n, width, k: args(T([n, width]), 0, _index(k)), _TABLES).plus(args(T(OPPERF), 1, _index(256))),
    domain=_along_dim,
)
_indexing.op("index_add index_add_", _rows(), domain=_along_dim)
_indexing.op("index_copy index_copy_", _rows(distinct=True), domain=_along_dim)
_indexing.op(
    "index_reduce",
    by_size(
        lambda n, width, k: args(T([n, width]), 0, _index(k), T([k, width]), "amax"),
        _TABLES._replace(default=((4, 4, 2), (1024, 16, 512), (256, 768, 64))),
    ),
    domain=_along_dim,
)
_indexing.op(
    "index_fill index_fill_",
    by_size(lambda n, width, k: args(T([n, width], grad=True), 0, _index(k), 1), _TABLES),
    domain=_along_dim,
)
_indexing.op(
    "index_put index_put_",
    by_size(lambda n, width, k: args(T([n, width]), [_distinct(k, among=n)], T([k, width])), _TABLES).plus(
        args(T([1024, 256]), [_index(512)], T([512, 256]), accumulate=True)
    ),
    domain=_key_domain,
)

_indexing.op(
    "gather",
    by_size(lambda m, n: args(T([m, n]), 1, _index(m, n // 4))).plus(
        args(T(OPPERF), 0, _index(256, 1024)),
        args(T([32, 30522]), 1, _index(32, 1)),  # each token's logit for its label
    ),
    domain=_along_dim,
)
_indexing.op(
    "scatter scatter_",
    by_size(lambda m, n: args(T([m, n]), 1, _distinct(m, n // 4, among=n), T([m, n // 4])), _ELEMENTWISE).plus(
        args(T([256, 1000], grad=True), 1, _index(256, 1), 1)  # one-hot labels
    ),
    domain=_along_dim,
)
_indexing.op("scatter_add scatter_add_", _scattered(), domain=_along_dim)
_indexing.op("scatter_reduce", _scattered("amax", sizes=SLOW), domain=_along_dim)
_indexing.op("take", by_size(lambda m, n: args(T([m, n]), _index(m * n // 8))), domain=_flat_domain)
_indexing.op(
    "put",
    by_size(lambda m, n: args(T([m, n]), _distinct(m * n // 8, among=m * n), T([m * n // 8])), _ELEMENTWISE),
    domain=_flat_domain,
)
_indexing.op(
    "take_along_dim", by_size(lambda m, n: args(T([m, n]), _index(m, n // 4), dim=1)), domain=_along_dim_or_flat
)
_indexing.op(
    "unravel_index",
    by_size(lambda m, n: args(_index(m * n), (8, 224, 224)), SLOW),
    domain=lambda call: _below(math.prod(argument(call, 1, "shape")), 0, "indices"),
    backward=False,
)

_indexing.op(
    "masked_fill masked_fill_",
    sized(lambda shape: args(T(shape, grad=True), _mask(*shape), 0), COSTLY._replace(default=(TINY, MEDIUM))).plus(
        args(T([1, 12, 128, 128], grad=True), _mask(1, 1, 128, 128), -1e4)  # attention scores
    ),
)
_indexing.op("masked_select", sized(lambda shape: args(T(shape), _mask(*shape)), SLOW))
_indexing.op("masked_scatter", sized(lambda shape: args(T(shape), _mask(*shape), T(shape)), SLOW))

_indexing.op("select_scatter", by_size(lambda m, n: args(T([m, n]), T([n]), dim=0, index=1)))
_indexing.op("slice_scatter", by_size(lambda m, n: args(T([m, n]), T([m, n // 2]), dim=1, end=n // 2)))
_indexing.op("diagonal_scatter", by_size(lambda m, n: args(T([m, n]), T([min(m, n)]))))
_indexing.op("as_strided_scatter", by_size(lambda m, n: args(T([m, n]), T([m, n // 2]), [m, n // 2], [n, 2])))

_indexing.op(
    "getitem",
    Cases(
        [args(T(SMALL), s[_index(16)])],
        [
            *(args(T(MEDIUM), key) for key in (s[0], s[1, 2], s[:, ::2], s[..., None], s[_mask(*MEDIUM)])),
            *(args(T(OPPERF), key) for key in (s[_index(256)], s[:, _index(128)], s[_index(4096), _index(4096)])),
        ],
        [args(T(GPU), key) for key in (s[:, ::2], s[_index(8192)], s[:, _index(8192)], s[_mask(*GPU)])],
        [args(T(INT64), key) for key in (s[-1], s[_index(64)])],
    ),
    domain=_key_domain,
)
_indexing.op(
    "setitem",
    Cases(
        [args(T(SMALL), s[:, :16], T([64, 16]))],
        [
            args(T(MEDIUM, grad=True), s[1, 2], 1),
            args(T(MEDIUM, grad=True), s[_mask(*MEDIUM)], 0),
            args(T(OPPERF), s[:, ::2], T([1024, 512])),
            args(T(OPPERF), s[_distinct(256, among=1024)], T([256, 1024])),
            args(T([1, 12, 512, 64]), s[:, :, 100:101], T([1, 12, 1, 64])),  # one token into a key cache
        ],
        [
            args(T(GPU), s[:, ::2], T([16384, 8192])),
            args(T(GPU), s[_distinct(8192, among=16384)], T([8192, 16384])),
        ],
        [args(T(INT64), s[-1], T(INT64[1:]))],
    ),
    domain=_key_domain,
)

run_indexing_operators_benchmarks = category_runner("indexing")
