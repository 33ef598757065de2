"""Element-wise operators of two or three tensors: equal shapes, broadcast, and with a Python scalar."""

from benchmark.calls.tensor_spec import T
from benchmark.nd_operations._declaring import in_place
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import BEYOND_CACHE, COSTLY, MEDIUM, OPPERF, VERY_COSTLY, sized, tensors
from benchmark.rules.domains import POSITIVE, WIDE
from benchmark.rules.rule import Category, args

_binary = Category("binary", tensors(2, sizes=COSTLY))
_very_costly = tensors(2, sizes=VERY_COSTLY)
_column = args(T(OPPERF), T([1024, 1]))
_row = args(T(OPPERF), T([1024]))
_scalar = args(T(OPPERF), 2)
_scalar_in_place = args(T(OPPERF, grad=True), 2)

_binary.op("add", tensors(2).plus(_column, _row, _scalar, args(T(OPPERF), T(OPPERF, layout="transposed"), alpha=2)))
_binary.op("sub mul", tensors(2).plus(_column, _scalar))
_binary.op(
    "div",
    tensors(2, sizes=COSTLY).plus(
        args(T(BEYOND_CACHE), T(BEYOND_CACHE, grad=False)),  # the divisor's gradient alone takes four more passes
        _column,
        _scalar,
        args(T(MEDIUM), T(MEDIUM), rounding_mode="floor"),
    ),
    domain=POSITIVE,
    domain_from=1,  # the dividend keeps both signs, or a check of `x / 2` would never see a negative x
)
_binary.op("rsub maximum minimum fmax fmin copysign")
_binary.op("true_divide", domain=POSITIVE, domain_from=1)
_binary.op("fmod remainder hypot atan2", domain=POSITIVE)
_binary.op("floor_divide", domain=POSITIVE, backward=False)
_binary.op("pow", _very_costly.plus(_scalar, args(T(OPPERF), 0.5)), domain=POSITIVE)
_binary.op("float_power xlogy ldexp", _very_costly, domain=POSITIVE)
_binary.op("logaddexp logaddexp2", _very_costly, domain=WIDE)
_binary.op("nextafter polar", _very_costly)
_binary.op("complex")
_binary.op("heaviside isclose", _very_costly, backward=False)

_binary.op("eq gt", tensors(2, sizes=COSTLY).plus(_column, args(T(OPPERF), 0)), backward=False)
_binary.op("ne lt le ge logical_and logical_or logical_xor", backward=False)
_binary.op("bitwise_and bitwise_or bitwise_xor", kind="integer or bool", backward=False)
_binary.op("bitwise_left_shift bitwise_right_shift", kind="integer", backward=False)
_binary.op("gcd lcm", _very_costly, kind="integer", domain=(1, 100), backward=False)

_binary.op("lerp addcmul", tensors(3, sizes=COSTLY))
_binary.op("addcdiv", tensors(3, sizes=COSTLY), domain=POSITIVE)
_binary.op("where", sized(lambda shape: args(T(shape, "b8"), T(shape), T(shape)), COSTLY))
_binary.op("clamp", tensors(1, sizes=COSTLY, min=-2, max=2), domain=WIDE)
_binary.op("clamp_min clamp_max", tensors(1, 0, sizes=COSTLY))

_binary.op("add_", tensors(2).plus(_scalar_in_place))
_binary.op("sub_ mul_", tensors(2, sizes=COSTLY).plus(_scalar_in_place))
_binary.op("div_", domain=POSITIVE, domain_from=1)
_binary.op("addcmul_ lerp_", tensors(3, sizes=COSTLY))
_binary.op("clamp_", in_place(min=-2, max=2), domain=WIDE)

run_binary_operators_benchmarks = category_runner("binary")
