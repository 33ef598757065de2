"""Sorting, order statistics, and searching for values."""

from benchmark.calls.tensor_spec import T
from benchmark.nd_operations._declaring import SLOW, by_size, domain_of
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import COSTLY, MEDIUM, OPPERF, TINY, Sizes, sized, tensors
from benchmark.rules.rule import Category, args

_sorting = Category("sorting_searching")
_searching = Category("sorting_searching", backward=False)

_VOCABULARY = 50257  # GPT-2's: sampling a token sorts this many logits
_SORTS = SLOW._replace(default=(TINY, (128, 256)))
_rows = tensors(1, sizes=_SORTS, dim=1)
_both_ways = _rows.plus(args(T([256, 128]), dim=0))
_LISTS = Sizes((4096,), ((16,), (4096,), (2**15,)), ((2**26,),))

_sorting.op("sort", _both_ways.plus(args(T([1, _VOCABULARY]), descending=True)))
_sorting.op("argsort", _both_ways.plus(args(T([2**16], "i64", values=(0, 30000)), stable=True)), backward=False)
_sorting.op("msort", tensors(sizes=_SORTS))
_sorting.op(
    "topk",
    by_size(lambda rows, columns: args(T([rows, columns]), k=max(columns // 8, 2)), SLOW).plus(
        args(T([8, _VOCABULARY]), k=50),
        args(T([4096, 8]), k=2),  # a mixture of experts' router
    ),
)
_sorting.op("kthvalue", by_size(lambda rows, columns: args(T([rows, columns]), k=columns // 2, dim=1), SLOW))
_sorting.op("median nanmedian", _both_ways.plus(args(T(MEDIUM))))
_sorting.op("mode", _both_ways)
_sorting.op("quantile nanquantile", tensors(1, 0.9, sizes=_SORTS, dim=1).plus(args(T([2**15]), 0.9)))

_searching.op(
    "searchsorted",
    by_size(lambda n: args(T([n]), T([n])), _LISTS).plus(args(T([128, 256]), T([128, 128]))),
    domain=domain_of(0, "sorted_sequence", "sorted"),
)
_searching.op(
    "bucketize", by_size(lambda n: args(T([n]), T([256])), _LISTS), domain=domain_of(1, "boundaries", "sorted")
)
# A short list of candidates is scanned and a long one sorted.
_searching.op(
    "isin",
    by_size(lambda n: args(T([n]), T([8])), _LISTS).plus(args(T([2**14]), T([1024]))),
    kind="integer",
    domain=(0, 30000),
)
_searching.op(
    "unique",
    by_size(lambda n: args(T([n])), _LISTS).plus(
        args(T([2**15], "i64", values=(0, 1000)), return_inverse=True, return_counts=True)
    ),
)
_searching.op("unique_consecutive", by_size(lambda n: args(T([n], density=0.25), return_counts=True), _LISTS))
_searching.op(
    "nonzero",
    sized(lambda shape: args(T(shape, density=0.5)), COSTLY._replace(default=(TINY, MEDIUM))).plus(
        args(T(OPPERF, "b8", density=0.01))
    ),
)
_searching.op("argwhere", sized(lambda shape: args(T(shape, density=0.5)), SLOW))
_searching.op(
    "nonzero_static",
    by_size(
        lambda rows, columns: args(T([rows, columns], density=0.5), size=rows * columns // 2),
        SLOW,
    ),
)

run_sorting_searching_operators_benchmarks = category_runner("sorting_searching")
