import json

import pytest

from benchmark.base.errors import UsageError
from benchmark.results import exports

MARKDOWN = """\
1. MXNet - v1.6.0

| Operator | Inputs | Max Mem Usage (Storage) (Bytes) | Avg Forward Time (ms) | Avg. Backward Time (ms) |
| :---: | :---: | :---: | :---: | :---: |
| sum | {'data': (8, 4), 'axis': (0,), 'p': 1.0} | 2.5 | 0.25 | 0.5 |
| take | {'a': <NDArray 5x5 @gpu(0)>} | --- | 1.5 | --- |
| flatten | {'data': (8, 4)} | 4.0 | --- | --- |
"""


def times(result, key="wall_us"):
    return {row["case"]: row["forward"] and row["forward"][key] for row in result.rows}


def test_opperf_markdown_is_in_milliseconds_and_kilobytes(read):
    result = read(MARKDOWN)
    first, second, third = result.rows
    assert first["forward"] == {"wall_us": None, "op_us": 250, "peak_bytes": 2500}
    assert (first["backward"]["op_us"], second["backward"], third["status"]) == (500, None, "skipped")
    assert result.header["timer"] == "mxnet profiler"
    assert list(result.environments.values()) == [{"mxnet": "1.6.0"}]
    assert "sum(axis=[0], data=[8, 4], p=1)" in exports.render(result._to_result(), "text")


def test_opperf_inputs_match_by_value_across_formats_and_devices(read):
    document = {
        "sum": [{"inputs": {"p": 1, "axis": [0], "data": [8, 4]}, "avg_time_forward_sum": 0.25}],
        "take": [{"inputs": {"a": "<NDArray 5x5 @cpu(0)>"}, "avg_time_forward_take": 1.5}],
        "flatten": [{"inputs": {"data": [8, 4]}, "max_storage_mem_alloc_gpu/1": 4.0}],
    }
    assert times(read(document), "op_us") == times(read(MARKDOWN), "op_us")
    assert {row["device"] for row in read(document).rows} == {"cuda:1"}


def test_opperf_python_timer_and_repeated_cases(read):
    result = read([{"add": [{"inputs": {}, "avg_time_add": time, "p50_time_add": 9} for time in (2, 3)]}])
    assert times(result) == {"add()": 2000, "add() #2": 3000}
    assert result.header["timer"] == "mxnet python"


def test_opperf_markdown_cut_short_is_refused(read):
    with pytest.raises(UsageError, match="line 8 has 2 cells"):
        read(MARKDOWN + "| sin | {'data'")


def run(name, time, **more):
    return {"name": name, "iterations": 10, "real_time": time, "cpu_time": 99, "time_unit": "ms"} | more


@pytest.mark.parametrize("marked", [False, True])
def test_google_repetitions_are_samples_and_their_statistics_are_not_cases(read, marked):
    runs = [run("BM_a/8", time) for time in (1, 2, 9)]
    runs += [
        run(f"BM_a/8_{name}", 4, **({"run_type": "aggregate", "aggregate_name": name} if marked else {}))
        for name in ("mean", "median", "stddev", "max")
    ]
    runs += [run("BM_mean", 5, time_unit="ns"), {"name": "BM_a_BigO", "big_o": "N"}, {"name": "BM_a_RMS", "rms": 0.1}]
    result = read({"context": {"num_cpus": 4}, "benchmarks": runs})
    assert times(result) == {"BM_a/8": 2000, "BM_mean": 0.005}
    assert [row["forward"].get("samples_us") for row in result.rows] == [[1000, 2000, 9000], None]
    assert list(result.environments.values()) == [{"cores": 4}]


def test_google_failures_and_json_after_other_output(read):
    runs = [run("a", 0, error_occurred=True, error_message="no file"), run("b", 0, skipped=True, skip_message="no GPU")]
    result = read("Running ./bench\n" + json.dumps({"context": {}, "benchmarks": runs}, indent=1) + "\ndone\n")
    assert [(row["status"], row["reason"], row["forward"]) for row in result.rows] == [
        ("error", "no file", None),
        ("skipped", "no GPU", None),
    ]


CONSOLE = """\
Run on (8 X 2400.5 MHz CPU s)
Load Average: 0.1, 0.2, 0.3
-----------------------------------------------------------------
Benchmark                   Time             CPU   Iterations UserCounters...
-----------------------------------------------------------------
\x1b[32mBM_f<int, 3>/16 \x1b[m         0.250 ns        0.240 ns   1000000000 bytes_per_second=1.5Gi/s
BM_g/repeats:3_mean         12.0 ms         11.0 ms            3
BM_g/repeats:3_median       10.0 ms         11.0 ms            3
BM_g/repeats:3_stddev        1.0 ms          1.0 ms            3
BM_g/repeats:3_cv           8.33 %          9.00 %             3
BM_h/real_time          1.2e+03 us          3 us            7 a label
BM_h_BigO                   0.50 N          0.50 N
BM_i                 ERROR OCCURRED: 'it broke'
"""


@pytest.mark.parametrize("prefix", ["", "2025-01-02T03:04:05.678Z ", "1: "])
def test_google_console_text(read, prefix):
    result = read("".join(prefix + line for line in CONSOLE.splitlines(keepends=True)))
    assert times(result) == {"BM_f<int, 3>/16": 0.00025, "BM_g": 10000, "BM_h/real_time": 1200, "BM_i": None}
    assert result.rows[-1]["reason"] == "it broke"


def test_google_console_text_of_old_releases_and_without_a_heading(read):
    assert times(read("Benchmark  Time(ns)  CPU(ns) Iterations\nBM_a/8   1500   1400   400\n")) == {"BM_a/8": 1.5}
    assert times(read("BM_a/8   1500 ns  1400 ns  400\n")) == {"BM_a/8": 1.5}
    with pytest.raises(UsageError, match="line 14 is cut short"):
        read(CONSOLE + "BM_j   15 ns  1")


def test_pytest_benchmark_gives_medians_and_no_samples(read):
    stats = {"median": 2e-6, "mean": 3e-6, "data": [1e-6, 2e-6, 6e-6]}
    result = read(
        {
            "machine_info": {"node": "private", "python_version": "3.12.1", "cpu": {"brand_raw": "A CPU", "count": 4}},
            "benchmarks": [{"name": "test_a[1]", "fullname": "tests\\a.py::test_a[1]", "stats": stats}],
        }
    )
    (row,) = result.rows
    assert (row["case"], row["op"]) == ("tests/a.py::test_a[1]", "test_a")
    assert row["forward"] == {"wall_us": 2, "op_us": None, "peak_bytes": None}
    assert list(result.environments.values()) == [{"cpu": "A CPU", "cores": 4, "python": "3.12.1"}]
