"""Other ways to write a call, which `advise` tries. A test holds each against its example.

A line gives an example, and what to try wherever the example's operators are found. A try counts only if it gives the
same values over the whole range of its dtype, so a line need not say where it is wrong. It may use:

- `x`, `y`, `z` and `w`: the tensors that go in, in any order;
- `c`: a number that is written there, or its reciprocal;
- the arguments of those operators, by the names in torch's schemas, such as `dim`;
- `shape`, which is that of the first tensor, and `count`, the number of its elements along `dim`.

`$` stands for each word of `each`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmark.calls.parser import names_in, parse_call
from benchmark.calls.tree import Call

TENSOR_NAMES = ("x", "y", "z", "w")
TIES = "ties share the gradient"
ORDER = "equal values may come in another order"
_MOST_UNROLLED, _MOST_EXPONENT, _MOST_BROADCAST = 4, 32, 16


@dataclass(frozen=True)
class RewriteRule:
    example: str
    instead: str | Callable[..., str | None]  # a function takes the names that it needs
    caveat: str | None = None
    is_native: bool = False

    @property
    def example_call(self) -> Call:
        return parse_call(self.example, lets=[(name, "T([16, 16])") for name in TENSOR_NAMES if self._lacks(name)])

    def _lacks(self, name: str) -> bool:
        return f"{name}=T(" not in self.example


USER_REWRITE_RULES: list[RewriteRule] = []


def spelling(example: str, instead: str, caveat: str | None = None) -> None:
    """Lets `advise` try `instead` wherever it finds the operators of `example`. Tensors are called x, y, z and w."""
    added = RewriteRule(example, instead, caveat)
    names_in(instead), added.example_call  # a mistake shows here
    USER_REWRITE_RULES.append(added)


def _line(example: str, instead: Any, caveat: str | None = None, each: str = "$") -> Iterator[RewriteRule]:
    for word in each.split():
        yield RewriteRule(example.replace("$", word), instead.replace("$", word) if each != "$" else instead, caveat)


def _power(exponent: float, fraction: float = 0) -> str | None:
    whole, rest = divmod(abs(exponent), 1)
    if rest != fraction or not 0 < abs(exponent) <= _MOST_EXPONENT:
        return None
    text = "x"
    for bit in f"{int(whole):b}"[1:]:
        text = ("x.square()" if text == "x" else f"{text}.square_()") + (".mul_(x)" if bit == "1" else "")
    text = " * ".join([*([text] if whole else []), *(["x.sqrt()"] if rest else [])])
    return f"({text}).reciprocal()" if exponent < 0 else text


def _norm(ord: float | None = None, p: float | None = None) -> str | None:
    order = ord or p or 2
    power = _power(order) if 2 < order <= _MOST_EXPONENT else None
    return power and f"({power}).abs_().sum(dim, keepdim) ** (1 / {order:g})"


def _joined(pair: str, parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else pair.format(_joined(pair, parts[:-1]), parts[-1])


def _unrolled(pair: str, end: str = "") -> Callable[..., str | None]:
    """A reduction over a few elements."""

    def instead(count: int, dim: Any, keepdim: bool) -> str | None:
        if not (isinstance(dim, int) and 1 < count <= _MOST_UNROLLED):
            return None
        parts = [f"x.narrow(dim, {n}, 1)" if keepdim else f"x.select(dim, {n})" for n in range(count)]
        return f"({_joined(pair, parts)}){end}"

    return instead


def _pooled(rank: int, pair: str, end: str = "") -> Callable[..., str | None]:
    """From strided slices, one axis after the other."""

    def instead(shape: list[int], kernel_size: Any, stride: Any) -> str | None:
        sizes, steps = ([one] * rank if isinstance(one, int) else one for one in (kernel_size, stride or kernel_size))
        if max(sizes) > _MOST_UNROLLED:
            return None
        lines, source = [], "x"
        for axis, (length, size, step) in enumerate(zip(shape[-rank:], sizes, steps, strict=True)):
            reach, rest = (length - size) // step * step + 1, ", :" * (rank - 1 - axis)
            parts = [f"{source}[..., {n}:{n + reach}:{step}{rest}]" for n in range(size)]
            last, source = _joined(pair, parts), f"p{axis}"
            lines.append(f"{source} = {last}")
        return "; ".join([*lines[:-1], f"({last}){end.format(math.prod(sizes))}"])

    return instead


def _variance(end: str) -> Callable[..., str]:
    def instead(count: int, correction: float | None = None, unbiased: bool = True) -> str:
        free = count - (unbiased if correction is None else correction)
        return f"((x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim) / {free}){end}"

    return instead


def _interleaved(shape: list[int]) -> str | None:
    return "stack(x.unbind(-1), -1)" if shape and shape[-1] <= _MOST_UNROLLED else None


def _small_product(shape: list[int]) -> str | None:
    return "(x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2)" if shape[-1] <= _MOST_BROADCAST else None


_PAIRS = {"sum": "{} + {}", "prod": "{} * {}", "amax": "maximum({}, {})", "amin": "minimum({}, {})"}
_IMAGES = {1: "T([2, 3, 8])", 2: "T([2, 3, 8, 8])", 3: "T([2, 3, 4, 4, 4])"}
_NORMED = "(x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt()"
_RMS = "x * (x.square().mean(-1, True) + 1e-6).rsqrt()"
_ROWS = " with y=T([16]), z=T([16])"
_INNER = "0.7978845608028654 * (x + 0.044715 * x ** 3)"
_ATTENTION = "F.scaled_dot_product_attention(x, y.mT, z, {}scale=c)"
_APART, _POINTS = "(x[:, None] - y[None])", "x.squeeze(-2), y.flatten(-3, -2)"
_MASK = " with w=T([16, 16], b8, density=0.3)"

_LINES = (
    # Reductions
    _line("x.$(1).values", "x.a$(dim, keepdim)", TIES, each="max min"),
    _line("x.$(1).indices", "x.arg$(dim, keepdim)", each="max min"),
    _line("x.arg$(1)", "x.$(dim, keepdim).indices", each="max min"),
    _line("x.sort(1).values[:, 0]", "x.amin(dim)", TIES),
    _line("x.sort(1).values[:, -1]", "x.amax(dim)", TIES),
    _line("x.topk(1).values", "x.amax(dim, True)", TIES),
    _line("x.sort(1).values[:, :4]", "x.topk(end, dim, descending).values", ORDER),
    _line("x.argsort(1)[:, :4]", "x.topk(end, dim, descending).indices", ORDER),
    _line("x.norm(dim=0)", "x.square().sum(dim, keepdim).sqrt()"),
    _line("x.norm(1, dim=0)", "x.abs().sum(dim, keepdim)"),
    _line("x.norm(3, dim=0)", _norm),
    _line("x.norm(inf, dim=0)", "x.abs().amax(dim, keepdim)"),
    _line("x.square().sum(1).sqrt()", "linalg.vector_norm(x, 2, dim, keepdim)"),
    _line("x.sum(-1)", "x @ x.new_ones(count)"),
    _line("x.sum(-1, True)", "x @ x.new_ones(count, 1)"),
    _line("x.sum(0)", "x.new_ones(count) @ x"),
    _line("x.mean(-1)", "x @ x.new_full([count], 1 / count)"),
    _line("x.mean(-1, True)", "x @ x.new_full([count, 1], 1 / count)"),
    *(_line(f"x.{name}(1) with x=T([16, 3])", _unrolled(pair)) for name, pair in _PAIRS.items()),
    _line("x.mean(1) with x=T([16, 3])", _unrolled("{} + {}", " / count")),
    _line("x.var(1)", _variance("")),
    _line("x.std(1)", _variance(".sqrt()")),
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
    # Element by element
    _line("x ** 4", _power),
    _line("x ** 2.5 with x=T([16], values=(0.1, 2))", lambda exponent: _power(exponent, 0.5)),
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
    (replace(one, is_native=True) for one in _line("x.sign() * x.abs().log1p()", "signed_log1p(x)")),
    # Norms and attention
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
    _line("x @ y @ z", "x @ (y @ z)"),
    _line("x @ (y @ z)", "x @ y @ z"),
    _line("(x * y).sum(-1) with y=T([16])", "x @ y"),
    _line("(x * y).sum(-1)", "einsum('...i,...i->...', x, y)"),
    _line("(x @ y).diagonal()", "(x * y.mT).sum(-1)"),
    _line("(x @ y).trace()", "(x * y.mT).sum()"),
    _line(f"{_APART}.square().sum(-1).sqrt()", f"cdist({_POINTS})"),
    _line(f"{_APART}.square().sum(-1)", f"cdist({_POINTS}).square()"),
    _line("(x[:, None] - y).square().sum(-1).sqrt()", "cdist(x.squeeze(-2), y)"),
    _line(f"{_APART}.norm(dim=-1)", f"cdist({_POINTS})"),
    _line(f"{_APART}.abs().sum(-1)", f"cdist({_POINTS}, 1)"),
    _line("x.diag() @ y with x=T([16])", "x.unsqueeze(-1) * y"),
    _line("x.inverse() @ y with x=T([16, 16], values='well_conditioned')", "linalg.solve(x, y)"),
    _line("einsum('ij,jk->ik', x, y)", "x @ y"),
    _line("einsum('ij,kj->ik', x, y)", "x @ y.mT"),
    _line("einsum('ij,ij->i', x, y)", "(x * y).sum(-1)"),
    _line("x @ y with x=T([4, 3, 1, 8]), y=T([3, 8, 8])", "einsum('...ij,...jk->...ik', x, y)"),
    _line("x @ y", _small_product),
    _line("bmm(x, y) with x=T([8, 4, 4]), y=T([8, 4, 4])", _small_product),
    _line(
        "conv2d(x, y) with x=T([2, 4, 8, 8]), y=T([6, 4, 1, 1])",
        "einsum('oc,nchw->nohw', y[:, :, 0, 0], x).contiguous()",
    ),
    # Pooling
    *(_line(f"max_pool{n}d(x, 2) with x={x}", _pooled(n, "maximum({}, {})"), TIES) for n, x in _IMAGES.items()),
    *(_line(f"avg_pool{n}d(x, 2) with x={x}", _pooled(n, "{} + {}", " / {}")) for n, x in _IMAGES.items()),
    *(
        _line(f"adaptive_{kind}_pool{n}d(x, 1) with x={x}", f"x.{reduction}({[*range(-n, 0)]}, True)", caveat)
        for kind, reduction, caveat in (("avg", "mean", None), ("max", "amax", TIES))
        for n, x in _IMAGES.items()
    ),
    # Indexing
    _line("x[y] with y=T([8], i64, values=(0, 16))", "x.index_select(0, where(y < 0, y + x.size(0), y))"),
    _line("x[:, y] with y=T([8], i64, values=(0, 16))", "x.index_select(1, where(y < 0, y + x.size(1), y))"),
    _line("x.contiguous() with x=T([8, 8, 3], stride=(8, 1, 64))", _interleaved),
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
REWRITE_RULES = [one for line in _LINES for one in line]
