"""Special functions: the gamma family, the normal distribution, Bessel functions and orthogonal polynomials."""

from benchmark.calls.tensor_spec import T
from benchmark.nd_operations._declaring import SLOW
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import SMALL, TINY, sized, tensors
from benchmark.rules.domains import ABOVE_ONE, POSITIVE, PROBABILITY, UNIT, WIDE
from benchmark.rules.rule import Category, args

_special = Category("special", tensors(sizes=SLOW))
_forward_only = Category("special", tensors(sizes=SLOW), backward=False)
_SERIES = SLOW._replace(default=(TINY, SMALL, (128, 128)))  # a hundred nanoseconds an element or more


def _in_special(names: str) -> str:
    """Put `special.` before each of the names, which are separated by spaces."""
    return " ".join(f"special.{name}" for name in names.split())


_special.op("lgamma digamma", domain=POSITIVE)
_special.op(
    "polygamma special.polygamma",
    sized(lambda shape: args(1, T(shape)), _SERIES).plus(args(2, T(SMALL))),
    domain=POSITIVE,
)
_special.op("mvlgamma", tensors(1, 2, sizes=_SERIES), domain=ABOVE_ONE)
# These have a derivative in their second argument only.
_special.op("igamma igammac", tensors(2, sizes=_SERIES), domain=POSITIVE)
_special.op("special.zeta", tensors(2, sizes=_SERIES), domain=ABOVE_ONE)

_special.op(_in_special("ndtr log_ndtr"), domain=WIDE)
_special.op(_in_special("ndtri entr"), domain=PROBABILITY)
_special.op("special.erfcx", domain=POSITIVE)
_special.op("special.xlog1py", tensors(2, sizes=SLOW), domain=POSITIVE)

_special.op("i0 " + _in_special("i0e i1 i1e"), tensors(sizes=_SERIES), domain=WIDE)
_forward_only.op(_in_special("airy_ai bessel_j0 bessel_j1 spherical_bessel_j0"), domain=WIDE)
_forward_only.op(_in_special("modified_bessel_i0 modified_bessel_i1"), domain=WIDE)
_forward_only.op(_in_special("bessel_y0 bessel_y1 modified_bessel_k0 modified_bessel_k1"), domain=POSITIVE)
_forward_only.op(_in_special("scaled_modified_bessel_k0 scaled_modified_bessel_k1"), domain=POSITIVE)

_fifth_degree = tensors(1, 5, sizes=SLOW)
for _kind in "tuvw":
    _forward_only.op(f"special.chebyshev_polynomial_{_kind}", _fifth_degree, domain=UNIT)
    _forward_only.op(f"special.shifted_chebyshev_polynomial_{_kind}", _fifth_degree, domain=PROBABILITY)
_forward_only.op(_in_special("hermite_polynomial_h hermite_polynomial_he"), _fifth_degree, domain=UNIT)
_forward_only.op(_in_special("laguerre_polynomial_l legendre_polynomial_p"), _fifth_degree, domain=UNIT)

run_special_operators_benchmarks = category_runner("special")
