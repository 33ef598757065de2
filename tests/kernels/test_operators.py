"""The kernels as torch operators: opcheck, torch.compile, tracing and the profiler."""

import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from benchmark import kernels
from benchmark.base.errors import Unsupported
from benchmark.kernels import plain

pytestmark = pytest.mark.slow

NAMES = ["signed_log1p", "stick", "unstick"]
GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def arguments(name, device="cpu"):
    x = torch.randn(2, 33, 130, generator=torch.Generator().manual_seed(0)).to(device)
    if name == "unstick":
        return plain.stick(x).requires_grad_(), 33, 130
    return (x.transpose(0, 1)[:, :, ::2].requires_grad_(),)


@pytest.mark.parametrize(
    ("name", "device"), [*((name, "cpu") for name in NAMES), pytest.param("signed_log1p", "cuda", marks=GPU)]
)
def test_opcheck(name, device):
    kernels.load(name, device)
    results = torch.library.opcheck(getattr(torch.ops.opperf, name).default, arguments(name, device))
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_of_the_backward_operator():
    kernels.load("signed_log1p")
    (x,) = arguments("signed_log1p")
    results = torch.library.opcheck(torch.ops.opperf.signed_log1p_backward.default, (torch.ones(x.shape), x.detach()))
    assert set(results.values()) == {"SUCCESS"}


def test_inductor_makes_one_graph_for_all_sizes_forward_and_backward():
    signed_log1p, stick, unstick = map(kernels.load, NAMES)

    def chain(x):
        return unstick(stick(signed_log1p(x)), x.shape[1], x.shape[2])

    compiled = torch.compile(chain, fullgraph=True, dynamic=True)
    torch.manual_seed(0)
    for shape, stance in (((3, 40, 70), "default"), ((4, 97, 200), "fail_on_recompile")):
        x, grad = torch.randn(shape, requires_grad=True), torch.randn(shape)
        with torch.compiler.set_stance(stance):
            y = compiled(x)
        assert torch.equal(y, signed_log1p(x).half().float())
        assert torch.equal(*(torch.autograd.grad(out, x, grad)[0] for out in (y, chain(x))))


@pytest.mark.parametrize("name", NAMES)
def test_tracers_see_the_operator(name):
    native, args = kernels.load(name), arguments(name)
    for graph in (make_fx(native)(*args), torch.fx.symbolic_trace(native)):
        calls = [node.target for node in graph.graph.nodes if node.op == "call_function"]
        assert calls == [getattr(torch.ops.opperf, name).default]


def test_subclasses_and_function_modes_are_honoured():
    class Tagged(torch.Tensor):
        pass

    class Replace(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func

    native, x = kernels.load("signed_log1p"), torch.ones(3)
    assert type(native(x.as_subclass(Tagged))) is Tagged
    with Replace():
        seen = native(x)
    assert seen is torch.ops.opperf.signed_log1p.default


def test_no_graph_is_recorded_where_gradients_are_off():
    native, x = kernels.load("signed_log1p"), torch.ones(3, requires_grad=True)
    assert native(x).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not native(x).requires_grad


@pytest.mark.parametrize(
    ("name", "node"), list(zip(NAMES, ["SignedLog1PBackward0", "StickBackward0", "UnstickBackward0"], strict=True))
)
def test_the_profiler_sees_one_call_and_links_its_backward(name, node):
    native, args = kernels.load(name), arguments(name)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        y = native(*args)
        torch.autograd.grad(y, args[0], y)
    forward, backward = profile.function_events[0], next(e for e in profile.function_events if e.name == node)
    assert forward.name == f"opperf::{name}"
    assert all(child.name != forward.name for child in forward.cpu_children)
    assert forward.cpu_memory_usage == y.nbytes
    assert forward.sequence_nr == backward.sequence_nr >= 0


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (("relu",), "no native kernel for relu; use another backend"),
        (("stick", "cuda"), "no native stick on cuda; use cpu"),
        (("signed_log1p", "mps"), "on mps; use cpu or cuda"),
        (("stick", "cpu", torch.bfloat16), "for bfloat16; use float32"),
        (("signed_log1p", "cpu", "int64"), "for int64; use float32 or"),
    ],
)
def test_what_has_no_kernel_is_unsupported(request_, message):
    with pytest.raises(Unsupported, match=message):
        kernels.load(*request_)


def test_cuda_without_triton_is_unsupported(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(Unsupported, match="pip install triton"):
        kernels.load("signed_log1p", "cuda")


def test_importing_the_package_builds_nothing():
    code = "import sys, benchmark.kernels; sys.exit('benchmark.kernels._build' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
