"""Drawing random numbers."""

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import RUN_DTYPE
from benchmark.nd_operations._declaring import SLOW, by_size
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import MEDIUM, OPPERF, TINY, VERY_COSTLY, sized, tensors
from benchmark.rules.domains import POSITIVE, PROBABILITY
from benchmark.rules.rule import Category, args

_random = Category("random_sampling", tensors(sizes=VERY_COSTLY), backward=False)
_FILLS = ("dtype", "device")
_shapes = sized(lambda shape: args(list(shape)), VERY_COSTLY)

_random.op("rand randn", _shapes.plus(args(list(OPPERF))), fills=_FILLS)
_random.op("randint", sized(lambda shape: args(0, 100, list(shape), dtype=RUN_DTYPE), VERY_COSTLY), fills=_FILLS)
_random.op("randperm", by_size(lambda m, n: args(m * n), SLOW), fills=("device",))
_random.op("rand_like randn_like")
_random.op("randint_like", tensors(1, 0, 100, sizes=VERY_COSTLY))

# The parameters are tensors.
_random.op("normal", tensors(2, sizes=VERY_COSTLY), domain={1: POSITIVE, "std": POSITIVE}, backward=True)
_random.op("bernoulli", domain=PROBABILITY, backward=True)
_random.op("binomial", tensors(2, sizes=SLOW), domain={0: (8, 9), 1: PROBABILITY})
_random.op("poisson", tensors(sizes=SLOW), domain=POSITIVE, backward=True)
_random.op("_standard_gamma", tensors(sizes=SLOW._replace(default=(TINY, (128, 128)))), domain=POSITIVE, backward=True)
_random.op(
    "multinomial",
    tensors(1, 2, sizes=SLOW._replace(default=(TINY, MEDIUM))).plus(
        args(T([1, 50257]), 1),  # the next token from GPT-2's vocabulary
        args(T([64, 1000]), 256, replacement=True),
    ),
    domain=PROBABILITY,
)

# torch has these only as methods that overwrite a tensor.
for _name in ("uniform", "cauchy", "exponential", "log_normal"):
    _random.op(_name, function=f"Tensor.{_name}_")
_random.op("geometric", tensors(1, 0.3, sizes=VERY_COSTLY), function="Tensor.geometric_")
_random.op("normal_ random_")
_random.op("bernoulli_", tensors(1, 0.9, sizes=VERY_COSTLY).plus(args(T([128, 3072]), 0.9)))  # a dropout mask

run_random_sampling_operators_benchmarks = category_runner("random_sampling")
