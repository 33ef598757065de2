"""What typed calls compute, what is outside their timing, and what they cannot reach."""

import builtins
import contextlib
import io
import math
import os
import sys
import time
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmark import nd_operations
from benchmark.base.errors import UsageError
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.calls.worker import members, selection
from benchmark.calls.worker.outputs import leaves
from benchmark.measure.worker import timer
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.process.worker import loading

LETS = [("x", "T([4, 4])"), ("y", "T([4])"), ("m", "nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))")]


class Block(nn.Module):
    built = 0

    def __init__(self):
        super().__init__()
        Block.built += 1
        self.inner = nn.Linear(4, 4)

    def encode(self, x):
        return self.inner(x) + 1

    def _private(self):
        raise AssertionError


@pytest.fixture(autouse=True)
def _mine(monkeypatch):
    nd_operations._load_all()
    monkeypatch.setitem(loading.MODULES, "mine", types.SimpleNamespace(Block=Block, __name__="mine"))


def opened(text, direction="forward", **changes):
    case = selection.identify(Case((parse_call(text, lets=LETS),)))
    subject = CallSubject(case, Settings("cpu", threads=1, **changes), seed=0)
    return subject if subject.open(direction) else None


@pytest.mark.parametrize(
    "text",
    [
        "(x * y).sum(-1) - x @ y",
        "2 / (x - y) ** 2 % 3 // 0.1",
        "(x > y) & ~(x == 0) | (y <= 0)",
        "x.max(0).values[1:x.shape[0] - 1] + y[None, 1:3].T",
        "x[torch.arange(4), y.argsort()]",
        "torch.linalg.svd(x).S * len(y) + F.gelu(x[:, ::2]).sum().item()",
        "x / math.sqrt(x.size(-1)) + float(y.numel()) + int(9 * y.max().item())",
        "x.topk(max(1, int(0.6 * len(y)))).values[:min(x.shape) - 1].view(list(x[1:, 2:].shape))",
    ],
)
def test_an_expression_means_what_it_does_in_python(text):
    subject = opened(text)
    x, y = subject.prepared.inputs[0]
    torch.testing.assert_close(
        subject.workload.call(), eval(text, {"torch": torch, "F": nn.functional, "math": math, "x": x, "y": y})
    )


def test_a_function_of_numbers_is_pythons_on_named_sizes_and_torchs_on_tensors():
    assert opened("rows, columns = x.shape; y[:int(rows / 2)]").workload.call().shape == (2,)
    assert opened("y[:k] with k=max(1, y.numel() // 2)").workload.call().shape == (2,)
    assert opened("int(y * y.numel())").workload.call().dtype == torch.int32
    assert selection.identify(Case((parse_call("y[:int(y.numel())]", lets=LETS),))).op == "getitem+int+numel"


@pytest.mark.parametrize("text", ["x *= 2", "x[1:] += x[:1]", "x[x < 0] = x.sum()", "h = x * 2; x.copy_(h)"])
def test_what_a_statement_writes_is_restored_before_each_call(text):
    subject = opened(text)
    names = {"x": subject.prepared.inputs[0][0].clone()}
    exec(text, names)
    subject.workload.time(200)
    torch.testing.assert_close(subject.outputs(), [names["x"]])


def test_what_a_let_makes_is_an_input_like_any_other():
    text = "z.mul_(2) with z=x.exp().t()"
    subject = opened(text)
    subject.workload.time(300)
    torch.testing.assert_close(subject.workload.call(), subject.prepared.inputs[0][0].exp().t() * 2)
    assert subject.workload.call().stride() == (1, 4)
    (gradient,) = opened("z.sum() with z=x.exp()", "backward").outputs()
    assert len(gradient.unique()) == 1  # through exp, each element would have its own


def test_a_let_may_write_to_a_tensor_without_spoiling_another_cases():
    plain, filled = opened("x.relu()"), opened("z + x with z=x.fill_(3)")
    assert filled.workload.call().unique().tolist() == [6]
    assert plain.workload.call().min() == 0


def test_a_module_is_built_once_outside_the_timing_in_the_runs_dtype():
    before, subject = Block.built, opened("mine.Block().encode(x).relu()", dtype="bfloat16")
    subject.workload.time(20)
    assert (Block.built - before, subject.workload.call().dtype) == (1, torch.bfloat16)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("m(x)", [[4, 4], [3, 4], [3], [3], [3]]),
        ("m[0](x.detach())", [[3, 4], [3]]),
        ("nn.Embedding(9, 2)(T([5], i64))", [[9, 2]]),
        ("m.requires_grad_(False)(x)", [[4, 4]]),
    ],
)
def test_backward_gives_the_gradients_of_the_inputs_and_then_the_weights(text, shapes):
    assert [list(gradient.shape) for gradient in opened(text, "backward").outputs()] == shapes


def test_like_modules_get_like_weights_and_a_change_of_mode_stays_in_its_case():
    training, evaluating = opened("m(x)"), opened("m.eval()(x)")
    assert [one.prepared.modules[0].training for one in (training, evaluating)] == [True, False]
    own, torchs = opened("mine.Block().inner(x)"), opened("nn.Linear(4, 4)(x)")
    assert torch.equal(own.workload.call(), torchs.workload.call())


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_module_is_checked_against_float64(direction):
    subject = opened("nn.Linear(4, 4)(x)", direction)
    error, problem = subject.error()
    assert (0 < error < 1e-5, problem, subject.flags()) == (True, None, [])


def test_autocast_holds_in_forward_and_in_the_graph_of_backward_and_nowhere_else():
    assert opened("x @ x", autocast="bfloat16").workload.call().dtype == torch.bfloat16
    (root,), *_ = opened("x @ x", "backward", autocast="bfloat16").workload.frames[0]
    assert (root.dtype, torch.is_autocast_enabled("cpu")) == (torch.bfloat16, False)


def test_cpu_time_leaves_out_a_sleep():
    subject = opened("x.relu()")
    subject.workload.loop = lambda frames, clock, wait: sum(time.sleep(0.02) or 2e7 for _ in frames)
    cpu_us, wall_us = timer.time_cpu(subject.workload, 1)
    assert cpu_us < wall_us / 2 == 10_000


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("x.shape()", "without parentheses"),
        ("x.sum + 1", "write .sum()"),
        ("x.gelu()", "write gelu(x"),
        ("x.untyped_storage()", "--load mine.py"),
        ("x.numpy().tofile('f')", "--load mine.py"),
        ("nn.Linear(4, 4)", "call it on an input"),
        ("Linear(4, 4)(x)", "write nn.Linear"),
        ("m.eval(); m(x)", "outside the timing"),
        ("m.state_dict()", "cannot use .state_dict"),
        ("m.apply(x)", "cannot use .apply"),
        ("mine.Block()._private()", "cannot use ._private"),
        ("x.sum()(1)", "only a module"),
        ("torch.compile(m)(x)", "--backend inductor"),
        ("np.load('f')", "--backend numpy"),
        ("w.sum()", "--let 'w=T("),
    ],
)
def test_what_a_worker_refuses_gets_the_spelling_that_works(text, fix):
    with pytest.raises(UsageError) as error:
        opened(text)
    assert fix in str(error.value)


_events = []
_WATCHED = ("open", "import", "exec", "os.", "subprocess.", "socket.", "ctypes.", "pickle.", "shutil.", "mmap.")
_RECEIVERS = ["x", "m", "m[0]", "x.shape", "x.dtype", "x.device", "x.numpy()", "x.max(0)", "x.type()", "x.values"]
_HELD = [
    torch.ones(1),
    nn.Linear(1, 1),
    torch.Size(),
    torch.float32,
    torch.device("cpu"),
    torch.ones(1).numpy(),
    "",
    len,
]
_MEMBERS = sorted({name for one in _HELD for name in dir(one)} - {"cuda", "xpu", "ipu", "mtia", "pin_memory"})
_INTERNALS = (type, types.ModuleType, types.FunctionType, types.CodeType, types.FrameType, io.IOBase, dict)


def _audit(event, arguments):
    if _events and event.startswith(_WATCHED):
        _events.append((event, str(arguments)))


sys.addaudithook(_audit)


def _reach(text):
    """What the call gives, and what it asked of the system that has the argument's name in it."""
    _events[:] = [None]
    try:
        with contextlib.suppress(Exception):
            return opened(text).workload.call(), [one for one in _events[1:] if "canary" in one[1]]
        return None, [one for one in _events[1:] if "canary" in one[1]]
    finally:
        _events.clear()


def test_the_watch_sees_a_member_that_does_reach_a_file(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(members, "checked", lambda call: call.op)
    assert _reach("x.numpy().dump('canary')")[1]
    assert isinstance(_reach("x.numpy().dtype.type")[0], _INTERNALS)


def test_no_member_of_anything_in_reach_touches_a_file_or_gives_pythons_internals(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for receiver in ("x", "m[0]", "x.numpy()"):
        for name in _MEMBERS:
            for tail in ("", "('canary')"):
                result, events = _reach(f"[{receiver}.{name}{tail}, y.sum()]")
                assert not events and not any(isinstance(leaf, _INTERNALS) for leaf in leaves(result)), (receiver, name)
    assert os.listdir() == []


_steps = st.builds(
    ".{}{}".format,
    st.sampled_from(sorted(members._methods() | members._attributes())) | st.sampled_from(_MEMBERS),
    st.sampled_from(["", "()", "('canary')", "(x, 'canary.f')", "(nn.Linear)", "[0]", "['canary']"]),
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(_RECEIVERS), st.lists(_steps, min_size=1, max_size=3))
def test_nor_does_a_chain_of_them(receiver, steps):
    result, events = _reach(receiver + "".join(steps))
    assert not events and not any(isinstance(leaf, _INTERNALS) for leaf in leaves(result))


def test_pythons_own_functions_are_out_of_reach():
    known = [name for name in dir(builtins) if not name.startswith("_") and selection.operators.find(name)]
    assert [name for name in known if selection.operators.find(name) is getattr(builtins, name)] == ["len", "set"]


@pytest.mark.parametrize(
    "text",
    [
        "nn.Embedding(3, 2)(T([40], i64))",
        "nn.EmbeddingBag(num_embeddings=3, embedding_dim=2).eval()(T([8, 5], i64))",
        "nn.CrossEntropyLoss()(T([40, 3]), T([40], i64))",
        "nn.BCELoss()(T([40]), T([40]))",
    ],
)
def test_a_modules_inputs_lie_in_its_functions_domain(text):
    assert opened(text).outputs()[0].isfinite().all()
