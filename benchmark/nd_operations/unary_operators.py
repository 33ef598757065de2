"""Element-wise operators of one tensor."""

from benchmark.calls.tensor_spec import T
from benchmark.nd_operations._declaring import in_place
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import COSTLY, OPPERF, VERY_COSTLY, tensors
from benchmark.rules.domains import ABOVE_ONE, POSITIVE, PROBABILITY, UNIT, WIDE
from benchmark.rules.rule import Category, args

_unary = Category("unary", tensors())
_costly = tensors(sizes=COSTLY)

_unary.op("abs", tensors().plus(args(T(OPPERF, layout="sliced"))))
_unary.op("neg")
_unary.op("sign sgn square angle deg2rad rad2deg nan_to_num", _costly)
_unary.op("exp", domain=WIDE)
_unary.op("exp2 expm1 sin cos sinh cosh atan asinh sinc erf erfc", _costly, domain=WIDE)
_unary.op("sqrt", domain=POSITIVE)
_unary.op("reciprocal rsqrt log log2 log10 log1p", _costly, domain=POSITIVE)
_unary.op("asin acos atanh tan erfinv", _costly, domain=UNIT)
_unary.op("acosh", _costly, domain=ABOVE_ONE)
_unary.op("logit", _costly, domain=PROBABILITY)
_unary.op("frexp", tensors(sizes=VERY_COSTLY), domain=POSITIVE)
_unary.op("isnan isinf isfinite isneginf isposinf isreal signbit logical_not", _costly, backward=False)
_unary.op("bitwise_not", _costly, kind="integer or bool", backward=False)
_unary.op("conj_physical", _costly, kind="complex")
_unary.op("abs_ neg_ exp_", in_place())
_unary.op("sqrt_ log_ reciprocal_", in_place(), domain=POSITIVE)

run_unary_operators_benchmarks = category_runner("unary")
