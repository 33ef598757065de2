"""Accelerators: a device in Python that really queues its work, and a CUDA GPU where there is one."""

import json
from pathlib import Path

import pytest
import torch

import benchmark

QUEUED = str(Path(__file__).parents[1] / "fixtures" / "queued_device.py")
ON_QUEUED = {"ctx": "mydevice", "load": QUEUED, "threads": 1}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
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


def test_a_copy_to_the_host_is_judged_against_the_link(on_device):
    result = benchmark.run("T([4194304]).cpu()", passes="forward", runs=2, **on_device)
    peaks = {peak["limit"]: peak.get("gb_per_s") for peak in result.header["peaks"]}
    assert result.rows[0]["forward"]["bound"] in ("transfer", "overhead") and peaks["transfer"] < peaks["memory"] / 3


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
