"""What real traces hold beside their operators and kernels, and the traces of other tools."""

import json

import pytest
import torch

from benchmark import parse
from tests.dumps.traces import ENGINE, cells, cells_of, event, launched, node, op, text_of


def test_kernels_that_an_earlier_step_launched_are_left_out_with_a_note():
    earlier = [event("gemm", 1, 300, "kernel", pid=0, tid=7, correlation=40)]
    result = parse(text_of([*earlier, op("mm", 10, 20), *launched("gemm", 15, 301, 300, 50)]))
    assert cells_of(result, "device_us") == {("mm", "forward"): (1, 300)}
    assert result.header["timeline"][0]["span_us"] == 300
    assert "1 kernel (300 µs) launched earlier" in result.header["notes"][0]


def test_the_profilers_own_work_is_not_an_operators():
    own = event("Activity Buffer Request", 12, 2000, "overhead", pid=-1, tid=0)
    loading = event("Lazy Function Loading", 2020, 50, "overhead", pid=-1, tid=0)
    launch = event("cudaLaunchKernel", 10, 2080, "cuda_runtime", correlation=1)
    result = parse(text_of([op("linear", 0, 2100), op("sort", 0, 3000, tid=2), launch, own, loading]))
    assert cells_of(result) == {("linear", "forward"): (1, 100), ("sort", "forward"): (1, 3000)}
    assert any("2.00 ms inside operators" in note for note in result.header["notes"])


def test_the_engines_own_time_is_named_with_the_call_that_took_it():
    backward = [node(f"{ENGINE}ReluBackward0", 100, 1000, 1), node("ReluBackward0", 102, 10, 1)]
    trace = [op("relu", 0, 10, 1), *backward, event("hipFree", 115, 980, "cuda_runtime", correlation=5)]
    (note,) = parse(text_of(trace)).header["notes"]
    assert "990 µs" in note
    assert "980 µs of it in hipFree" in note


def test_events_that_are_not_understood_are_always_reported():
    with pytest.warns(UserWarning, match="1 event of the category 'tpu_task'.*900 µs"):
        parse(text_of([op("mm", 0, 100), event("MatMul", 5, 900, "tpu_task", pid=3)]))
    notes = parse(text_of([op("mm", 0, 100), event("Marker", 5, 1, None, pid=3)])).header["notes"]
    assert "1 event of the process '3'" in notes[0]


def arrow(phase, category, number, time, pid, tid):
    return {"ph": phase, "cat": category, "name": "flow", "id": number, "pid": pid, "tid": tid, "ts": time}


def test_an_ascend_trace_has_its_device_time_and_shapes():
    trace = [{"ph": "M", "name": "process_name", "pid": 9, "args": {"name": "Ascend Hardware"}}]
    for number, (dims, length) in enumerate([("8,16;\r\n16,4", 100), ("64,16;\r\n16,4", 700)], 1):
        trace += [
            op("mm", 100 * number, 20, **{"Input Dims": dims, "Input type": "float;\r\nfloat"}),
            event("MatMulV2", 1000 * number, length, None, pid=9, tid=2),
            arrow("s", "async_npu", number, 100 * number, 1, 1),
            arrow("f", "async_npu", number, 1000 * number, 9, 2),
        ]
    trace.append(event("EVENT_WAIT", 3000, 5000, None, pid=9, tid=2))
    assert cells(trace, "device_us", by="shape") == {
        ("mm", "[8, 16], [16, 4]", "forward"): (1, 100),
        ("mm", "[64, 16], [16, 4]", "forward"): (1, 700),
    }


def test_a_kernel_without_ids_follows_kinetos_arrow_to_its_operator():
    trace = [op("mm", 0, 40, **{"External id": 1}), op("relu", 50, 40, **{"External id": 2})]
    for number, start in ((2, 300), (1, 400)):
        trace += [event("k", start, 10 * number, "kernel", pid=0, tid=47), arrow("f", "ac2g", number, start, 0, 47)]
    assert cells(trace, "device_us") == {("mm", "forward"): (1, 10), ("relu", "forward"): (1, 20)}


def test_onnx_runtimes_nodes_are_named_after_their_operators():
    trace = [event("model_run", 0, 100, "Session"), event("mm0_fence_before", 1, 0, "Node", op_name="MatMul")]
    trace += [event(f"mm{n}_kernel_time", 2 + 30 * n, 20, "Node", op_name="MatMul") for n in range(2)]
    assert cells(json.dumps(trace)) == {("MatMul", "forward"): (2, 40)}


def test_sizes_in_a_text_tables_names_do_not_hide_an_operator():
    table = """Name  Self CPU  CPU total  Self XPU  XPU total  # of Calls
    gemm_kernel  0.000us  0.000us  9.000ms  9.000ms  10
    onednn_addmm(64, 32, 16)  600.000us  600.000us  9.000ms  9.000ms  10
    """
    assert cells(table, "device_us") == {("onednn_addmm", "forward"): (10, 9000)}


def saved_cases(source, tmp_path):
    parse(source, save_cases=tmp_path / "cases.txt")
    return [line for line in (tmp_path / "cases.txt").read_text().splitlines() if line[:1].isdigit()]


def test_the_products_of_a_compiled_backward_are_saved(tmp_path):
    def product(start, rows):
        return op("mm", start, 50, **{"Input Dims": [[rows, 4], [4, 2]], "Input type": ["float"] * 2})

    trace = [node("CompiledFunctionBackward", 0, 200, 1), product(10, 8), product(100, 16), product(300, 32)]
    assert len(saved_cases(text_of(trace), tmp_path)) == 3


@pytest.mark.parametrize("rows", [8, 6])
@pytest.mark.parametrize("wanted", [(True, True, True), (False, True, True), (True, False, False)])
@pytest.mark.parametrize("name", ["linear", "conv1d"])
def test_a_saved_case_has_only_the_gradients_that_the_trace_computed(name, wanted, rows, tmp_path):
    sizes = [[rows, 4], [6, 4], [6]] if name == "linear" else [[rows, 4, 5], [6, 4, 1], [6]]
    tensors = [torch.randn(size, requires_grad=needs) for size, needs in zip(sizes, wanted, strict=True)]
    with torch.profiler.profile(record_shapes=True) as profile:
        getattr(torch.nn.functional, name)(*tensors).relu().sum().backward()
    (case,) = [line for line in saved_cases(profile, tmp_path) if f"aten.{name}." in line]
    assert ["grad=False" not in tensor for tensor in case.split("T(")[1:]] == list(wanted)
