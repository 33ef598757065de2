"""The table of rewrite rules: other ways to write a call, which `advise` tries. A test holds each against its example.

A line gives an example, and what to try wherever the example's operators are found. A try counts only if it gives the
same values over the whole range of its dtype, so a line need not say where it is wrong. It may use:

- `x`, `y`, `z` and `w`: the tensors that go in, in any order;
- `c`: a number that is written there, or its reciprocal;
- the arguments of those operators, by the names in torch's schemas, such as `dim`;
- `shape`, which is that of the first tensor, `result_shape`, and `count`, the number of elements along `dim`.

In the place of a text, a line may give a function of those names; see `rewrite_texts`. An example that is a pair, such
as `(x.min(), x.max())`, is looked for among the results that a call computes from one tensor.

Products are not in the table, since `advise.worker.contractions` rewrites any mix of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from benchmark.calls.parser import names_in, parse_call
from benchmark.calls.tree import Call
from benchmark.rules import rewrite_texts as texts
from benchmark.rules.rewrite_texts import TextFunction

TENSOR_NAMES = ("x", "y", "z", "w")
# Caveats
TIES = "ties share the gradient"
ORDER = "among equal values, it may pick others or order them differently"
GRADIENT_AT_TIES = "its gradient differs at ties or zeros"


@dataclass(frozen=True)
class RewriteRule:
    """An example of some operators, and what to try in their place."""

    example: str
    instead: str | TextFunction
    caveat: str | None = None  # it is shown with the suggestion, and excuses no wrong value
    is_native: bool = False  # `instead` calls one of this package's kernels

    @property
    def example_call(self) -> Call:
        """The example as a call. A tensor that it does not define with `with` is 16 by 16."""
        lets = [(name, "T([16, 16])") for name in TENSOR_NAMES if f"{name}=T(" not in self.example]
        return parse_call(self.example, lets=lets)


USER_REWRITE_RULES: list[RewriteRule] = []


def spelling(example: str, instead: str, caveat: str | None = None) -> None:
    """Let `advise` try `instead` wherever it finds the operators of `example`. Tensors are called x, y, z and w."""
    rule = RewriteRule(example, instead, caveat)
    _ = names_in(instead), rule.example_call  # both are parsed now, so that a mistake raises at the user's own line
    USER_REWRITE_RULES.append(rule)


def _line(
    example: str, instead: str | TextFunction, caveat: str | None = None, each: str = "$"
) -> Iterator[RewriteRule]:
    """Yield a rule for each word of `each`, with that word in the place of `$`."""
    for word in each.split():
        text = instead.replace("$", word) if isinstance(instead, str) else instead
        yield RewriteRule(example.replace("$", word), text, caveat)


def _selections(field: str) -> Iterator[RewriteRule]:
    """Yield the rules that select elements in place of sorting. `field` is "values", "indices" or "both"."""
    suffix = "" if field == "both" else f".{field}"
    at_an_extreme = TIES if field == "values" else ORDER

    def part_of(results: str, subscript: str) -> str:
        if field == "both":
            return f"r = {results}; (r.values{subscript}, r.indices{subscript})"
        return f"{results}{suffix}{subscript}"

    sorted_part = partial(texts.sorted_part, field=field)
    yield RewriteRule(part_of("x.sort(1)", "[:, :4]"), partial(sorted_part, by=texts.from_nearer_end), ORDER)
    yield RewriteRule(part_of("x.sort(1)", "[:, 5]"), partial(sorted_part, by=texts.by_rank), ORDER)
    yield RewriteRule(part_of("x.sort(1)", "[:, -1]"), partial(sorted_part, by=texts.by_extreme), at_an_extreme)
    yield RewriteRule(part_of("x.topk(4)", "[:, -1]"), partial(texts.last_of_top, field=field), ORDER)
    yield RewriteRule(f"x.topk(1){suffix}", partial(texts.top_one, field=field), at_an_extreme)
    kth_value = partial(texts.kth_value, field=field)
    yield RewriteRule(f"x.kthvalue(3){suffix}", partial(kth_value, by=texts.from_nearer_end), ORDER)
    yield RewriteRule(f"x.kthvalue(16){suffix}", partial(kth_value, by=texts.by_extreme), at_an_extreme)


# Parts of the examples and replacements below
_PAIRS = {"sum": "{} + {}", "prod": "{} * {}", "amax": "maximum({}, {})", "amin": "minimum({}, {})"}
_IMAGES = {1: "T([2, 3, 8])", 2: "T([2, 3, 8, 8])", 3: "T([2, 3, 4, 4, 4])"}
_NORMED = "(x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt()"
_RMS = "x * (x.square().mean(-1, True) + 1e-6).rsqrt()"
_ROWS = " with y=T([16]), z=T([16])"
_INNER = "0.7978845608028654 * (x + 0.044715 * x ** 3)"
_ATTENTION = "F.scaled_dot_product_attention(x, y.mT, z, {}scale=c)"
_APART = "(x[:, None] - y[None])"
_POINTS = "x.squeeze(-2), y.flatten(-3, -2)"
_LABELS = " with x=T([64], i64, values=(0, 8))"
_UNIT = "{0} / linalg.vector_norm({0}, 2, dim, True).clamp_min(eps)"
_UNITS = _UNIT.format("x"), _UNIT.format("y")
_MASK = " with w=T([16, 16], b8, density=0.3)"

_LINES: tuple[Iterable[RewriteRule], ...] = (
    # Reductions
    _line("x.$(1).values", "x.a$(dim, keepdim)", TIES, each="max min"),
    _line("x.$(1).indices", "x.arg$(dim, keepdim)", each="max min"),
    _line("x.arg$(1)", "x.$(dim, keepdim).indices", each="max min"),
    _line("x.sum(-1)", "x @ x.new_ones(count)"),
    _line("x.sum(-1, True)", "x @ x.new_ones(count, 1)"),
    _line("x.sum(0)", "x.new_ones(count) @ x"),
    _line("x.mean(-1)", "x @ x.new_full([count], 1 / count)"),
    _line("x.mean(-1, True)", "x @ x.new_full([count, 1], 1 / count)"),
    *(_line(f"x.{name}(1) with x=T([16, 3])", partial(texts.unrolled, pair=pair)) for name, pair in _PAIRS.items()),
    _line("x.mean(1) with x=T([16, 3])", partial(texts.unrolled, pair="{} + {}", suffix=" / count")),
    _line("x.var(1)", partial(texts.variance, suffix="")),
    _line("x.std(1)", partial(texts.variance, suffix=".sqrt()")),
    _line("x.any(1) with x=T([16, 4], b8)", "x.view(u8).amax(dim, keepdim).bool()"),
    _line("x.all(1) with x=T([16, 4], b8)", "x.view(u8).amin(dim, keepdim).bool()"),
    _line("x.any() with x=T([16, 4], b8)", "x.view(u8).amax().bool()"),
    _line("x.all() with x=T([16, 4], b8)", "x.view(u8).amin().bool()"),
    _line("(x > 0.9).any(0)", "x.amax(dim, keepdim) > c"),
    _line("(x < -0.9).any(0)", "x.amin(dim, keepdim) < c"),
    _line("(x > -0.9).all(0)", "x.amin(dim, keepdim) > c"),
    _line("(x < 0.9).all(0)", "x.amax(dim, keepdim) < c"),
    _line("x.sum() with x=T([16, 4], b8)", "x.count_nonzero()"),
    _line("x.sum(1) with x=T([16, 4], b8)", "x.sum(dim, keepdim, dtype=i32).long()"),
    _line("x.exp().sum(1).log()", "x.logsumexp(dim, keepdim)"),
    # Selection in place of sorting
    *map(_selections, ("values", "indices", "both")),
    _line("x.quantile(0.9, 1)", texts.quantile, ORDER),
    _line("x.median(1).values", texts.median, ORDER),
    _line("x.topk(4).values.$(1)", "x.topk(k, dim, largest, False).values.$(dim, keepdim)", each="sum mean"),
    _line("x.argsort(1).argsort(1)", texts.ranks_by_scatter),
    # Operators with several results, of which only some are used or each is cheaper by itself
    _line("linalg.svd(x).S", "linalg.svdvals(x)"),
    _line("linalg.eigh(x).eigenvalues", "linalg.eigvalsh(x, UPLO)"),
    _line("linalg.eig(x).eigenvalues", "linalg.eigvals(x)"),
    _line("linalg.qr(x).R", "linalg.qr(x, 'r').R", "it has no gradient"),
    _line("x.aminmax(dim=1).min", partial(texts.extremes, names=("amin",))),
    _line("x.aminmax(dim=1).max", partial(texts.extremes, names=("amax",))),
    _line("x.aminmax(dim=1)", partial(texts.extremes, names=("amin", "amax"))),
    _line("$_mean(x, 1)[1]", "x.mean(dim, keepdim)", each="var std"),
    _line("var_mean(x, 1)[0]", partial(texts.variance, suffix="")),
    _line("std_mean(x, 1)[0]", partial(texts.variance, suffix=".sqrt()")),
    _line("var_mean(x, 1)", partial(texts.variance_and_mean, suffix="")),
    _line("std_mean(x, 1)", partial(texts.variance_and_mean, suffix=".sqrt()")),
    _line(f"x.unique(return_inverse=True)[0]{_LABELS}", "x.unique()"),
    _line(f"x.unique(dim=0, return_counts=True){_LABELS}", texts.flat_unique),
    *(
        _line(
            f"max_pool{n}d(x, 2, return_indices=True)[0] with x={x}",
            f"F.max_pool{n}d(x, kernel_size, stride, padding, dilation, ceil_mode)",
        )
        for n, x in _IMAGES.items()
    ),
    # Two operators that one with two results can replace
    _line("(x.amin(), x.amax())", texts.both_extremes),
    _line("(x.min(), x.max())", texts.both_extremes),
    *(_line(f"(x.{name}(1), x.mean(1))", partial(texts.with_mean, name=name)) for name in ("var", "std")),
    _line("(x.a$(1), x.arg$(1))", "x.$(dim, keepdim)", each="max min"),
    _line("(x.$(1).values, x.arg$(1))", "x.$(dim, keepdim)", each="max min"),
    _line("(x.$(1).values, x.$(1).indices)", "x.$(dim, keepdim)", each="max min"),
    _line("(x.sort(1).values, x.argsort(1))", "x.sort(dim=dim, descending=descending, stable=True)"),
    _line("(x.topk(4).values, x.topk(4).indices)", "x.topk(k, dim, largest, sorted)"),
    # Norms and distances of any order
    _line("x.norm(3, dim=0)", texts.norm),
    _line("x.square().sum(1).sqrt()", "linalg.vector_norm(x, 2, dim, keepdim)"),
    _line("x.renorm(3, 0, 1.0)", texts.renorm),
    _line("dist(x, y, 3)", texts.distance),
    _line("F.pairwise_distance(x, y, 3)", texts.pairwise_distance),
    _line("cdist(x, y, 3)", partial(texts.all_distances, other="y")),
    _line("cdist(x, x, 3)", partial(texts.all_distances, other="x")),
    _line("pdist(x, 3)", texts.distances_within),
    _line("F.cosine_similarity(x, y, 0)", "(({}) * ({})).sum(dim)".format(*_UNITS)),
    _line("F.cosine_similarity(x, y, -1)", "einsum('...i,...i->...', {}, {})".format(*_UNITS)),
    # Element by element
    _line("x ** 4", texts.power),
    _line("x ** 1.7 with x=T([16], values=(0.1, 2))", "(x.log() * exponent).exp()"),
    _line("3.0 ** x", "(x * math.log(c)).exp()"),
    _line("1 / x.sqrt()", "x.rsqrt()"),
    _line("(1 + x).log()", "x.log1p()"),
    _line("x.exp() - 1", "x.expm1()"),
    _line("x.cosh()", "e = x.exp(); (e + e.reciprocal()) * 0.5"),
    _line("x.sinh()", "(x.expm1() - (-x).expm1()) * 0.5"),
    _line("where(x > 0, x, 0)", "x.relu()"),
    _line("where(x > 0, x, 0)", "x.relu().nan_to_num_(0, inf)"),
    _line("x.masked_fill(x < 0, 0)", "x.relu()"),
    _line("where(x > 0.5, x, 0.5)", "x.clamp(min=c)"),
    _line("where(x < 0.5, x, 0.5)", "x.clamp(max=c)"),
    _line("where(x > y, x, y)", "maximum(x, y)"),
    _line("where(x < y, x, y)", "minimum(x, y)"),
    _line("where(x > 0, x, 0.1 * x)", "F.leaky_relu(x, c)"),
    _line("where(x < 0, -x, x)", "x.abs()"),
    _line("where(y, x, 0) with y=T([16, 16], b8)", "x * y"),
    _line("x + y * z", "addcmul(x, y, z)"),
    _line("x + 0.1 * y", "add(x, y, alpha=c)"),
    # Activations
    _line("x * x.sigmoid()", "F.silu(x)"),
    _line("x / (1 + (-x).exp())", "F.silu(x)"),
    _line("1 / (1 + (-x).exp())", "x.sigmoid()"),
    _line("x.sigmoid().log()", "F.logsigmoid(x)"),
    _line("(1 + x.exp()).log()", "F.softplus(x)"),
    _line("x * F.softplus(x).tanh()", "F.mish(x)"),
    _line("x * (x + 3).clamp(0, 6) / 6", "F.hardswish(x)"),
    _line("0.5 * x * (1 + (x / math.sqrt(2)).erf())", "F.gelu(x)"),
    _line(f"0.5 * x * (1 + ({_INNER}).tanh())", "F.gelu(x, approximate='tanh')"),
    _line("F.gelu(x, approximate='tanh')", "x * (x.square().mul_(0.0713548163).add_(1.5957691216) * x).sigmoid()"),
    _line("x.exp() / x.exp().sum(1, True)", "x.softmax(dim)"),
    _line("x.softmax(1).log()", "x.log_softmax(dim)"),
    _line("x.softmax(1)", "e = (x - x.amax(dim, True)).exp(); e / e.sum(dim, True)"),
    [RewriteRule("x.sign() * x.abs().log1p()", "signed_log1p(x)", is_native=True)],
    # Normalisation layers and attention
    _line(_NORMED, "F.layer_norm(x, [count], eps=c)"),
    _line(f"{_NORMED} * y + z{_ROWS}", "F.layer_norm(x, [count], y, z, c)"),
    _line(_RMS, "F.rms_norm(x, [count], eps=c)"),
    _line(f"{_RMS} * y with y=T([16])", "F.rms_norm(x, [count], y, c)"),
    _line("(x @ y * 0.25).softmax(-1) @ z", _ATTENTION.format("")),
    _line("(x @ y * 0.25 + w).softmax(-1) @ z", _ATTENTION.format("w, ")),
    _line(f"(x @ y * 0.25).masked_fill(w, -inf).softmax(-1) @ z{_MASK}", _ATTENTION.format("~w, ")),
    _line("(x @ x.mT * 0.25).softmax(-1) @ x", "F.scaled_dot_product_attention(x, x, x, scale=c)"),
    # Products
    _line("x @ y + z with z=T([16])", "addmm(z, x, y)"),
    _line(f"{_APART}.square().sum(-1).sqrt()", f"cdist({_POINTS})"),
    _line(f"{_APART}.square().sum(-1)", f"cdist({_POINTS}).square()"),
    _line("(x[:, None] - y).square().sum(-1).sqrt()", "cdist(x.squeeze(-2), y)"),
    _line(f"{_APART}.norm(dim=-1)", f"cdist({_POINTS})"),
    _line(f"{_APART}.abs().sum(-1)", f"cdist({_POINTS}, 1)"),
    _line("x.inverse() @ y with x=T([16, 16], values='well_conditioned')", "linalg.solve(x, y)"),
    _line("x @ y", texts.small_product),
    _line("bmm(x, y) with x=T([8, 4, 4]), y=T([8, 4, 4])", texts.small_product),
    _line(
        "conv2d(x, y) with x=T([2, 4, 8, 8]), y=T([6, 4, 1, 1])",
        "einsum('oc,nchw->nohw', y[:, :, 0, 0], x).contiguous()",
    ),
    # Pooling
    *(
        _line(
            f"max_pool{n}d(x, 2) with x={x}",
            partial(texts.pooled, rank=n, pair="maximum({}, {})", averages=False),
            TIES,
        )
        for n, x in _IMAGES.items()
    ),
    *(
        _line(f"avg_pool{n}d(x, 2) with x={x}", partial(texts.pooled, rank=n, pair="{} + {}", averages=True))
        for n, x in _IMAGES.items()
    ),
    *(
        _line(f"adaptive_{kind}_pool{n}d(x, 1) with x={x}", f"x.{reduction}({[*range(-n, 0)]}, True)", caveat)
        for kind, reduction, caveat in (("avg", "mean", None), ("max", "amax", TIES))
        for n, x in _IMAGES.items()
    ),
    # Indexing
    _line("x[y] with y=T([8], i64, values=(0, 16))", "x.index_select(0, where(y < 0, y + x.size(0), y))"),
    _line("x[:, y] with y=T([8], i64, values=(0, 16))", "x.index_select(1, where(y < 0, y + x.size(1), y))"),
    _line("x.contiguous() with x=T([8, 8, 3], stride=(8, 1, 64))", texts.interleaved),
    _line(
        "isin(x, y) with x=T([64], i64, values=(0, 32)), y=T([8], i64, values=(0, 32))",
        "s = y.flatten().sort().values; s[searchsorted(s, x).clamp(max=len(s) - 1)] == x",
    ),
    _line("x[y].sum() with y=T([16, 16], b8)", "(x * y).sum()"),
    _line("one_hot(y, 16).float() @ x with y=T([8], i64, values=(0, 16))", "F.embedding(y, x)"),
    _line(
        "x.repeat_interleave(2, 1)",
        "stack([x] * repeats, dim % len(shape) + 1).flatten(dim % len(shape), dim % len(shape) + 1)",
    ),
)
REWRITE_RULES = [rule for line in _LINES for rule in line]
