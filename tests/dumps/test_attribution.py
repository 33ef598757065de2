import pytest

from benchmark import parse
from benchmark.base.errors import UsageError

from .traces import ENGINE, cells, event, launched, node, op, text_of

F, B = "forward", "backward"


def test_a_composite_owns_its_parts():
    chain = [op(name, at, 100 - 2 * at) for at, name in enumerate(["conv2d", "convolution", "_convolution", "mm"])]
    assert cells(chain) == {("conv2d", F): (1, 100)}


def test_an_operator_inside_itself_is_one_call():
    assert cells([op("mm", 0, 50), op("mm", 5, 40)]) == {("mm", F): (1, 50)}


def test_threads_and_processes_do_not_nest_in_each_other():
    events = [op("mm", 0, 50), op("add", 5, 10, tid=2), op("mul", 5, 10, pid=2)]
    assert cells(events) == {("mm", F): (1, 50), ("add", F): (1, 10), ("mul", F): (1, 10)}


def test_rounding_neither_frees_a_child_nor_swallows_a_sibling():
    events = [op("linear", 0, 10), op("addmm", 2, 9), op("relu", 20, 11), op("tanh", 30, 10)]
    assert cells(events) == {("linear", F): (1, 10), ("relu", F): (1, 11), ("tanh", F): (1, 10)}


@pytest.mark.parametrize("order", [1, -1])
def test_equal_intervals_go_to_the_earlier_id_or_else_the_public_name(order):
    numbered = [op("zeros", 0, 3, **{"External id": 1}), op("empty", 0, 3, **{"External id": 2})]
    assert cells(numbered[::order]) == {("zeros", F): (1, 3)}
    assert cells([op("linear", 0, 3), op("addmm", 0, 3)][::order]) == {("linear", F): (1, 3)}
    assert cells([op("conv2d", 0, 3), op("_convolution", 0, 3)][::order]) == {("conv2d", F): (1, 3)}


def test_times_too_large_for_a_double_keep_their_nanoseconds():
    events = [op("relu", 1, 0.1), op("tanh", 2, 0.1), op("clamp_min", 3, 0.05)]
    text = text_of(events, None)
    for place, stamp in ((1, "1712345678901234.001"), (2, "1712345678901234.102"), (3, "1712345678901234.011")):
        text = text.replace(f'"ts": {place},', f'"ts": {stamp},')
    assert cells(text) == {("relu", F): (1, 0.1), ("tanh", F): (1, 0.1)}


@pytest.mark.parametrize("category", ["user_annotation", "cpu_op", "Operator", ""])
def test_labels_steps_and_bookkeeping_are_no_operators(category):
    labels = ["ProfilerStep#3", "Optimizer.step#SGD.step", "forward", "data_loading", "[memory]", "## backward ##"]
    events = [event(name, at, 100 - 2 * at, category) for at, name in enumerate(labels)]
    events += [op("mm", 10, 5), event("wait_for_batch", 200, 50, category), event("f", 0, 99, "python_function")]
    assert cells(events) == {("mm", F): (1, 5)}


def test_compiled_regions_functions_and_custom_operators_have_their_own_rows():
    events = [
        event("TorchDynamo Cache Lookup", 0, 5),
        event("Torch-Compiled Region: 0/0", 10, 30),
        event("CompiledFunction", 11, 28, **{"Sequence number": 1}),
        event("mylib::swish", 50, 10, **{"Sequence number": 2}),
        event("Square", 70, 10, **{"Sequence number": 3}),
        op("mul", 71, 5),
        event("fast_kernel", 90, 4),
        node("SquareBackward", 100, 7, 3),
        node("GeneratedBackwardFor_mylib_swish_defaultBackward", 110, 8, 2),
        node("CompiledFunctionBackward", 120, 9, 1),
    ]
    assert cells(events) == {
        ("Torch-Compiled Region: 0/0", F): (1, 30),
        ("Torch-Compiled Region: 0/0", B): (1, 9),
        ("mylib::swish", F): (1, 10),
        ("mylib::swish", B): (1, 8),
        ("Square", F): (1, 10),
        ("Square", B): (1, 7),
        ("fast_kernel", F): (1, 4),
    }


@pytest.mark.parametrize("tid", [1, 2])
def test_operators_inside_a_node_are_one_backward_call(tid):
    events = [op("mm", 0, 10, 5), node("MmBackward0", 20, 30, 5, tid=tid)]
    events += [op("mm", 21, 10, tid=tid), op("mm", 35, 10, tid=tid)]
    assert cells(events) == {("mm", F): (1, 10), ("mm", B): (1, 30)}


def test_the_last_call_with_a_number_made_the_node():
    events = [op("to", 0, 1, 7), op("broadcast_tensors", 2, 1, 7), op("mse_loss", 4, 5, 7)]
    assert cells([*events, node("AnyBackward0", 20, 8, 7)])["mse_loss", B] == (1, 8)


def test_a_composites_nodes_make_one_call_for_each_backward_pass():
    events = [op("linear", 0, 20, 1), op("t", 1, 2, 1), op("addmm", 5, 10, 2)]
    for start in (100, 200):
        events += [node("AddmmBackward0", start, 30, 2), node("TBackward0", start + 40, 5, 1)]
    assert cells(events) == {("linear", F): (1, 20), ("linear", B): (2, 70)}


def test_the_engines_sum_belongs_to_the_node_but_its_own_time_and_accumulation_do_not():
    events = [op("add", 0, 5, 1), node(ENGINE + "AddBackward0", 10, 62, 1), node("AddBackward0", 11, 1, 1)]
    events += [op("sum", 20, 40), node(ENGINE + "torch::autograd::AccumulateGrad", 80, 12)]
    events += [node("torch::autograd::AccumulateGrad", 81, 10), op("add_", 82, 5)]
    assert cells(events) == {("add", F): (1, 5), ("add", B): (1, 41), ("(gradient accumulation)", B): (1, 10)}


def test_without_the_engines_wrapper_a_sum_between_nodes_is_backward():
    events = [op("relu", 0, 5, 1), op("add", 6, 2, 2), node("AddBackward0", 10, 1, 2), op("sum", 12, 4)]
    events += [node("ReluBackward0", 20, 3, 1), op("add_", 30, 6)]
    found = cells([item | {"cat": "Operator"} for item in events])
    assert (found["add", B], found["add_", F]) == ((1, 5), (1, 6))
    assert ("sum", F) not in found


def test_threads_that_share_a_number_keep_their_own_nodes():
    events = [op("tanh", 0, 5, 3), op("exp", 10, 5, 3, tid=2), op("sin", 20, 5, 3, pid=2)]
    found = cells([*events, node("TanhBackward0", 30, 7, 3, tid=9), node("ExpBackward0", 40, 8, 3, tid=9)])
    assert (found["tanh", B], found["exp", B]) == ((1, 7), (1, 8))


def test_nodes_without_a_number_go_by_the_alias_map():
    events = [op("conv2d", 0, 5), node("ConvolutionBackward0", 10, 7), node("NativeLayerNormBackward0", 20, 8)]
    assert cells(events) == {("conv2d", F): (1, 5), ("conv2d", B): (1, 7), ("layer_norm", B): (1, 8)}


def test_a_composites_nodes_make_one_call_without_numbers_too():
    events = [op("linear", 0, 5), node("AddmmBackward", 10, 7), node("TBackward", 20, 1)]
    assert cells(events) == {("linear", F): (1, 5), ("linear", B): (1, 8)}


def test_kernels_go_to_the_operator_that_launched_them():
    events = [op("linear", 0, 10, 1), op("addmm", 1, 8, 1), op("relu", 11, 5), node("AddmmBackward0", 20, 5, 1, tid=2)]
    events += launched("gemm", 2, 12, 3, 1) + launched("gemm", 21, 90, 4, 2, tid=2, cat="cuda_driver")
    events += [*launched("replayed", 50, 95, 5, 3), event("step", 0, 100, "gpu_user_annotation", pid=0, tid=7)]
    assert cells(events, "device_us") == {
        ("linear", F): (1, 3),
        ("linear", B): (1, 4),
        ("relu", F): (1, 0),
        ("(unattributed)", F): (1, 5),
    }
    result = parse(text_of(events))
    assert result.header["totals"] == {"cpu_us": 20, "device_us": 12}
    assert [row["device_share"] for row in result.rows] == [7 / 12, 0, 5 / 12]
    assert cells(events, "device_us", by="kernel")["linear", "gemm", B] == (1, 4)


def test_a_kernel_whose_launch_is_missing_goes_by_its_external_id():
    events = [op("mm", 0, 10, **{"External id": 4}), event("gemm", 20, 3, "Kernel", pid=0, **{"external id": 4})]
    assert cells(events, "device_us") == {("mm", F): (1, 3)}


def test_kernels_without_operators_are_said_to_be_so():
    result = parse(text_of(launched("gemm", 0, 5, 3, 1)))
    assert result.header["totals"] == {"cpu_us": None, "device_us": 3}
    assert "1 kernel and no operators" in result.header["warnings"][0]


def test_the_old_profilers_nested_device_spans_count_once():
    events = []
    for number, (name, start, length) in enumerate([("linear", 0, 10), ("addmm", 2, 6)]):
        host = {"name": f"aten::{name}", "tid": 1, "pid": "CPU functions", "ts": start, "args": {}}
        device = host | {"tid": 0, "pid": "CUDA functions", "ts": start + 100}
        arrow = {"id": number, "cat": "cpu_to_cuda"}
        events += [host | {"ph": "X", "dur": length}, host | arrow | {"ph": "s"}]
        events += [device | arrow | {"ph": "f"}, device | {"ph": "X", "dur": 3 * length}]
    assert cells(events, "device_us") == {("linear", F): (1, 30)}


def test_by_shape_gives_backward_the_shapes_of_its_forward_call():
    events = [op("relu", 0, 1, 1, **{"Input Dims": [[4, 2]]}), op("relu", 2, 2, 2, **{"Input Dims": [[8], []]})]
    events += [node("ReluBackward0", 10, 5, 2, **{"Input Dims": [[99]]})]
    assert cells(events, by="shape") == {
        ("relu", "[4, 2]", F): (1, 1),
        ("relu", "[8]", F): (1, 2),
        ("relu", "[8]", B): (1, 5),
    }
    with pytest.raises(UsageError, match="record_shapes=True"):
        cells([op("relu", 0, 1)], by="shape")


def test_by_kernel_on_a_cpu_gives_the_own_time_of_what_ran_inside():
    events = [op("linear", 0, 20), op("t", 1, 3), op("addmm", 5, 14), op("copy_", 6, 4)]
    own = {key[1]: time for key, (_, time) in cells(events, by="kernel").items()}
    assert own == {"aten::linear": 3, "aten::t": 3, "aten::addmm": 10, "aten::copy_": 4}


def test_op_matches_whole_names_and_says_when_nothing_does():
    events = [op("relu", 0, 1), op("leaky_relu", 2, 9), op("relu_", 20, 0), op("clamp", 30, 2)]
    assert cells(events, op="relu") == {("relu", F): (1, 1)}
    assert cells(events, op="relu_") == {("relu_", F): (1, 0)}
    assert set(cells(events, op=["clip", "*_relu"])) == {("clamp", F), ("leaky_relu", F)}
    assert "'gelu'" in parse(text_of(events), op="relu,gelu").header["warnings"][0]
    with pytest.raises(UsageError, match=r"no outermost operator matches 'rellu'; did you mean relu"):
        cells(events, op="rellu")


def test_an_alias_renames_a_row_with_its_backward_and_makes_a_label_an_operator():
    events = [event("mylib::fast", 0, 5, **{"Sequence number": 1}), node("FastBackward", 10, 3, 1), op("gelu", 20, 1)]
    events += [event("block", 30, 10, "user_annotation"), op("mm", 31, 5)]
    found = cells(events, alias=["mylib::fast=gelu", "block=attention"])
    assert found == {("gelu", F): (2, 6), ("gelu", B): (1, 3), ("attention", F): (1, 10)}
    with pytest.raises(UsageError, match="NAME=OP"):
        cells(events, alias="gelu")
