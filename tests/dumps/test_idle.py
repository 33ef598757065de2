"""Where a GPU's elapsed time went."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmark import parse
from benchmark.dumps.intervals import Intervals
from tests.dumps.gpu import LATENCY, Program
from tests.dumps.traces import event, launched, op, text_of

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def device_of(program):
    (device,) = parse(program.text).header["timeline"]
    return device


def causes(times):
    return {cause: idle for cause, idle in times["idle_us_by_cause"].items() if idle}


def test_a_slow_host_is_launch_bound_and_the_result_says_so_first():
    program = Program()
    for _ in range(11):
        program.call("relu", 2, host_us=20)
    result = parse(program.text)
    (device,) = result.header["timeline"]
    assert (device["device"], device["span_us"], device["busy_us"], device["idle_us"]) == (0, 202, 22, 180)
    assert causes(device) == {"launch": 180}
    assert device["culprits"] == [{"cause": "launch", "op": "relu", "line": None, "idle_us": 180}]
    opening = " ".join(str(result).split())[:420]
    assert opening.startswith("Device 0 (NVIDIA H100 80GB HBM3) is idle for 89.1% of the 202 µs")
    assert "cannot launch kernels fast enough" in opening
    assert "save at most 180 µs, and make it up to 9.2 times as fast" in opening
    assert "CUDA graph" in opening


def test_the_gaps_after_a_wait_are_blamed_on_it_until_the_lost_lead_is_used_up():
    program = Program()
    program.call("mm", 105)
    with program.label("train.py(7): log_loss", "python_function"):
        program.item()  # blocked for 100 µs while the kernel runs, and for 4 more
    for _ in range(20):
        program.call("relu", 2, host_us=20)
    device = device_of(program)
    assert causes(device) == {"sync": 104, "launch": 4 + LATENCY + 19 * 18 - 104}
    assert {"cause": "sync", "op": "item", "line": "train.py(7): log_loss", "idle_us": 104} in device["culprits"]


def test_a_wait_with_nothing_to_wait_for_is_blamed_only_for_itself():
    program = Program()
    for _ in range(10):
        program.call("relu", 2, host_us=40)
        program.item()
    assert causes(device_of(program)) == {"sync": 9 * 4, "launch": 9 * 38}


@pytest.mark.parametrize(
    ("label", "category", "cause", "op_name", "line"),
    [
        (LOADER, "user_annotation", "data_loading", LOADER, None),
        ("torch/utils/data/dataloader.py(728): __next__", "python_function", "data_loading", None, None),
        ("train.py(31): augment", "python_function", "python", None, "train.py(31): augment"),
        ("logging", "user_annotation", "python", "logging", None),
        ("aten::sort", "cpu_op", "python", "sort", None),
        ("Activity Buffer Request", "overhead", "profiler", None, None),
    ],
)
def test_a_stall_is_named_by_what_the_host_did(label, category, cause, op_name, line):
    program = Program()
    program.call("mm", 5)
    program.pause(5000, label, category)
    program.call("mm", 5)
    device = device_of(program)
    assert causes(device) == {cause: 5000, "launch": LATENCY}
    assert device["gaps"] == [{"start_us": 5, "idle_us": 5005, "cause": cause, "op": op_name, "line": line}]


def test_the_line_is_the_innermost_one_outside_torch_and_python():
    program = Program()
    program.call("mm", 5)
    frames = "main.py(1): main", "train.py(31): augment", "torch/nn/functional.py(9): pad", "copy.py(3): deepcopy"
    program.events += [
        event(name, 10 + depth, 5000 - 2 * depth, "python_function") for depth, name in enumerate(frames)
    ]
    program.pause(5000)
    program.call("mm", 5)
    assert device_of(program)["culprits"][0]["line"] == "train.py(31): augment"


def test_loading_that_the_queue_hides_costs_nothing():
    program = Program()
    program.call("mm", 9000)
    program.pause(5000, LOADER)
    program.call("mm", 1000)
    assert device_of(program)["idle_us"] == 0
    assert "Its kernels limit the step" in str(parse(program.text))


def test_a_thread_that_prefetches_is_not_blamed_for_anothers_launches():
    program = Program()
    for _ in range(11):
        program.call("relu", 2, host_us=20)
    program.events += [event(LOADER, 0, 300, "user_annotation", tid=2), *launched("copy", 1, 6, 1, 5000, tid=2)]
    assert causes(device_of(program)) == {"launch": 180}


def test_a_gap_before_a_kernel_that_was_already_launched_is_the_devices_own():
    trace = [op("mm", 0, 20), *launched("first", 1, 30, 10, 1), *launched("second", 5, 47, 10, 2)]
    assert causes(parse(text_of(trace)).header["timeline"][0]) == {"queued": 7}


def test_kernels_without_launches_have_no_known_cause():
    trace = [event("gemm", start, 10, "kernel", pid=0, correlation=start + 1) for start in (0, 100)]
    with pytest.warns(UserWarning, match="no operators"):
        result = parse(text_of(trace))
    assert causes(result.header["timeline"][0]) == {"unknown": 90}
    assert "lacks the launches" in " ".join(result.header["findings"])


def test_only_communication_with_nothing_beside_it_is_exposed():
    program = Program()
    program.call("mm", 400)
    program.call("c10d::allreduce_", 1000, kernel="ncclDevKernel_AllReduce_Sum", stream=9)
    result = parse(program.text)
    (device,) = result.header["timeline"]
    assert (device["busy_us"], device["idle_us"], device["exposed_communication_us"]) == (1010, 0, 610)
    assert "Communication limits the step" in " ".join(result.header["findings"])


def test_each_device_has_its_own_entry():
    program = Program()
    program.call("mm", 100)
    program.device = 1
    program.call("mm", 300, stream=8)
    timeline = parse(program.text).header["timeline"]
    assert [(entry["device"], entry["busy_us"], entry["idle_us"]) for entry in timeline] == [(0, 100, 0), (1, 300, 0)]


def training(steps, loading_us=0, marked=True):
    program = Program()
    for number in range(steps):
        with program.label(f"ProfilerStep#{number}" if marked else "anything"):
            program.pause(loading_us, LOADER)
            program.call("mm", 5)
            with program.label("Optimizer.step#SGD.step"):
                program.call("add_", 5)
    return program


@pytest.mark.parametrize(("marked", "marked_by"), [(True, "ProfilerStep"), (False, "Optimizer.step")])
def test_each_step_has_its_breakdown_with_the_loading_of_its_batch(marked, marked_by):
    header = parse(training(3, 1000, marked).text).header
    assert header["steps"] == {"marked_by": marked_by, "elapsed_us": [1020] * 3}
    assert [causes(step) for step in header["timeline"][0]["steps"]] == [{"data_loading": 1000, "launch": 10}] * 3


def test_a_stall_before_the_first_kernel_is_found_through_the_step():
    findings = " ".join(parse(training(1, 50_000).text).header["findings"])
    assert "of the 50.0 ms of 1 step" in findings
    assert "the host is loading data" in findings


def test_a_first_kernel_that_had_to_wait_shows_that_the_device_was_not_idle_before_it():
    program = Program()
    program.free_at[7] = 20_000  # with kernels that the trace lacks
    with program.label("ProfilerStep#1"):
        program.pause(5000)
        program.call("mm", 1000)
    assert device_of(program)["steps"][0]["idle_us"] == 0


def test_the_optimizers_operators_have_their_phase_but_its_closure_does_not():
    program = Program()
    with program.label("Optimizer.step#Adam.step"):
        program.call("add", 5)
        program.events.append(event("AddBackward0", program.now, 5))
        program.pause(10)
        program.call("add", 7)
    rows = {(row["op"], row["phase"]): row["forward"]["device_us"] for row in parse(program.text).rows}
    assert rows == {("add", None): 5, ("add", "optimizer"): 7}


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 8)), max_size=8)


@given(SPANS, SPANS)
def test_sets_of_time_agree_with_sets_of_moments(first, second):
    def both(spans):
        starts, lengths = np.array(spans, np.int64).reshape(-1, 2).T
        return Intervals.covering(starts, starts + lengths), {t for start, n in spans for t in range(start, start + n)}

    def moments(intervals):
        return [moment for start, end in zip(*intervals, strict=True) for moment in range(start, end)]

    (a, a_moments), (b, b_moments) = both(first), both(second)
    assert moments(a.intersection(b)) == sorted(a_moments & b_moments)
    assert moments(a.without(b)) == sorted(a_moments - b_moments)
    assert a.total_before(np.arange(50)).tolist() == [sum(t < end for t in a_moments) for end in range(50)]


def test_a_long_wait_for_nothing_that_the_trace_shows_promises_no_gain():
    program = Program()
    program.call("mm", 100)
    program.free_at[7] = 400_000
    program.call("mm", 100)
    findings = " ".join(parse(program.text).header["findings"])
    assert "one gap of 400 ms in which a kernel waits for its turn" in findings
    assert "could save" not in findings


def test_a_stall_without_a_label_or_a_stack_is_placed_before_the_next_operator():
    program = Program()
    program.call("mm", 5)
    program.pause(5000)
    program.call("relu", 5)
    assert "above all before relu" in " ".join(parse(program.text).header["findings"])


def test_a_slow_allocation_is_named_as_one():
    program = Program()
    program.call("mm", 5)
    with program.label("aten::empty", "cpu_op"):
        program.pause(5000, "cudaMalloc", "cuda_runtime")
        program.pause(1)
    program.call("mm", 5)
    assert "allocating memory from the driver, above all at cudaMalloc" in " ".join(
        parse(program.text).header["findings"]
    )
