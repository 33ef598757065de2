import ctypes
import dataclasses

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmark import nd_operations
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.rules.rule import Rule
from benchmark.rules.user_rules import USER_RULES

SETTINGS = Settings("cpu", "float32", 1, allocator="system")


def opened(text, direction="forward", **settings):
    nd_operations._load_all()
    subject = CallSubject(
        Case(tuple(map(parse_call, text.split(" || ")))), dataclasses.replace(SETTINGS, **settings), 0
    )
    subject.open(direction)
    return subject


def counted(*arguments, **settings):
    found = opened(*arguments, **settings).work()
    return (found.bytes_moved, found.flops) if found else (None, None)


@pytest.mark.parametrize("grad_mode", ["off", "record", "inference"])
@pytest.mark.parametrize(
    ("text", "elements", "flops"),
    [
        ("add(T([10, 10]), T([10, 10]))", 300, 100),
        ("add(T([10, 10]), T([10]), alpha=2)", 210, 200),
        ("mul(x := T([100]), x)", 200, 100),
        ("neg(T([10, 10], stride=(0, 1)))", 110, 100),
        ("neg(T([10, 10], layout='sliced'))", 200, 100),
        ("mul(sign(x := T([100])), log1p(abs(x)))", 200, None),
        ("add(getitem(x := T([100]), s[:30]), getitem(x, s[20:50]))", 80, 30),
        ("sum(Tensor.unfold(T([100]), 0, 10, 1))", 101, 910),
        ("mul_(T([100]), 0.5)", 200, 100),
        ("transpose(T([10, 10]), 0, 1)", 0, None),
        ("reshape(T([10, 10]), [100])", 0, None),
        ("reshape(T([10, 10], layout='transposed'), [100])", 200, None),
        ("empty_like(T([100]))", 0, None),
        ("zeros_like(T([100]))", 100, None),
        ("fill_(T([100]), 1)", 100, None),
        ("copy_(T([100]), T([100]))", 200, None),
        ("embedding(T([5], i32, values=(0, 1000)), T([1000, 10]))", 105, None),
        ("index_copy_(T([1000, 10]), 0, T([5], i64, values='arange'), T([5, 10]))", 110, None),
        ("linear(T([4, 8]), T([16, 8]), T([16]))", 32 + 128 + 16 + 64, 2 * 4 * 8 * 16),
        ("exp(mm(T([4, 8]), T([8, 2])))", 32 + 16 + 8, None),
        ("mm(T([2, 2], c64), T([2, 2], c64))", 24, 64),
        ("neg(T([100])) || neg(T([300]))", 400, 200),
    ],
)
def test_forward_moves_the_least_that_it_must(text, elements, flops, grad_mode):
    assert counted(text, grad_mode=grad_mode) == (4 * elements, flops)


@pytest.mark.parametrize(
    ("text", "elements", "flops"),
    [
        ("add(T([100]), T([100]))", 0, None),
        ("mul(T([100]), T([100]))", 500, 200),
        ("mm(T([4, 8]), T([8, 2], grad=False))", 8 + 16 + 32, 128),
        ("mm(T([4, 8]), T([8, 2]))", 8 + 2 * (16 + 32), 256),
        ("conv1d(T([1, 8, 12]), T([8, 1, 3]), groups=8)", 80 + 2 * (96 + 24), 2 * 2 * 80 * 3),
        ("conv1d(T([1, 8, 12]), T([8, 1, 3], grad=False), groups=8)", 80 + 24 + 96, 2 * 80 * 3),
    ],
)
def test_backward_counts_only_the_gradients_that_are_asked_for(text, elements, flops):
    assert counted(text, "backward") == (4 * elements, flops)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "text",
    [
        "conv2d(T([2, 4, 9, 9]), T([6, 4, 3, 3]), stride=2)",
        "conv_transpose2d(T([2, 4, 5, 5]), T([4, 6, 3, 3]), stride=2)",
        "baddbmm(T([2, 3, 5]), T([2, 3, 4]), T([2, 4, 5]))",
    ],
)
def test_products_agree_with_torchs_counter(text, direction):
    subject = opened(text, direction)
    with FlopCounterMode(display=False) as counter:
        subject.workload.call()
    assert subject.work().flops == counter.get_total_flops() > 0


def test_attention_on_a_cpu_and_its_causal_half():
    text = "scaled_dot_product_attention(T([1, 2, 8, 16]), T([1, 2, 8, 16]), T([1, 2, 8, 16]), is_causal={})"
    assert counted(text.format(False))[1] == 2 * 2 * (2 * 64 * 16)
    assert counted(text.format(True))[1] == 2 * 2 * (2 * 36 * 16)
    assert counted(text.format(False), "backward")[1] == 5 * 2 * (2 * 64 * 16)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_another_backend_is_counted_as_eager(direction):
    text = "mul(T([100]), T([100]))"
    assert counted(text, direction, backend="aot_eager") == counted(text, direction)


def hidden(x):
    result = torch.empty_like(x)
    ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
    return result


def overwritten(tensor, source):
    ctypes.memmove(tensor.data_ptr(), source.data_ptr(), source.nbytes)
    return tensor


@pytest.mark.parametrize(
    "function",
    [
        hidden,
        lambda x: overwritten(torch.ones(100), x),
        lambda x: overwritten(torch.ones(100), x) + 1,
        lambda x: overwritten(x, torch.rand(100)).sum(),
        lambda x: hidden(x) + 1,
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x - float(np.median(x)),
        lambda x: x.tolist(),
    ],
)
def test_work_that_the_dispatcher_does_not_see_is_not_called_zero(monkeypatch, function):
    monkeypatch.setitem(USER_RULES, "mine", Rule("mine", "custom", function=function))
    assert opened("mine(T([100]))").work() is None


def test_an_empty_tensor_that_operators_fill_is_counted(monkeypatch):
    rule = Rule("mine", "custom", function=lambda x: torch.empty_like(x).copy_(x) + torch.zeros_like(torch.empty(100)))
    monkeypatch.setitem(USER_RULES, "mine", rule)
    assert counted("mine(T([100]))") == (800, 100)


def test_a_rules_formula_is_for_its_own_forward_pass(monkeypatch):
    rule = Rule("mine", "custom", function=torch.sin, flops=lambda call: 7 * call.args[0].shape[0])
    monkeypatch.setitem(USER_RULES, "mine", rule)
    assert counted("mine(T([100]))") == (800, 700)
    assert counted("mine(T([100]))", "backward") == (1200, None)
    assert counted("mine(cos(T([100])))") == (800, None)
