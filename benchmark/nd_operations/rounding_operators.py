"""Rounding to whole numbers or to decimal places."""

from benchmark.calls.tensor_spec import T
from benchmark.nd_operations._declaring import in_place
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import COSTLY, MEDIUM, tensors
from benchmark.rules.domains import WIDE
from benchmark.rules.rule import Category, args

_rounding = Category("rounding", tensors(sizes=COSTLY), domain=WIDE)

_rounding.op("round", tensors(sizes=COSTLY).plus(args(T(MEDIUM), decimals=2)))
_rounding.op("floor ceil trunc fix frac")
_rounding.op("round_ floor_", in_place())

run_rounding_operators_benchmarks = category_runner("rounding")
