"""Activation functions and the softmax family."""

from benchmark.calls.tensor_spec import T
from benchmark.nd_operations._declaring import FIRST_STAGE, in_place, nhwc
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import BEYOND_CACHE, GPU, INT64, MEDIUM, OPPERF, SMALL, TINY, Sizes, sized, tensors
from benchmark.rules.domains import WIDE
from benchmark.rules.rule import Cases, Category, args

_FEED_FORWARD = (128, 3072)  # BERT-base, 128 tokens
_SCORES = (1, 12, 128, 128)  # BERT-base's attention
_LARGE = (BEYOND_CACHE, GPU)
_CHEAP = Sizes(SMALL, (TINY, FIRST_STAGE, OPPERF), _LARGE, (INT64,))
_TRANSFORMER = Sizes(SMALL, (TINY, MEDIUM, _FEED_FORWARD), _LARGE, (INT64,))
_COSTLY = Sizes(SMALL, (TINY, SMALL, FIRST_STAGE), _LARGE, (INT64,))

_activation = Category("activation", tensors(sizes=_CHEAP), domain=WIDE)
_transformer = tensors(sizes=_TRANSFORMER)

_activation.op("relu", tensors().plus(args(T(FIRST_STAGE))))
_activation.op("relu6 leaky_relu hardtanh hardsigmoid hardswish hardshrink softshrink")
_activation.op("threshold", tensors(1, 0.5, 0, sizes=_CHEAP))
_activation.op("sigmoid", function="torch.sigmoid")
_activation.op("tanh", _transformer, function="torch.tanh")
_activation.op("gelu", _transformer.plus(args(T(_FEED_FORWARD), approximate="tanh")))
_activation.op("silu", _transformer.plus(args(T(_FEED_FORWARD, grad=True), inplace=True)))
_activation.op("glu", _transformer.plus(args(T(_FEED_FORWARD), dim=0)))
_activation.op("elu celu selu softplus softsign mish logsigmoid tanhshrink", tensors(sizes=_COSTLY))
_activation.op("rrelu", tensors(sizes=_COSTLY).plus(args(T(MEDIUM), training=True)))
_activation.op(
    "prelu",
    sized(lambda shape: args(T(shape), T([shape[1]])), _COSTLY).plus(args(T(FIRST_STAGE), T([1]))),
    domain={0: WIDE, "input": WIDE},
)

# Along the last dimension and along another there are two kernels.
_softmax = Cases(
    [args(T(SMALL), dim=-1)],
    [args(T(TINY), dim=-1), args(T(_SCORES), dim=-1), args(T([8, 50257]), dim=-1), args(T([1, 21, 128, 128]), dim=1)],
    [args(T([32, 32, 512, 512]), dim=-1), args(T([8192, 50257]), dim=-1), args(T([64, 21, 512, 512]), dim=1)],
    [args(T(INT64), dim=-1)],
)
_activation.op("softmax", _softmax.plus(args(nhwc([1, 21, 128, 128]), dim=1)), function="torch.softmax")
_activation.op("log_softmax", _softmax, function="torch.log_softmax")
_activation.op("softmin", tensors(1, dim=-1, sizes=_TRANSFORMER))
_activation.op("gumbel_softmax", tensors(sizes=Sizes(SMALL, (TINY, MEDIUM), _LARGE)).plus(args(T(MEDIUM), hard=True)))

_activation.op("relu_ leaky_relu_ hardtanh_ sigmoid_", in_place(sizes=_CHEAP))
_activation.op("tanh_ elu_", in_place(sizes=_COSTLY))

run_activation_operators_benchmarks = category_runner("activation")
