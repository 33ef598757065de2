"""Reductions, scans, differences and histograms."""

from benchmark.calls.tensor_spec import T
from benchmark.nd_operations._declaring import SLOW, by_size, shape_of
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import (
    BEYOND_CACHE,
    COSTLY,
    MEDIUM,
    OPPERF,
    SMALL,
    TINY,
    VERY_COSTLY,
    Sizes,
    tensors,
)
from benchmark.rules.domains import WIDE
from benchmark.rules.rule import Cases, Category, args

_NEAR_ONE = (0.99, 1.01)  # a long product neither overflows nor vanishes
_FEATURE_MAP = (8, 256, 14, 14)  # ResNet-50's third stage


def _reduced(shape: tuple[int, int] = OPPERF, **keywords: object) -> Cases:
    """Return cases that reduce the inner dimension, the outer one and both, since each has its own kernel."""
    inner = tensors(1, sizes=COSTLY._replace(default=(TINY, shape)), dim=1, **keywords)
    return inner.plus(args(T(shape), dim=0, **keywords), args(T(shape), **keywords))


def _scanned(shape: tuple[int, int], sizes: Sizes = COSTLY) -> Cases:
    """Return cases along the inner dimension and along the outer one, for operators that need a `dim`."""
    return tensors(1, sizes=sizes._replace(default=(TINY, shape)), dim=1).plus(args(T(shape), dim=0))


_reduction = Category("reduction", _reduced())
_HALF = (512, 512)  # half of OPPERF's side, for reductions that cost more an element

_reduction.op("sum", _reduced().plus(args(T(BEYOND_CACHE), dim=1), args(T(_FEATURE_MAP), dim=(0, 2, 3))))
_reduction.op(
    "mean",
    _reduced().plus(*(args(T(_FEATURE_MAP, layout=layout), dim=(2, 3)) for layout in (None, "channels_last"))),
)
_reduction.op("max min amax amin nansum nanmean norm", _reduced(_HALF))
_reduction.op("aminmax std var std_mean var_mean", _reduced(MEDIUM))
_reduction.op("prod", _reduced(_HALF), domain=_NEAR_ONE)
_reduction.op("logsumexp", _scanned(_HALF), domain=WIDE)
_reduction.op("argmax argmin", _reduced(_HALF).plus(args(T([8, 50257]), dim=-1)), backward=False)
_reduction.op("count_nonzero hash_tensor", _reduced(_HALF), backward=False)
# With values that no early exit can settle.
_reduction.op("all", domain="ones", backward=False)
_reduction.op("any", domain="zeros", backward=False)
_reduction.op("equal", tensors(2, sizes=COSTLY), domain="ones", backward=False)
_reduction.op("allclose", tensors(2, sizes=VERY_COSTLY), domain="ones", backward=False)
_reduction.op("dist", tensors(2, sizes=COSTLY))
_reduction.op("renorm", tensors(1, sizes=VERY_COSTLY, p=2, dim=0, maxnorm=1))
_reduction.op("sum_to_size", by_size(lambda rows, columns: args(T([rows, columns]), [1, columns])))
_reduction.op("trace", tensors(sizes=COSTLY))
_reduction.op("cov corrcoef", tensors(sizes=Sizes(SMALL, (TINY, (16, 4096), MEDIUM), (BEYOND_CACHE,))))

_reduction.op("cumprod", _scanned(MEDIUM), domain=_NEAR_ONE)
_reduction.op("cummax cummin", _scanned(MEDIUM))
_reduction.op("logcumsumexp", _scanned((128, 128), SLOW), domain=WIDE)
_reduction.op("diff trapezoid trapz cumulative_trapezoid gradient", _scanned(_HALF))

_histogram = Category("reduction", backward=False)
_SAMPLES = Sizes((4096,), ((16,), (4096,), (2**18,)), ((2**26,),))
_histogram.op("histc histogram", by_size(lambda n: args(T([n]), bins=100), _SAMPLES))
_histogram.op("histogramdd", by_size(lambda n: args(T([n // 2, 2]), bins=[16, 16]), _SAMPLES))
_histogram.op("bincount", by_size(lambda n: args(T([n])), _SAMPLES), kind="integer", domain={0: (0, 100)})

_reduction.op("norm_except_dim", tensors(1, 2, 0, sizes=COSTLY))  # as in weight normalisation
_reduction.op(
    "segment_reduce",
    by_size(lambda m, n: args(T([m, n]), "sum", offsets=T([m // 4 + 1], "i64")), VERY_COSTLY),
    domain=lambda call: {"offsets": f"bounds:{shape_of(call, 0, 'data')[call.kwargs.get('axis', 0)]}"},
)

run_reduction_operators_benchmarks = category_runner("reduction")
