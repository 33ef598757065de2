"""The calls, pairs and models of the study.

A call is Python that both opperf and the judge can read. Every input states its values, because opperf would otherwise
take them from the operator's domain. Apart from `torch.` and `F.`, write a call as opperf prints it: rows are found by
their text.
"""

from dataclasses import dataclass, replace

# For a function with a recurring cost. This many hold 160 of the random costs, so a lucky window is only 8% short.
RECURRING_WINDOW_CALLS = 40_000
_SHORT_DTYPES = {"float64": "f64", "bfloat16": "bf16", "int64": "i64"}


@dataclass(frozen=True)
class Input:
    """A contiguous tensor, whose values are uniform in a half-open range, or 'sorted'."""

    shape: tuple[int, ...]
    dtype: str
    values: tuple[float, float] | str

    def __str__(self) -> str:
        dtype = "" if self.dtype == "float32" else f", {_SHORT_DTYPES[self.dtype]}"
        return f"T({list(self.shape)}{dtype}, values={self.values!r})"


@dataclass(frozen=True)
class Call:
    """One pass of some Python on named inputs."""

    python: str
    inputs: dict[str, Input]
    direction: str = "forward"

    @property
    def lets(self) -> str:
        """Return the inputs in opperf's call language."""
        return ", ".join(f"{name}={spec}" for name, spec in self.inputs.items())

    @property
    def least_calls(self) -> int:
        """Return how many calls a window of the judge must hold."""
        is_recurring = self.python.startswith("recurring.") and "steady" not in self.python
        return RECURRING_WINDOW_CALLS if is_recurring else 1

    def __str__(self) -> str:
        return f"{self.python} with {self.lets}"


def tensor(*shape: int, dtype: str = "float32", values: tuple[float, float] | str = (-1, 1)) -> Input:
    """Describe a floating input."""
    return Input(shape, dtype, values)


def indices(count: int, below: int) -> Input:
    """Describe a vector of whole numbers from 0."""
    return Input((count,), "int64", (0, below))


def forward(python: str, *inputs: Input) -> Call:
    """Describe a forward pass, whose inputs are named x, y and z."""
    return Call(python, dict(zip("xyz", inputs, strict=False)))


def backward(python: str, *inputs: Input) -> Call:
    """Describe the backward pass of an expression, to all its floating inputs. It should take 60 µs or more."""
    return replace(forward(python, *inputs), direction="backward")


def pair(first: Call, second: str) -> tuple[Call, Call]:
    """Pair a call with another way to get its result from the same inputs."""
    return first, replace(first, python=second)


TIMES = [
    # Tiny calls
    forward("x + y", tensor(8), tensor(8)),
    forward("x.t()", tensor(16, 16)),
    forward("x.sum()", tensor(100)),
    forward("torch.cat([x, y])", tensor(32), tensor(32)),
    forward("F.linear(x, y, z)", tensor(1, 32), tensor(32, 32), tensor(32)),
    forward("(x * 2 + 1).tanh()", tensor(64)),
    # Elementwise calls and copies
    forward("x.exp()", tensor(16384)),
    forward("F.gelu(x)", tensor(128, 3072)),
    forward("x * y", tensor(512, 1024), tensor(1024)),
    forward("x.float()", tensor(512, 512, dtype="bfloat16")),
    forward("x.t().contiguous()", tensor(1000, 1000)),
    forward("F.embedding(x, y)", indices(512, 20000), tensor(20000, 256)),
    # Products
    forward("x @ y", tensor(64, 64), tensor(64, 64)),
    forward("x @ y", tensor(384, 384, dtype="float64"), tensor(384, 384, dtype="float64")),
    forward("x @ y", tensor(1920, 1920), tensor(1920, 1920)),
    forward("x @ y", tensor(2048, 1024), tensor(1024)),
    forward("torch.bmm(x, y)", tensor(12, 128, 64), tensor(12, 64, 128)),
    forward("F.scaled_dot_product_attention(x, y, z)", *[tensor(1, 4, 256, 64)] * 3),
    # Convolutions
    forward("F.conv1d(x, y)", tensor(1, 16, 256), tensor(16, 16, 5)),
    forward("F.conv2d(x, y, padding=1)", tensor(1, 64, 56, 56), tensor(64, 64, 3, 3)),
    forward("F.conv2d(x, y, groups=96)", tensor(8, 96, 56, 56), tensor(96, 1, 3, 3)),
    forward("F.conv2d(x, y, stride=2)", tensor(8, 3, 224, 224), tensor(64, 3, 7, 7)),
    # Reductions and scans
    forward("x.sum(0)", tensor(1024, 1024)),
    forward("x.mean()", tensor(4096, 4096)),
    forward("x.std(1)", tensor(256, 512)),
    forward("x.softmax(-1)", tensor(32, 1000)),
    forward("F.layer_norm(x, [768])", tensor(256, 768)),
    forward("x.cumsum(1)", tensor(128, 1024)),
    # Calls that branch on values
    forward("x.sort()", tensor(1000)),
    forward("x.argsort()", tensor(200000)),
    forward("x.topk(10)", tensor(4, 2000)),
    forward("x.median()", tensor(3001)),
    forward("x.kthvalue(100)", tensor(8, 500)),
    forward("torch.where(x > y, x, y)", tensor(6000), tensor(6000)),
    forward("x.masked_select(x > 0)", tensor(5000)),
    forward("torch.unique(x)", indices(2000, 1000)),
    forward("(x > 0).nonzero()", tensor(64, 128)),
    forward("torch.searchsorted(x, y)", tensor(1024, values="sorted"), tensor(512)),
    forward("F.max_pool2d(x, 2)", tensor(1, 8, 32, 32)),
    forward("x.argmax(1)", tensor(256, 16)),
    # Outputs of 32 MB and more
    forward("x + y", tensor(3000, 3000), tensor(3000, 3000)),
    forward("x.clone()", tensor(6000, 4096)),
    forward("torch.outer(x, y)", tensor(4096), tensor(3072)),
    forward("torch.cat([x, y], 1)", tensor(2048, 2560), tensor(2048, 2560)),
    # Several temporaries of 0.5 to 16 MB
    forward("(x - y).abs().mean()", tensor(128, 1024), tensor(128, 1024)),
    forward("x * (x.square().mean(-1, keepdim=True) + 1).rsqrt()", tensor(512, 1024)),
    forward("x * y + (1 - x) * z", *[tensor(1024, 1024)] * 3),
    forward("x * F.softplus(x).tanh()", tensor(1536, 1024)),
    forward("(x @ y / 8).softmax(-1)", tensor(8, 512, 64), tensor(8, 64, 512)),
    forward("(x * x + y * y).sqrt()", tensor(2000, 2000), tensor(2000, 2000)),
    # Costs that recur
    forward("recurring.flushes(x)", tensor(256)),
    forward("recurring.refreshes(x)", tensor(256)),
    forward("recurring.waits(x)", tensor(256)),
    forward("recurring.samples(x)", tensor(256)),
    # Backward
    backward("x.tanh()", tensor(512, 1024)),
    backward("F.gelu(x)", tensor(128, 1024)),
    backward("x * y", tensor(512, 512), tensor(512)),
    backward("x @ y", tensor(192, 192), tensor(192, 192)),
    backward("F.linear(x, y, z)", tensor(512, 768), tensor(3072, 768), tensor(3072)),
    backward("F.scaled_dot_product_attention(x, y, z)", *[tensor(1, 4, 256, 64)] * 3),
    backward("F.conv2d(x, y, padding=1)", tensor(4, 32, 28, 28), tensor(32, 32, 3, 3)),
    backward("F.conv2d(x, y, groups=32)", tensor(8, 32, 56, 56), tensor(32, 1, 3, 3)),
    backward("x.log_softmax(-1)", tensor(128, 2000)),
    backward("F.layer_norm(x, [768], y, z)", tensor(256, 768), tensor(768), tensor(768)),
    backward("x.var(1)", tensor(512, 1024)),
    backward("F.max_pool2d(x, 2)", tensor(4, 32, 56, 56)),
    backward("torch.where(x > y, x, y)", tensor(24000), tensor(24000)),
    backward("x.masked_select(x > 0)", tensor(20000)),
    backward("x.relu()", tensor(3072, 3072)),
    backward("F.embedding(x, y)", indices(1024, 30000), tensor(30000, 384)),
    backward("x * x.sigmoid()", tensor(1024, 1024)),
    backward("(x - y).square().mean(1)", tensor(1536, 2048), tensor(1536, 2048)),
]

_VARIANCE = "(x - x.mean(1, keepdim=True)).square().sum(1) / {}"
PAIRS = [
    # Sides that allocate alike
    pair(forward("x + y", tensor(16), tensor(16)), "torch.add(x, y)"),
    pair(forward("x.square()", tensor(4096)), "x * x"),
    pair(forward("x @ y", tensor(256, 256), tensor(256, 256)), "torch.mm(x, y)"),
    pair(forward("x @ y", tensor(32, 32), tensor(32, 32)), "torch.einsum('ij,jk->ik', x, y)"),
    pair(forward("x.max(1).values", tensor(512, 512)), "x.amax(1)"),
    pair(forward("x.sum(-1)", tensor(50000, 3)), "x @ x.new_ones(3)"),
    # Sides that allocate differently
    pair(forward("x.var(1)", tensor(256, 512)), _VARIANCE.format(511)),
    pair(forward("x.var(1)", tensor(1024, 2048)), _VARIANCE.format(2047)),
    pair(forward("x.var(1)", tensor(3072, 3072)), _VARIANCE.format(3071)),
    pair(forward("x.norm(dim=0)", tensor(3072, 3072)), "x.square().sum(0).sqrt()"),
    pair(forward("F.silu(x)", tensor(1024, 1536)), "x * x.sigmoid()"),
    pair(forward("x ** 4", tensor(3000, 3000)), "x.square().square()"),
    pair(forward("torch.addcmul(x, y, z)", *[tensor(1024, 1024)] * 3), "x + y * z"),
    pair(forward("torch.hypot(x, y)", tensor(2000, 2000), tensor(2000, 2000)), "(x * x + y * y).sqrt()"),
    pair(forward("(x * y).sum(1)", tensor(2500, 4096), tensor(4096)), "x @ y"),
    pair(forward("x.logsumexp(1)", tensor(512, 1024)), "x.exp().sum(1).log()"),
    pair(forward("(x * 2 + 1).relu()", tensor(3000, 3000)), "(x * 2).add_(1).relu_()"),
    pair(
        forward("F.scaled_dot_product_attention(x, y, z)", *[tensor(1, 8, 1024, 64)] * 3),
        "(x @ y.mT / 8).softmax(-1) @ z",
    ),
    # Sides that branch on values
    pair(forward("torch.where(x > 0, x, 0)", tensor(4096)), "x * (x > 0)"),
    pair(forward("torch.where(x > y, x, y)", tensor(2048), tensor(2048)), "(x + y + (x - y).abs()) / 2"),
    pair(forward("x.sort().values[:400]", tensor(1000)), "x.topk(400, largest=False).values"),
    pair(forward("x.median()", tensor(2001)), "x.kthvalue(1001).values"),
    pair(forward("x.masked_select(x > 0).sum()", tensor(5000)), "(x * (x > 0)).sum()"),
    pair(
        forward("torch.searchsorted(x, y)", tensor(16, values="sorted"), tensor(1024)),
        "(x[:, None] < y).sum(0)",
    ),
    # Costs that recur
    pair(forward("recurring.steady(x)", tensor(256)), "recurring.flushes(x)"),
    pair(forward("recurring.steady(x)", tensor(256)), "recurring.waits(x)"),
    pair(forward("recurring.samples(x)", tensor(256)), "recurring.steady(x)"),
    pair(forward("recurring.steady_and_slow(x)", tensor(256)), "recurring.refreshes(x)"),
    # Backward
    pair(backward("x.square()", tensor(512, 512)), "x * x"),
    pair(backward("F.silu(x)", tensor(1024, 1536)), "x * x.sigmoid()"),
    pair(backward("x.max(1).values", tensor(512, 512, dtype="float64")), "x.amax(1)"),
    pair(backward("torch.where(x > 0, x, 0)", tensor(60000)), "x * (x > 0)"),
]

ADVICE = [
    forward("x.var(1)", tensor(4096, 4096)),
    forward("F.relu(x)", tensor(4096, 4096)),
    forward("x * x.sigmoid()", tensor(2048, 1024)),
    forward("x.norm(dim=0)", tensor(2048, 1024)),
    forward("x.max(1).values", tensor(512, 512)),
    forward("x ** 4", tensor(1024, 1024)),
    forward("torch.where(x > 0, x, 0)", tensor(4096)),
    forward("x.softmax(-1)", tensor(100000, 3)),
    forward("F.gelu(x[:, ::2])", tensor(512, 512)),
    forward("F.max_pool2d(x, 2)", tensor(4, 32, 56, 56)),
]

MODELS = [
    "models.depthwise",
    "models.long_attention",
    "models.one_token",
    "models.tiny",
    "hf:microsoft/resnet-50",
    "hf:distilbert/distilbert-base-uncased",
]
