"""The kernels of CUDA graphs go to the operators that were captured."""

import pytest

from benchmark import parse
from benchmark.base.errors import UsageError
from tests.dumps.gpu import Program, shapes
from tests.dumps.traces import cells, cells_of

GEMM, RELU = "sm90_xmma_gemm_bf16", "vectorized_elementwise_kernel<4, clamp>"
REPLAY = (GEMM, 100), (RELU, 10), (GEMM, 300)


def capture(program=None, rows=32, named=False):
    program = program or Program()
    program.call("mul", 3)  # warming up
    with program.capture(), program.label("## Call CompiledFxGraph abc ##"):
        program.call("mm", 0, kernel=GEMM, named=named, **shapes([rows, 64], [64, 128]))
        program.call("relu", 0, kernel=RELU, named=named, **shapes([rows, 128]))
        program.call("bmm", 0, kernel=GEMM, named=named, **shapes([1, rows, 128], [1, 128, 8]))
    return program


def replays(count=2, kernels=REPLAY, program=None):
    program = program or Program()
    program.call("copy_", 4)
    for _ in range(count):
        program.replay(*kernels)
    return program


OWNED = {("mm", "forward"): (2, 200), ("relu", "forward"): (2, 20), ("bmm", "forward"): (2, 600)}
COPY = {("copy_", "forward"): (1, 4)}


@pytest.mark.parametrize("named", [False, True], ids=["cuda", "rocm"])
def test_each_replay_counts_as_calls_of_the_captured_operators(named):
    result = parse(replays().text, capture=capture(named=named).text)
    assert cells_of(result, "device_us") == OWNED | COPY
    product = next(row["forward"] for row in result.rows if row["op"] == "mm")
    assert (product["cpu_us"], product["flops"]) == (0, 2 * 2 * 32 * 64 * 128)
    assert result.header["notes"] == []


def test_a_capture_in_the_same_trace_needs_no_flag_and_has_lost_no_kernels():
    result = parse(replays(program=capture()).text)
    times = {op: time for (op, _), (_, time) in cells_of(result, "device_us").items() if time}
    assert times == {"mm": 200, "relu": 20, "bmm": 600, "mul": 3, "copy_": 4}
    assert result.header["notes"] == []


def test_without_a_capture_kernels_are_grouped_by_kind_and_a_note_says_how_to_record_one():
    result = parse(replays().text)
    kinds = {("(graph: matrix products)", "forward"): (4, 800), ("(graph: element-wise)", "forward"): (2, 20)}
    assert cells_of(result, "device_us") == kinds | COPY
    assert "--capture" in result.header["notes"][0]


def test_names_match_kernels_that_started_in_another_order():
    trace = replays(kernels=[REPLAY[1], REPLAY[0], REPLAY[2]]).text
    assert cells(trace, "device_us", capture=capture(named=True).text) == OWNED | COPY


@pytest.mark.parametrize("kernels", [[REPLAY[1], REPLAY[0], REPLAY[2]], REPLAY[:2]], ids=["reordered", "shorter"])
def test_without_names_a_capture_that_cannot_be_right_is_not_used(kernels):
    with pytest.warns(UserWarning, match="no capture that --capture gave fits"):
        result = parse(replays(kernels=kernels).text, capture=capture().text)
    assert {row["op"] for row in result.rows} == {"(graph: matrix products)", "(graph: element-wise)", "copy_"}


def test_captures_that_differ_only_in_their_shapes_give_operators_but_no_rates(tmp_path):
    for rows in (32, 64):
        capture(rows=rows).save(tmp_path / f"bs_{rows}.json")
    (tmp_path / "execution_details.json").write_text('[{"batch_size": 32}]')
    result = parse(replays().text, capture=tmp_path)
    assert cells_of(result, "device_us") == OWNED | COPY
    assert not any("flops" in row["forward"] for row in result.rows)
    assert "different shapes" in result.header["notes"][0]


def test_a_replays_calls_are_saved_as_cases(tmp_path):
    with pytest.warns(UserWarning, match="could not be saved"):
        parse(replays().text, capture=capture().text, save_cases=tmp_path / "cases.txt")
    assert "\n2 aten.relu.default(T([32, 128], bf16, grad=False))" in (tmp_path / "cases.txt").read_text()


def test_a_trace_without_a_capture_is_refused_as_one(tmp_path):
    with pytest.raises(UsageError, match=r"other\.json holds no capture of a CUDA graph"):
        parse(replays().text, capture=replays().save(tmp_path / "other.json"))
