"""NumPy, ONNX Runtime, AOTInductor and the native kernels, on calls and on graphs."""

import importlib.util
import shutil

import numpy as np
import pytest
import torch
import torch._inductor.config

from benchmark import backends, kernels
from benchmark.backends import exporting
from benchmark.base.errors import Unsupported
from benchmark.calls.worker import outputs
from benchmark.kernels import plain

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs the onnxruntime extra")


@pytest.mark.parametrize(
    "call",
    [
        "add(T([4, 4]), T([4], i64), alpha=2)",
        "div(T([8], i32), T([8], i32))",
        "rsub(T([8]), 2, alpha=3)",
        "remainder(T([8]), -0.3)",
        "var(T([4, 5]), dim=1)",
        "sum(T([4, 5], u8))",
        "mul_(T([8]), 0.5)",
        "add(mul_(x := T([8]), 2), neg(x))",
        "getitem(T([4, 4]), s[1:, None, ::2])",
        "setitem(T([4, 4]), s[1:, 0], 2)",
        "mul(linear(T([2, 3]), T([4, 3]), T([4])), 2)",
        "rotary_embedding(T([1, 2, 3, 4]), T([3, 4]), T([3, 4]))",
        "to_channels_last(T([2, 3, 4, 5]))",
    ],
)
def test_numpy_has_torchs_meaning(opened, call):
    subject = opened("numpy", call)
    subject.workload.time(40)
    assert subject.error().problem is None


def test_numpy_is_timed_bare_on_arrays_that_are_ready(opened):
    subject = opened("numpy", "add(T([4]), T([4]))")
    assert subject.report.compiled.options["expression"] == "np.add(v0, v1)"
    assert [type(item) for item in subject.workload.frames[0]] == [np.ndarray] * 2


def test_numpy_copies_where_torch_does_and_follows_a_rotation(opened):
    subject = opened("numpy", "merge_heads(T([1, 2, 3, 4]))", "merge_heads(T([1, 2, 5, 4]))")
    results = [subject.workload.function(*frame) for frame in subject.workload.frames]
    assert [(result.shape, result.flags.c_contiguous) for result in results] == [((1, 3, 8), True), ((1, 5, 8), True)]


@pytest.mark.parametrize(
    ("backend", "call", "settings", "words"),
    [
        ("numpy", "gelu(T([4]))", {}, "no counterpart of gelu; use another backend"),
        ("numpy", "neg(T([4]))", {"dtype": "bfloat16"}, "no bfloat16"),
        ("numpy", "neg(T([4]))", {"direction": "backward"}, "no autograd"),
        ("aoti", "neg(T([4]))", {"grad_mode": "record"}, "no autograd"),
        ("aoti", "zeros([4])", {}, "as a constant"),
        ("native", "neg(T([4]))", {}, "only for signed_log1p"),
        ("native", "signed_log1p(T([4], i32))", {}, "for int32; use float32"),
        pytest.param("onnxruntime", "neg_(T([4]))", {}, "no in-place", marks=needs_onnx),
        pytest.param("onnxruntime", "to_channels_last(T([2, 2, 2, 2]))", {}, "no memory formats", marks=needs_onnx),
    ],
)
def test_what_a_backend_lacks_is_skipped_with_the_cure(opened, backend, call, settings, words):
    with pytest.raises(Unsupported, match=words):
        opened(backend, call, **settings)


def test_onnxruntime_without_its_package_is_skipped(opened, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "onnx" else find(name, *rest))
    with pytest.raises(Unsupported, match=r"pip install .*onnx"):
        opened("onnxruntime", "neg(T([4]))")


@needs_onnx
def test_onnxruntime_takes_one_model_for_a_rotation_and_keeps_it(opened, empty_cache):
    calls = [f"mul(T([{n}, 4]), T([4]))" for n in (2, 3)]
    first, again = opened("onnxruntime", *calls), opened("onnxruntime", *calls)
    assert [subject.report.compiled.cached for subject in (first, again)] == [False, True]
    assert (again.error().problem, again.flags()) == (None, [])
    options = again.workload.function.__self__.get_session_options()
    assert options.intra_op_num_threads == torch.get_num_threads()
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


def linear_graph(seed):
    torch.manual_seed(seed)
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU()), torch.randn(2, 4)
    return torch.export.export(model, (x,)), x


def test_the_cache_tells_graphs_apart_by_their_weights():
    contents = [exporting.cache_content(linear_graph(seed)[0]) for seed in (0, 0, 1)]
    assert contents[0] == contents[1] != contents[2]


@pytest.mark.parametrize("name", ["eager", "aot_eager", "numpy", pytest.param("onnxruntime", marks=needs_onnx)])
def test_a_backend_takes_a_graph_with_weights(name, empty_cache):
    program, x = linear_graph(0)
    graph = program.module()
    with torch.no_grad():
        lowered = backends.find(name)(backends.LoweringRequest(graph, [(x,)]))
        torch.testing.assert_close(outputs.plain(lowered.function(*lowered.prepare((-x,)))), [graph(-x)])


@pytest.mark.slow
@needs_compiler
def test_native_puts_its_kernel_into_a_copy_of_a_graph():
    graph = torch.fx.Graph()
    graph.output(graph.call_function(torch.neg, (graph.call_function(plain.signed_log1p, (graph.placeholder("x"),)),)))
    module, x = torch.fx.GraphModule({}, graph), torch.linspace(-3, 3, 7)
    lowered = backends.find("native")(backends.LoweringRequest(module, [(x,)]))
    assert lowered.function.graph.find_nodes(op="call_function", target=kernels.load("signed_log1p"))
    assert module.graph.find_nodes(op="call_function", target=plain.signed_log1p)
    torch.testing.assert_close(lowered.function(x), module(x))


@needs_compiler
@pytest.mark.slow
def test_aoti_compiles_one_package_for_a_rotation_in_place_and_keeps_it(opened, empty_cache, monkeypatch):
    monkeypatch.setattr(torch._inductor.config.cpp, "vec_isa_ok", False)  # scalar code compiles sooner
    name = "aoti+aot_inductor.precompile_headers=False+aot_inductor.compile_wrapper_opt_level=O0"
    calls = [f"add_(T([{n}, 4]), T([4]))" for n in (2, 3)]
    first, again = opened(name, *calls), opened(name, *calls)
    assert [subject.report.compiled.cached for subject in (first, again)] == [False, True]
    assert again.report.compiled.options["dynamic"]
    assert (again.error().problem, again.flags()) == (None, [])
