import json

import pytest
import torch

import benchmark
from benchmark import T
from benchmark.commands.shared.objects import name_in_torch
from benchmark.nd_operations.misc_operators import run_misc_operators_benchmarks
from benchmark.rules.user_rules import USER_RULES
from benchmark.utils.benchmark_utils import run_op_benchmarks, run_performance_test
from benchmark.utils.common_utils import merge_map_list, save_to_file
from benchmark.worker.signatures import bind

BRIEF = {"ctx": "cpu", "warmup": 1, "runs": 2}
SIXTEEN = """reset_arrays multi_all_finite multi_sum_sq add_n upsampling custom_add_one squeeze all_finite clip
multi_lars sequence_reverse sequence_last sequence_mask cast_storage cumsum fill_element_0index""".split()  # noqa: SIM905


@pytest.mark.slow
@pytest.mark.usefixtures("every_sample_kept")
def test_a_category_gives_opperfs_shape():
    found = run_misc_operators_benchmarks(profiler="native", int64_tensor="off", preset="quick", **BRIEF)
    assert sorted(found) == sorted(SIXTEEN)
    assert all(rows[0][f"avg_time_forward_{op}"] > 0 for op, rows in found.items())
    assert set(found["clip"][0]) == {
        "inputs",
        "avg_time_forward_clip",
        "avg_time_backward_clip",
        "max_storage_mem_alloc_cpu/0",
    }
    assert "avg_time_backward_all_finite" not in found["all_finite"][0]


@pytest.mark.usefixtures("every_sample_kept")
def test_the_python_profiler_gives_percentiles():
    (row,) = run_op_benchmarks({"neg": {}}, profiler="python", preset="quick", **BRIEF)["neg"]
    assert row["p50_time_neg"] <= row["p90_time_neg"] <= row["p99_time_neg"]
    assert row["avg_time_neg"] > 0


def test_shapes_specs_and_real_tensors_as_inputs(tmp_path):
    inputs = [{"input": (100, 10), "other": (100, 10)}, {"input": torch.ones(50, 10).t(), "other": T([50]), "alpha": 2}]
    (found,) = run_performance_test(torch.add, inputs=inputs, run_backward=True, **BRIEF)
    assert [row["inputs"] for row in found["add"]] == inputs
    assert found["add"][0]["max_storage_mem_alloc_cpu/0"] == 4
    assert all(row["avg_time_backward_add"] > 0 for row in found["add"])
    for name in ("json", "md", "csv"):
        save_to_file(merge_map_list([found, found]), tmp_path / name, name)
    assert len(json.loads((tmp_path / "json").read_text())["add"]) == 4
    assert "Avg Forward Time (ms)" in (tmp_path / "md").read_text()


def test_a_lambda_gets_the_very_values_and_a_module_its_gradients():
    inputs = [{"x": torch.tensor([3, 1])}]
    (found,) = run_performance_test(lambda x: torch.ones(int(x[0]) * 250), inputs, run_backward=False, **BRIEF)
    assert found["lambda"][0]["max_storage_mem_alloc_cpu/0"] == 3
    (found,) = run_performance_test(torch.nn.Linear(100, 100), [{"input": (1, 100)}], **BRIEF)
    assert found["Linear"][0]["max_storage_mem_alloc_cpu/0"] > 40  # the weight's gradient


@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        (torch.sum, {"input": (2, 3), "dim": (0, 1)}, ([T([2, 3])], {"dim": (0, 1)})),
        (torch.add, {"lhs": (2,), "rhs": 3}, ([T([2]), 3], {})),
        (torch.cat, {"tensors": [(2,), (3,)], "dim": 0}, ([[T([2]), T([3])]], {"dim": 0})),
        (torch.nn.functional.pad, {"input": (2, 2), "pad": (1, 1)}, ([T([2, 2])], {"pad": (1, 1)})),
        (torch.linalg.vector_norm, {"x": (2, 2), "dim": (0, 1)}, ([T([2, 2])], {"dim": (0, 1)})),
        (
            torch.nn.functional.max_pool2d,
            {"input": (1, 4, 4), "kernel_size": (2, 2)},
            ([T([1, 4, 4])], {"kernel_size": (2, 2)}),
        ),
        (lambda *xs: 0, {"args": [(2,), (2,)]}, ([T([2]), T([2])], {})),
    ],
)
def test_a_tuple_is_a_shape_only_for_a_tensor(function, given, expected):
    assert bind(function, "f", given) == expected


def test_several_shapes_where_one_is_expected_are_an_error():
    with pytest.raises(ValueError, match="one tensor"):
        bind(torch.relu, "relu", {"input": [[1024, 1024], [10000, 10]]})


def test_torchs_functions_go_by_their_names():
    functions = (torch.linalg.svd, torch.Tensor.add_, torch.ops.aten.add.Tensor, torch.special.log_ndtr, len)
    names = ["torch.linalg.svd", "torch.Tensor.add_", "aten.add.Tensor", "torch.special.log_ndtr", None]
    assert list(map(name_in_torch, functions)) == names


def test_a_registered_lambda_runs_and_the_callers_threads_are_left_alone():
    threads = torch.get_num_threads()
    benchmark.register("halved", lambda x, y: (x + y) / 2)
    try:
        frame = benchmark.run(op="halved", preset="quick", threads=[1, 2], **BRIEF).to_frame()
    finally:
        USER_RULES.clear()
    assert frame[["case", "threads", "status"]].values.tolist() == [
        ["halved(T([64, 64]), T([64, 64]))", n, "ok"] for n in (1, 2)
    ]
    assert torch.get_num_threads() == threads
