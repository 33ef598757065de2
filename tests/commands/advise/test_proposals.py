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
    assert found.proposals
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


def test_what_gives_other_values_is_not_proposed():
    pythons = [one.python for one in proposed("(x := T([64])) * (1.7 * x).sigmoid()").proposals]
    assert pythons and not [one for one in pythons if "silu" in one]


@pytest.mark.parametrize(
    ("example", "instead", "fault"),
    [
        ("x.logsumexp(1)", "x.exp().sum(dim).log()", None),
        ("x.logsumexp(1)", "x.sum(dim)", "it gives other values"),
        ("x.logsumexp(1)", "x.exp().sum(dimm).log()", "a name that the example does not give"),
        ("x.logsumexp(1)", "typo.lse(x, dim)", "typo"),
        ("x.logsumexp(5)", "x.exp().sum(dim).log()", "the example does not run"),
    ],
)
def test_a_users_rule_is_held_against_its_example(example, instead, fault):
    assert [fault in line for line in audit([RewriteRule(example, instead)], SETTINGS)] == ([True] if fault else [])


def test_lower_precision_and_other_strides_are_marked():
    found = {one.python: one for one in proposed("T([16, 8], f64).softmax(0)").proposals}
    assert found["x.float().softmax(0).double()"].idea.lowers_precision
    moved = "x.movedim(0, 1).contiguous().softmax(1).movedim(1, 0)"
    assert (found[moved].keeps_strides, found[f"{moved}.contiguous()"].keeps_strides) == (False, True)


@pytest.mark.parametrize("call", ["T([8, 8]).mul_(2)", "dropout(T([64, 64]), 0.5, True)", "zeros([8])"])
def test_no_other_call_stands_in_for_a_random_or_writing_one(call):
    found = proposed(call)
    assert found.obstacle and not found.proposals
