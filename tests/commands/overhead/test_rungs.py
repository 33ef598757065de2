"""Each rung gives the plain call's result, and really has its layer."""

from dataclasses import replace

import pytest
import torch

import benchmark
from benchmark import nd_operations
from benchmark.base.errors import Unsupported, UsageError
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.commands.overhead import rungs
from benchmark.commands.overhead.worker import planning
from benchmark.commands.overhead.worker.subject import RungSubject
from benchmark.correctness.worker.expected import Expected

SETTINGS = Settings("cpu", "float32", 1, allocator="warm")
ADD = "add(T([1, 1]), T([1, 1]), alpha=2)"
IN_PROCESS = [name for name in rungs.LADDER if name not in ("empty", "compile", "device")]


@pytest.fixture(autouse=True)
def catalogue():
    nd_operations._load_all()
    yield
    rungs.USER_RUNGS.clear()


def opened(text, rung, **settings):
    case = planning.tiny_case(Case((parse_call(text),)), SETTINGS)
    settings = replace(SETTINGS, **rungs.SETTINGS.get(rung, {}) | settings)
    subject = RungSubject(rungs.RungCase(case.calls, op=case.op, rung=rung), settings, 0)
    subject.open("forward")
    return subject


@pytest.mark.parametrize(
    ("text", "skipped"),
    [
        (ADD, set()),
        ("relu(T([1, 1], values=(1, 2)))", {"out"}),
        ("view(T([1, 1]), [-1])", {"function", "out", "custom_op"}),
        ("mm(x := T([1, 1]), x)", set()),
        ("cat([T([1]), T([2])])", {"method"}),
        ("sort(T([3]))", {"numpy"}),
        ("adaptive_max_pool1d(T([1, 2]), [1])", {"numpy", "method", "function", "aten", "overload", "out"}),
        ("mul_(T([1]), T([1]))", {"function", "out", "backward", "custom_op"}),
    ],
)
def test_every_rung_gives_the_plain_result_or_is_skipped(text, skipped):
    expected, found = opened(text, "plain").outputs(), set()
    for rung in IN_PROCESS:
        try:
            subject = opened(text, rung)
        except Unsupported:
            found.add(rung)
            continue
        subject.workload.time(40)
        assert Expected(expected, any_dtype=rung == "autocast").difference(subject.outputs()).problem is None, rung
    assert found == skipped


@pytest.mark.parametrize(
    ("rung", "sign"),
    [
        ("plain", torch.is_grad_enabled),
        ("no_grad", lambda: not torch.is_grad_enabled()),
        ("inference_mode", torch.is_inference_mode_enabled),
        ("autocast", lambda: torch.is_autocast_enabled("cpu")),
        ("function_mode", torch._C._len_torch_function_stack),
        ("dispatch_mode", torch._C._len_torch_dispatch_stack),
        ("profiler", torch._C._autograd._profiler_enabled),
    ],
)
def test_a_mode_is_on_during_its_turn_and_only_then(rung, sign):
    with opened(ADD, rung).workload.mode():
        assert sign()
    assert rung == "plain" or not sign()


def test_the_other_layers_are_there():
    results = {rung: opened(ADD, rung).workload.call() for rung in ("plain", "empty", "record", "subclass", "numpy")}
    assert results["empty"] is None
    assert (results["plain"].requires_grad, results["record"].requires_grad) == (False, True)
    assert type(results["subclass"]) is not torch.Tensor
    assert type(results["numpy"]).__name__ == "ndarray"
    out = opened(ADD, "out").workload
    assert out.call() is out.call()
    assert opened(ADD, "overload").workload.loop.__globals__["f0"] is torch.ops.aten.add.Tensor


@pytest.mark.parametrize(
    ("rung", "event"), [("backward", "AddBackward0"), ("autograd_function", "Call"), ("custom_op", "opperf_overhead::")]
)
def test_the_profiler_sees_the_layer(rung, event):
    case = rungs.RungCase((parse_call(ADD),), op="add", rung=rung)
    events = planning.table(case, replace(SETTINGS, **rungs.SETTINGS.get(rung, {})))
    assert [one["calls"] for one in events if one["name"].startswith(event)] == [1]


def test_compiled_code_is_what_gets_timed():
    subject = opened(ADD, "compile", backend="aot_eager")
    subject.workload.time(3)
    assert (subject.lowering.lowered.compilations(), subject.flags()) == (1, [])
    assert torch.equal(subject.outputs()[0], opened(ADD, "plain").outputs()[0])


def test_a_users_hooks_combine():
    seen = []

    def spy(operator):
        return lambda *args, **kwargs: seen.append((args[0].dtype, kwargs, torch.is_grad_enabled()))

    benchmark.rung("mine", wrap=spy, tensor=torch.Tensor.double, context=torch.no_grad)
    opened(ADD, "mine")
    assert set(map(repr, seen)) == {repr((torch.float64, {"alpha": 2}, False))}


def test_an_input_that_could_not_be_restored_is_not_timed():
    benchmark.rung("copied", tensor=torch.clone)
    with pytest.raises(Unsupported, match="cannot be restored"):
        opened("exp_(T([1]))", "copied")


@pytest.mark.parametrize(
    ("name", "hooks"), [("module", {"wrap": id}), ("a,b", {"wrap": id}), ("none", {}), ("value", {"context": 3})]
)
def test_a_wrong_rung_is_refused(name, hooks):
    with pytest.raises(UsageError):
        benchmark.rung(name, **hooks)


@pytest.mark.parametrize(
    "text",
    [
        "relu(T([1, 1]))",
        "add(T([1, 1]), T([1, 1]))",
        "view(T([1, 1]), [-1])",
        "mm(T([1, 1]), T([1, 1]))",
        "zeros([1, 1])",
        "aten.neg.default(T([1, 1]))",
    ],
)
def test_a_name_becomes_a_call_on_one_element(text):
    assert planning.tiny_case(text.partition("(")[0], SETTINGS).text == text


def test_an_expression_is_refused():
    with pytest.raises(UsageError, match="one operator a call"):
        opened("neg(relu(T([1])))", "plain")
