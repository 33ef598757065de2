"""Accelerators: a device in Python that really queues its work, and a CUDA GPU where there is one."""

import json
from pathlib import Path

import pytest
import torch

import benchmark

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUEUED, METAL, UNFINISHED = (str(FIXTURES / f"{name}_device.py") for name in ("queued", "metal", "unfinished"))
CALLS = str(FIXTURES / "device_calls.py")
ON_QUEUED = {"ctx": "mydevice", "load": QUEUED, "threads": 1}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="a device in Python needs torch 2.10")
SIDE_STREAM = """
import torch

def plain(x):
    return x.neg()

def on_a_side_stream(x, joins=False):
    device = getattr(torch, x.device.type)
    side, usual = device.Stream(), device.current_stream()
    side.wait_stream(usual)
    with device.stream(side):
        device._sleep(10**7)
        result = x.neg()
    if joins:
        usual.wait_stream(side)
    return result
"""


@pytest.fixture(params=["mydevice", pytest.param("cuda", marks=[needs_gpu, pytest.mark.gpu])])
def on_device(request):
    return {"ctx": request.param, "load": [QUEUED] if request.param == "mydevice" else [], "threads": 1}


def test_queued_work_is_waited_for_and_its_kernels_are_timed_by_a_graph_or_by_events():
    relu, update = benchmark.run("relu(T([64]))", "mul_(T([64]), 0.5)", runs=6, **ON_QUEUED).rows
    assert (relu["flags"][:2], update["flags"][:1]) == (["by-graph", "by-events"], ["by-events"])
    for one in (relu["forward"], relu["backward"], update["forward"]):  # a kernel takes 200 µs by the device's clock
        assert one["op_us"] >= 199 and one["wall_us"] >= 150


def test_a_lost_device_costs_one_case(on_device):
    calls = "embedding(T([4], i64, values=(90, 99)), T([8, 8]))", "neg(T([4]))"
    dead, fine = benchmark.run(*calls, passes="forward", runs=2, dtype="float16", **on_device).rows
    assert (dead["status"], fine["status"]) == ("error", "ok") and fine["forward"]["op_us"]


def test_tf32_is_recorded_and_allowed_for_only_where_it_is_used(on_device):
    convolution = "conv2d(T([2, 32, 16, 16]), T([32, 32, 3, 3]))"
    ctx = on_device.pop("ctx")
    sides = {"a": {"ctx": "cpu"}, "b": {"ctx": ctx}, "passes": "forward", "runs": 2, "metric": "memory", **on_device}
    result = benchmark.ab(convolution, **sides)
    (rounded,), (exact,) = result.rows, benchmark.ab(convolution, torch={"tf32": False}, **sides).rows
    assert "mismatch" not in (rounded["verdict"], exact["verdict"]) and rounded["max_error"] > 20 * exact["max_error"]
    assert ("tf32" in rounded["flags"], "tf32" in exact["flags"]) == (True, False)
    assert "tf32" not in benchmark.ab("tanh(T([64]))", **sides).rows[0]["flags"]
    assert [one["gpu"]["tf32"] for one in result.environments.values() if one["gpu"]] == [["convolution"]]


def test_work_that_is_left_on_another_stream_fails(on_device, tmp_path):
    (tmp_path / "streams.py").write_text(SIDE_STREAM)
    on_device["load"].append(str(tmp_path / "streams.py"))
    calls = "streams.plain(x)", "streams.on_a_side_stream(x)", "streams.on_a_side_stream(x, True)"
    others = "values,special,shapes,layouts,repeats,gradients,memory,state,strength,reuse"
    result = benchmark.verify(*calls, let={"x": "T([64])"}, skip=others, time=False, **on_device)
    failed = {row["candidate"].partition(" with")[0] for row in result.rows if row["verdict"] == "fail"}
    assert failed == {calls[1]}


@pytest.mark.slow
def test_a_copy_to_the_host_is_judged_against_the_link(on_device):
    result = benchmark.run("T([4194304]).cpu()", passes="forward", runs=2, **on_device)
    peaks = {peak["limit"]: peak.get("gb_per_s") for peak in result.header["peaks"]}
    assert result.rows[0]["forward"]["bound"] in ("transfer", "overhead") and peaks["transfer"] < peaks["memory"] / 3


def failed_checks(reference, candidate, on_device, only):
    on_device["load"].append(CALLS)
    calls = (f"device_calls.{name}(T([8, 64]))" for name in (reference, candidate))
    rows = benchmark.verify(*calls, only=only, time=False, **on_device).rows
    return {row["check"]: row["reason"] for row in rows if row["verdict"] == "fail"}


def test_a_candidate_that_faults_the_device_fails(on_device):
    assert "the device faulted" in failed_checks("plain", "faults_on_odd_widths", on_device, "shapes")["shapes"]


def test_checks_go_on_after_the_reference_has_faulted_the_device(on_device):
    failed = failed_checks("asserts_on_negative_values", "wrong_when_transposed", on_device, "values,layouts")
    assert list(failed) == ["layouts"]


@pytest.mark.slow
def test_a_candidate_with_quicker_kernels_that_sleeps_on_the_host_is_slower(on_device):
    on_device["load"].append(CALLS)
    calls = "device_calls.two_kernels(T([8, 64]))", "device_calls.sleeps_on_the_host(T([8, 64]))"
    result = benchmark.ab(*calls, passes="forward", **on_device)
    (row,) = result.rows
    assert (row["verdict"], row["metric"], row["other_time"]["verdict"]) == ("slower", "wall", "faster")
    assert "but the kernels' time is faster" in row["reason"] and " kernels " in str(result)


def test_autograds_own_thread_is_no_other_work():
    example = str(FIXTURES.parents[1] / "examples" / "mydevice.py")
    (row,) = benchmark.run("add(T([1024]), 1)", passes="backward", ctx="mydevice", load=example, threads=1).rows
    assert row["backward"]["best_us"] and "busy" not in row["flags"]


@pytest.mark.slow
def test_a_kernel_that_a_graph_leaves_out_is_timed_by_events():
    on_queued = ON_QUEUED | {"load": [QUEUED, CALLS]}
    (row,) = benchmark.run("device_calls.on_the_default_stream(T([64]))", passes="forward", runs=6, **on_queued).rows
    assert "by-graph" not in row["flags"] and row["forward"]["op_us"] >= 199


@pytest.mark.parametrize(
    ("command", "most"),
    [
        (["run", "relu(T([64]))"], 3),
        (["ab", "relu(T([64]))", "T([64]).relu().clone()", "--pass", "forward"], 6),
        (["verify", "neg(T([64]))", "T([64]).neg().clone()", "--only", "values,speed", "--pass", "forward"], 8),
    ],
)
@pytest.mark.slow
def test_few_processes_open_a_context(opperf, monkeypatch, tmp_path, command, most):
    monkeypatch.setenv("CONTEXTS_FILE", str(tmp_path / "contexts"))
    assert opperf(*command, "--ctx", "mydevice", "--load", QUEUED, "--threads", 1)[0] == 0
    assert 1 < len((tmp_path / "contexts").read_text().split()) <= most


def test_a_device_without_float64_is_judged_by_the_cpus():
    calls = "F.layer_norm(x, x.shape[-1:])", "device_calls.normalise(x)"
    options = {"ctx": "mydevice", "load": [METAL, CALLS], "threads": 1, "only": "precision,values,gradients"}
    result = benchmark.verify(*calls, let={"x": "T([8, 64])"}, **options)
    precision = next(row for row in result.rows if row["check"] == "precision")
    assert result.passed and precision["reason"] is None


def test_memory_is_read_on_a_device_that_keeps_no_peak():
    (row,) = benchmark.run(
        "T([1024]).neg().exp()", passes="forward", runs=2, ctx="mydevice", load=METAL, threads=1
    ).rows
    assert row["forward"]["peak_bytes"] == 2 * 4096


def test_a_model_does_not_call_unseen_kernels_python(opperf):
    out = opperf("model", "device_calls.model", "--ctx", "mydevice", "--load", METAL, "--load", CALLS, "--runs", 3)[1]
    assert "misses this device's kernels" in " ".join(out.split()) and "as in Python" not in out


@pytest.mark.slow
def test_a_new_devices_operators_are_missing_wrong_on_the_cpu_or_slow(opperf):
    selection = "--op", "sin,cos,tanh,erf,sqrt,log1p,relu,neg,abs", "--preset", "quick"
    sides = "--a", "ctx=cpu", "--b", "ctx=mydevice", "--load", UNFINISHED, "--threads", 1
    status, out, _ = opperf("verify", *selection, *sides, "--only", "precision,gradients,speed", "-o", "out.json")
    rows = json.loads(Path("out.json").read_text())["rows"]

    def operators(holds):
        return {row["case"].partition("(")[0] for row in rows if holds(row)}

    assert status == 1 and operators(lambda row: row["verdict"] == "fail") == {"erf"}
    assert operators(lambda row: "aten::sin" in row.get("missing_kernels", ())) == {"sin", "cos"}
    assert operators(lambda row: row.get("missing_kernels") == ["aten::tanh_backward"]) == {"tanh"}
    assert operators(lambda row: row.get("cpu_fallbacks")) == {"log1p"}
    assert operators(lambda row: "slow-on-device" in row["flags"]) == {"sqrt"}
    assert out.index("aten::sin") < out.index("aten::tanh_backward")


def test_a_device_may_not_raise_on_what_the_cpu_takes_and_lacks_a_kernel_for_one_dtype():
    sides = {"a": {"ctx": "cpu"}, "b": {"ctx": "mydevice"}, "load": UNFINISHED, "threads": 1}
    checks = {"only": "layouts,dtypes,gradients", "dtype": ["float32", "bfloat16"]}
    rows = benchmark.verify(op="asin,elu,floor", preset="quick", **sides, **checks).rows
    failed = {row["case"].partition("(")[0]: row["check"] for row in reversed(rows) if row["verdict"] == "fail"}
    assert failed == {"elu": "gradients", "floor": "layouts"}
    assert [name for row in rows for name in row.get("missing_kernels", ())] == ["asin_mydevice in bfloat16"]


@needs_gpu
@pytest.mark.gpu
def test_kernels_and_their_memory_are_seen():
    (row,) = benchmark.run("relu(T([67108864]))", ctx="gpu").rows
    assert row["forward"]["kernels_us"] and row["backward"]["kernels_us"] and row["forward"]["peak_bytes"] == 2**28
    assert row["gpu_state"]["sm_mhz"]


@needs_gpu
@pytest.mark.gpu
def test_backward_under_cuda_graphs_is_right(opperf):
    backends = "eager,inductor+mode=reduce-overhead"
    assert opperf("run", "signed_log1p(T([4096]))", "--ctx", "gpu", "--backend", backends, "-o", "out.json")[0] == 0
    assert all(row["backward"]["best_us"] for row in json.loads(Path("out.json").read_text())["rows"])


@needs_gpu
@pytest.mark.gpu
def test_a_compiler_for_the_cpu_leaves_the_gpu_usable():
    rows = benchmark.run("signed_log1p(T([64]))", ctx=["cpu", "gpu"], backend="inductor", passes="forward").rows
    assert [row["status"] for row in rows] == ["ok", "ok"]
