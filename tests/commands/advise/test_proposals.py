"""What a worker proposes. Nothing here is timed."""

import math

import pytest
import torch
import torch.nn.functional as F

from benchmark import nd_operations
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.commands.advise.worker import trying
from benchmark.commands.advise.worker.proposing import audit, propose
from benchmark.rules.rewrites import REWRITE_RULES, RewriteRule

SETTINGS = Settings(device="cpu", threads=1)


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    nd_operations._load_all()
    monkeypatch.setattr(trying.Original, "rough_ratio", lambda self, function: 1.0)


def proposed(call, rules=REWRITE_RULES):
    return propose(Case((parse_call(str(call)),)), SETTINGS, 0, rules)


def value_of(python, names):
    *steps, last = python.split("; ")
    scope = {"torch": torch, "F": F, "math": math, **names}
    exec("\n".join(steps), scope)
    return eval(last, scope)


@pytest.mark.parametrize("rule", REWRITE_RULES, ids=lambda one: one.example)
def test_a_rewrite_rule_is_found_in_its_example_and_its_python_agrees_on_other_values(rule, monkeypatch):
    monkeypatch.setattr("benchmark.commands.advise.worker.transforms.transformed", lambda part: ())
    found = proposed(rule.example_call, [rule])
    assert found.proposals and not audit([rule], SETTINGS)
    call = found.proposals[0].case.calls[0]
    other = trying.Original(parse_call(str(rule.example_call)), SETTINGS, seed=7)
    names = dict(zip((let.name for let in call.lets), other.prepared(other.call).inputs[0], strict=True))
    python = found.proposals[0].python
    torch.testing.assert_close(value_of(python, names), value_of(found.python, names), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "python"),
    [
        ("T([8, 16], bf16) @ T([16, 16], bf16)", "(x.float() @ y.float()).bfloat16()"),
        ("gelu(T([8, 16])[:, ::2])", "F.gelu(x[:, ::2].contiguous())"),
        (
            "max_pool2d(T([2, 8, 8, 8]), 2)",
            "F.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2).contiguous()",
        ),
        ("T([64, 3]).softmax(-1)", "x.movedim(1, 0).contiguous().softmax(0).movedim(0, 1)"),
        ("T([8, 13]) @ T([13, 8])", "F.pad(x, [0, 3]) @ F.pad(y, [0, 0, 0, 3])"),
        ("getitem(T([8, 8]), s[:, ::2]).exp()", "x[:, ::2].contiguous().exp()"),
        (
            "native_dropout_backward(T([8, 8]), T([8, 8], b8), 2)",
            "torch.ops.aten.native_dropout_backward(x, y.view(torch.uint8), 2)",
        ),
        ("aten.max.dim(T([8, 16]), 1)[0]", "x.amax(1)"),
        ("h = x * 2; (h * h.sigmoid()).mean() with x=T([8])", "h = x * 2; F.silu(h).mean()"),
        ("(x := T([8])) * 0.5 * (torch.erf(x * 0.7071067811865476) + 1)", "F.gelu(x)"),
        ("stack([x[i].relu().sum() for i in range(8)]) with x=T([8, 16])", "x.relu().sum([-1])"),
        ("cat([x[:, i:i + 2].exp() for i in range(0, 8, 2)], 1) with x=T([8, 8])", "x.exp()"),
        ("x[0].exp() + x[1].exp() + x[2].exp() + x[3].exp() with x=T([4, 8])", "x.exp().sum(0)"),
        ("(x.double() @ x.double()).float() with x=T([8, 8])", "x @ x"),
        ("nn.Conv2d(3, 8, 3)(T([2, 3, 8, 8]))", "module(x.contiguous(memory_format=torch.channels_last))"),
    ],
)
def test_a_transform_or_pattern_is_applied_in_the_users_own_words(call, python):
    assert python in [one.python for one in proposed(call).proposals]


def rewrites_of(call, monkeypatch):
    monkeypatch.setattr("benchmark.commands.advise.worker.transforms.transformed", lambda part: ())
    return [proposal.python for proposal in proposed(call).proposals]


@pytest.mark.parametrize(
    ("call", "python"),
    [
        ("T([4, 3, 1, 8]) @ T([3, 8, 8])", "torch.einsum('abcd,bde->abce', x, y)"),
        ("(T([4, 5])[:, :, None] * T([5, 6])[None]).sum(1)", "x @ y"),
        ("(T([4, 1, 8]) * T([6, 8])).mean(-1)", "x.squeeze(1) @ y.mT * 0.125"),
        ("(T([4, 8]) * T([8])).sum(-1)", "x @ y"),
        ("(T([4, 8]) * T([4, 8])).sum(-1)", "torch.einsum('ab,ab->a', x, y)"),
        ("(T([4, 8]) * T([4, 8])).sum()", "x.flatten() @ y.flatten()"),
        ("(T([4, 8]) * T([4, 1])).sum(0, True)", "(x.mT @ y.squeeze(1)).unsqueeze(0)"),
        ("bmm(T([4, 2, 8]), T([8, 6]).expand(4, 8, 6))", "x @ y"),
        ("bmm(T([4, 2, 8]), T([8, 6]).repeat(4, 1, 1))", "x @ y"),
        ("T([4, 8]) @ T([8, 6])", "torch.einsum('ab,ca->cb', y, x)"),
        ("T([8, 8]) @ T([8, 8]) @ T([8])", "x @ (y @ z)"),
        ("T([2, 8]) @ (T([8, 8]) @ T([8, 8]))", "x @ y @ z"),
        ("F.linear(F.linear(T([64, 4]), T([16, 4])), T([2, 16]))", "x @ (y.mT @ z.mT)"),
        ("outer(T([8]), T([6])) @ T([6, 4])", "x.unsqueeze(1) * (y @ z)"),
        ("einsum('ij,jk', T([4, 8]), T([8, 6]))", "x @ y"),
        ("einsum('...ij,kj->...ik', T([2, 4, 8]), T([6, 8]))", "x @ y.mT"),
        ("einsum('ij,ij->i', T([4, 8]), T([4, 8]))", "(x * y).sum(1)"),
        ("tensordot(T([8, 4]), T([8, 6]), ([0], [0]))", "x.mT @ y"),
        ("(T([4, 8]) @ T([8, 4])).diagonal()", "(x * y.mT).sum(1)"),
        ("(T([4, 8]) @ T([8, 4])).trace()", "(x * y.mT).sum()"),
        ("T([8]).diag() @ T([8, 4])", "x.unsqueeze(1) * y"),
        ("T([8]).diag() @ T([8, 4])", "x.unsqueeze(1) * y + (y * 0).sum(0)"),
    ],
)
def test_a_contraction_is_written_in_its_cheapest_order(call, python, monkeypatch):
    assert python in rewrites_of(call, monkeypatch)


@pytest.mark.parametrize(
    ("call", "python"),
    [
        ("T([4, 16]).sort(1).values[:, -3:]", "x.topk(3, 1, largest=True).values.flip(1)"),
        ("T([4, 16]).sort(1, True).values[:, 2:5]", "x.topk(5, 1, largest=True).values.narrow(1, 2, 3)"),
        ("T([4, 16]).argsort(1).flip(1)[:, :3]", "x.topk(3, 1, largest=True).indices"),
        ("T([4, 16]).argsort(1, True)[:, 0]", "x.argmax(1)"),
        ("T([16, 4]).msort()[5]", "x.kthvalue(6, 0).values"),
        ("T([4, 16]).topk(5).values[..., -1, None]", "x.kthvalue(12, -1, True).values"),
        ("v, i = T([4, 16]).sort(1); (v[:, :2], i[:, :2])", "a = x.topk(2, 1, largest=False); (a.values, a.indices)"),
        ("x.max() - x.min() with x=T([4, 16])", "a = x.aminmax(); a[1] - a[0]"),
        ("r = T([4, 16]).aminmax(dim=1); r.max - r.min", "x.amax(1) - x.amin(1)"),
        ("T([4, 16]).norm(1, 0)", "x.abs().sum(0)"),
        ("T([4, 16]).norm(dim=0)", "x.square().sum(0).relu().sqrt()"),
        ("T([4, 16]).norm(inf, 0)", "x.abs().amax(0)"),
        ("T([4, 16]).norm(4)", "x.square().square_().sum().relu() ** 0.25"),
        ("T([4, 16]).norm(2.5, 1)", "a = x.abs(); (a.square() * a.sqrt()).sum(1).relu() ** 0.4"),
        ("T([16], values=(0.1, 2)) ** 2.5", "x.square() * x.sqrt()"),
        (
            "F.normalize(T([4, 16]), 4)",
            "x / (x.square().square_().sum(1, True).relu() ** 0.25).clamp_min(1e-12).expand_as(x)",
        ),
    ],
)
def test_a_rule_follows_the_arguments_of_the_call(call, python, monkeypatch):
    assert python in rewrites_of(call, monkeypatch)


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint", "nearest"])
@pytest.mark.parametrize("arguments", ["0.3, 1", "0.85, 0, True", "1.0"])
def test_a_quantile_by_selection_keeps_ties_and_nan(arguments, interpolation, monkeypatch):
    call = f"x.quantile({arguments}, interpolation={interpolation!r})"
    (python,) = rewrites_of(f"{call} with x=T([9, 13])", monkeypatch)
    x = torch.randint(5, (9, 13), generator=torch.Generator().manual_seed(0)).float()
    x[2, 3] = math.nan
    torch.testing.assert_close(value_of(python, {"x": x}), value_of(call, {"x": x}), equal_nan=True)


def test_the_indices_of_a_stable_sort_are_not_selected(monkeypatch):
    assert not rewrites_of("T([4, 16]).argsort(dim=1, stable=True)[:, :3]", monkeypatch)
    assert rewrites_of("T([4, 16]).sort(dim=1, stable=True).values[:, :3]", monkeypatch)


def test_a_result_that_is_unpacked_can_be_replaced(monkeypatch):
    call = "v, m = var_mean(x, 1, keepdim=True); (x - m) / v with x=T([4, 16])"
    assert [python for python in rewrites_of(call, monkeypatch) if "var_mean" not in python]


def test_what_gives_other_values_is_not_proposed():
    pythons = [one.python for one in proposed("(x := T([64])) * (1.7 * x).sigmoid()").proposals]
    assert pythons and not [one for one in pythons if "silu" in one]


@pytest.mark.parametrize(
    ("example", "instead", "fault"),
    [
        ("x.logsumexp(1)", "x.exp().sum(dim).log()", None),
        ("F.mse_loss(x, y)", "(x - y).square().mean()", None),
        ("F.scaled_dot_product_attention(x, y, z)", "(x @ y.mT / 4).softmax(-1) @ z", None),
        ("F.logsigmoid(x)", "x.sigmoid().log()", None),
        ("x.logsumexp(1)", "x.sum(dim)", "it gives other values"),
        ("x.logsumexp(1)", "x.exp().sum(dimm).log()", "a name that the example does not give"),
        ("x.logsumexp(1)", "typo.lse(x, dim)", "typo"),
        ("x.logsumexp(5)", "x.exp().sum(dim).log()", "the example does not run"),
    ],
)
def test_a_users_rule_is_held_against_its_example(example, instead, fault):
    assert [fault in line for line in audit([RewriteRule(example, instead)], SETTINGS)] == ([True] if fault else [])


def test_a_wider_dtype_may_give_other_indices_only_for_computed_values():
    def caveats(call):
        return {one.python: one.idea.caveats for one in proposed(call).proposals}

    assert "other indices" in caveats("(T([4, 8], bf16) * 3).argmax(1)")["(x.float() * 3).argmax(1)"][0]
    assert caveats("T([4, 8], bf16).argmax(1)")["x.float().argmax(1)"] == ()


def test_lower_precision_and_other_strides_are_marked():
    found = {one.python: one for one in proposed("T([16, 8], f64).softmax(0)").proposals}
    assert found["x.float().softmax(0).double()"].idea.lowers_precision
    moved = "x.movedim(0, 1).contiguous().softmax(1).movedim(1, 0)"
    assert (found[moved].keeps_strides, found[f"{moved}.contiguous()"].keeps_strides) == (False, True)


@pytest.mark.parametrize("call", ["T([8, 8]).mul_(2)", "dropout(T([64, 64]), 0.5, True)", "zeros([8])"])
def test_no_other_call_stands_in_for_a_random_or_writing_one(call):
    found = proposed(call)
    assert found.obstacle and not found.proposals
