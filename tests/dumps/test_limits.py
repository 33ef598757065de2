"""The work of a trace's calls, and their distance from the hardware's limit."""

import json

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from benchmark import parse
from benchmark.base.errors import UsageError
from tests.dumps.gpu import H100, Program, shapes

SQUARES = shapes([4096, 4096], [4096, 4096])
SQUARES_FLOPS = 2 * 4096**3


def forward_of(program, **options):
    return {row["op"]: row["forward"] for row in parse(program.text, **options).rows}


def product(gpu=H100, length=200, kernel=None, arguments=SQUARES):
    program = Program(gpu)
    program.call("mm", length, kernel=kernel, **arguments)
    return program


def test_a_product_is_bound_by_compute_and_a_sum_by_memory():
    program = product()
    program.call("add", 40, **shapes([4096, 4096], [4096], values=["1"]))
    rows = forward_of(program)
    assert (rows["mm"]["flops"], rows["mm"]["bytes_moved"], rows["mm"]["bound"]) == (
        SQUARES_FLOPS,
        6 * 4096**2,
        "compute",
    )
    assert rows["mm"]["gflop_per_s"] == pytest.approx(SQUARES_FLOPS / 200e3, rel=1e-4)
    assert rows["mm"]["limit_share"] == pytest.approx(SQUARES_FLOPS / 200e-6 / 989e12, rel=1e-4)
    moved = 2 * (2 * 4096**2 + 4096)
    assert (rows["add"]["bytes_moved"], rows["add"]["bound"]) == (moved, "memory")
    assert rows["add"]["limit_share"] == pytest.approx(moved / 40e-6 / 3350e9, rel=1e-4)


def test_calls_are_ranked_by_the_time_that_they_could_save_and_not_by_their_time():
    program = product(length=150)
    for _ in range(2):
        program.call("relu", 50, **shapes([1024, 4096]))
    first, second = parse(program.text).header["limits"]["calls"]
    assert (first["op"], first["calls"], first["shape"], second["op"]) == ("relu", 2, "[1024, 4096]", "mm")
    assert first["savable_us"] == pytest.approx(100 - 2 * 4 * 1024 * 4096 / 3350e3, abs=0.01)


@pytest.mark.parametrize(
    ("kernel", "length", "peak"), [("sgemm", 4000, 67), ("gemm_tf32", 4000, 494.5), ("x", 400, 494.5)]
)
def test_a_float32_product_is_held_to_the_peak_that_it_used(kernel, length, peak):
    program = product(length=length, kernel=kernel, arguments=shapes([4096, 4096], [4096, 4096], dtype="float"))
    assert forward_of(program)["mm"]["limit_share"] == pytest.approx(SQUARES_FLOPS / length / peak / 1e6, rel=1e-4)


@pytest.mark.parametrize("gpu", ["Some GPU", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "AMD Instinct MI300X"])
def test_an_unknown_gpu_or_a_partition_gets_rates_without_shares(gpu):
    result = parse(product(gpu).text)
    totals = result.rows[0]["forward"]
    assert (totals["flops"], totals["bound"], totals["limit_share"]) == (SQUARES_FLOPS, None, None)
    assert any(gpu in note and "--peaks" in note for note in result.header["notes"])


def test_the_gpu_is_found_when_its_properties_follow_the_events():
    trace = json.loads(product().text)
    assert parse(json.dumps(dict(reversed(trace.items())))).rows[0]["forward"]["bound"] == "compute"


def test_users_add_their_own_gpu(tmp_path):
    table = tmp_path / "peaks.toml"
    table.write_text('["some gpu"]\ngb_per_s = 1000\ntflop_per_s = {bf16 = 1000}\n')
    share = forward_of(product("Some GPU"), peaks=table)["mm"]["limit_share"]
    assert share == pytest.approx(SQUARES_FLOPS / 200e-6 / 1e15, rel=1e-4)
    table.write_text('["some gpu"]\ngb_per_s = "fast"\n')
    with pytest.raises(UsageError, match=r"peaks\.toml is no table of peaks.*gb_per_s"):
        parse(product().text, peaks=table)


def test_no_rate_is_given_where_it_would_be_wrong():
    program = Program()
    with program.label("mylib::fused", "cpu_op"):  # half of its time is in a kernel whose work is unknown
        program.call("mm", 200, **SQUARES)
        program.call("mylib::rest", 200)
    program.call("copy_", 900, kernel="Memcpy HtoD (Pinned -> Device)", **shapes([4096, 4096], [4096, 4096]))
    program.call("relu", 3, **shapes([4096, 1024]))  # from the cache, faster than memory
    rows = forward_of(program)
    assert "flops" not in rows["mylib::fused"]
    assert (rows["copy_"]["bound"], rows["copy_"]["limit_share"]) == ("transfer", None)
    assert (rows["relu"]["bound"], rows["relu"]["limit_share"]) == ("memory", None)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


CALLS = {
    "linear": lambda: functional.linear(leaf(4, 8, 16), leaf(32, 16)),
    "matmul": lambda: leaf(3, 8, 16) @ leaf(3, 16, 5),
    "conv2d": lambda: functional.conv2d(leaf(2, 4, 11, 9), leaf(6, 4, 3, 2), stride=2, padding=1, dilation=(2, 1)),
    "conv_transpose2d": lambda: functional.conv_transpose2d(leaf(2, 4, 5, 5), leaf(4, 6, 3, 3), stride=2),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("is_exported", [False, True])
def test_the_flops_of_a_real_profile_are_those_of_torchs_counter(name, is_exported, tmp_path):
    with FlopCounterMode(display=False) as forward:
        output = CALLS[name]()
    gradient = torch.ones_like(output)
    with FlopCounterMode(display=False) as backward:
        output.backward(gradient)
    with torch.profiler.profile(record_shapes=True) as profile:
        CALLS[name]().backward(gradient)
    if is_exported:
        profile.export_chrome_trace(str(tmp_path / "trace.json"))
    (row,) = parse(tmp_path / "trace.json" if is_exported else profile, op=name).rows
    assert (row["forward"]["flops"], row["backward"]["flops"]) == (
        forward.get_total_flops(),
        backward.get_total_flops(),
    )
    assert row["forward"]["limit_share"] is None


def test_kernels_that_overlap_promise_no_factor_for_the_step():
    program = product(length=1000)
    program.call("mm", 1000, stream=8, **SQUARES)
    findings = " ".join(parse(program.text).header["findings"])
    assert "kernels overlap" in findings
    assert "times as fast" not in findings


def test_a_cheap_operator_is_ranked_however_many_calls_cost_more():
    program = Program()
    for rows in range(1, 120):
        program.call("mm", 1000, **shapes([rows, 512], [512, 512]))
    program.call("relu", 1, **shapes([64, 64]))
    assert [call["op"] for call in parse(program.text, op="relu").header["limits"]["calls"]] == ["relu"]
