"""The reductions and normalisations of `torch.masked`, which leave out the elements that a mask hides."""

from __future__ import annotations

from benchmark.calls.tensor_spec import T
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import BEYOND_CACHE, GPU, MEDIUM, SMALL, Sizes, sized
from benchmark.rules.rule import Cases, Category, args

# Rows are long enough that none is wholly hidden, which would have no finite answer.
_SIZES = Sizes(SMALL, ((16, 16), MEDIUM), (BEYOND_CACHE, GPU))
_KEPT = 0.8  # the share of elements that a mask keeps


def _with_mask(*rest: object, kept: float = _KEPT) -> Cases:
    """Return cases along each dimension, with a mask that keeps the share `kept` of the elements."""
    rows = sized(lambda shape: args(T(shape), *rest, dim=1, mask=T(shape, "b8", density=kept)), _SIZES)
    return rows.plus(args(T(MEDIUM), *rest, dim=0, mask=T(MEDIUM, "b8", density=kept)))


_masked = Category("masked", _with_mask())

_masked.op("masked.sum masked.mean masked.amax masked.amin masked.median masked.std masked.var masked.logsumexp")
_masked.op("masked.cumsum masked.softmax masked.softmin")
_masked.op("masked.argmax masked.argmin", backward=False)
_masked.op("masked.prod masked.cumprod", domain={0: (0.99, 1.01)})
_masked.op("masked.norm masked.normalize", _with_mask(2))
_masked.op("masked.log_softmax", _with_mask(kept=1))  # a hidden element's answer is -inf
_masked.op(
    "masked.logaddexp", sized(lambda shape: args(T(shape), T(shape), input_mask=T(shape, "b8", density=_KEPT)), _SIZES)
)

run_masked_operators_benchmarks = category_runner("masked")
