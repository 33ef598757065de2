import pytest

from benchmark.base.errors import UsageError

CSV = """Benchmarking Framework,Benchmarking Module Name,Case Name,tag,run_backward,Execution Time,Peak Memory (KB)
PyTorch,batch_norm,"batch_norm_dims(3,4)_cuda",short,False,2.500000,1.5
PyTorch,batch_norm,"batch_norm_dims(3,4)_cuda_bwdall_BACKWARD",short,True,1040.000000,0.0
PyTorch,batch_norm,"batch_norm_dims(3,4)_cuda_bwd1_BACKWARD",short,True,30.000000,0.0
"""
NAME = "batch_norm_dims(3,4)_cuda"
TESTS = [(NAME, "Forward", 2.5, 1.5), (f"{NAME}_bwdall", "Backward", 1040, 0), (f"{NAME}_bwd1", "Backward", 30, 0)]
INPUTS = "dims: (3, 4), device: cuda"
CONSOLE = "# Tag : short\n\n" + "".join(
    f"# Benchmarking PyTorch: batch_norm\n# Mode: Eager\n# Name: {name}\n# Input: {INPUTS}\n"
    f"{run} Execution Time (us) : {time:.3f}\nPeak Memory (KB) : {peak}\nMemory Bandwidth (GB/s) : 7.00\n\n"
    for name, run, time, peak in TESTS
)
JSON = [
    {"test_name": name, "input_config": INPUTS, "runtime": "Eager", "run": run, "latency": time, "latency unit": "us"}
    | {"peak memory": peak, "memory unit": "KB", "mode": "nearest"}
    for name, run, time, peak in TESTS
]
DASHBOARD = [
    {
        "benchmark": {"mode": "inference" if run == "Forward" else "training", "extra_info": {"input_config": INPUTS}},
        "model": {"name": name},
        "metric": {"name": metric, "unit": unit, "benchmark_values": [value], "target_value": None},
    }
    for name, run, time, peak in TESTS
    for metric, unit, value in (
        ("latency", "us", time),
        ("peak memory", "KB", peak),
        ("memory bandwidth", "GB/s", None),
    )
]
FORMS = {
    "csv": CSV,
    "csv with a title and a total": f"Nightly\n\n{CSV}\n,,Total,,,1072.5,\n",
    "csv of a German spreadsheet": CSV.replace(",", ";")
    .replace("3;4", "3,4")
    .replace(".", ",")
    .replace("True", "WAHR"),
    "csv with an earlier misspelling": CSV.replace("Benchmarking Module", "Benchamrking Module"),
    "console": CONSOLE,
    "console in a log": "".join(f"2025-01-02T03:04:05.678Z {line}\n" for line in CONSOLE.split("\n")),
    "json": JSON,
    "dashboard": DASHBOARD,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(read, times, form):
    assert times(FORMS[form]) == {NAME: (2.5, 1040), f"{NAME}_bwd1": (None, 30)}
    row = read(FORMS[form]).rows[0]
    assert (row["op"], row["forward"]["peak_bytes"], row["backward"]["peak_bytes"]) == ("batch_norm", 1536, None)


def test_several_runs_are_samples_and_modes_stay_apart(read):
    runs = "".join(f"Run: {run}, Forward Execution Time (us) : {time}\n" for run, time in enumerate((1, 9, 2)))
    rows = read(f"# Mode: Eager\n# Name: a\n{runs}\n# Mode: JIT\n# Name: a\n{runs}\n# Name: lost\nKilled").rows
    assert [(row["case"], row.get("backend")) for row in rows] == [("a", "eager"), ("a", "jit"), ("lost", None)]
    assert (rows[0]["forward"]["wall_us"], rows[0]["forward"]["samples_us"]) == (2, [1, 9, 2])
    assert rows[2]["status"] == "skipped"


def test_a_named_unit_is_followed(times):
    assert times(CSV.replace("Time", "Time (ms)"))[NAME][0] == 2500
    assert times([JSON[0] | {"latency unit": "ms"}])[NAME] == 2500


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV[: CSV.rindex(",True")], "line 4 is cut short"),
        (CSV.replace("2.500000", "fast"), "line 2, execution_time: fast"),
        (CSV.replace("Execution Time", "Rate"), "no column named Execution Time"),
        (CSV.replace("False", "perhaps"), "TRUE or FALSE"),
        ("# Name: a\n# Name: b\n" + "Forward Execution Time (us) : 1.0\n" * 2, "line 4.*two logs mixed"),
        ([{"test_name": "a", "run": "Forward", "latency": 1}], "unknown time_unit"),
        ([DASHBOARD[0] | {"benchmark": {"mode": "training"}}], "only operator_benchmark's"),
    ],
)
def test_what_is_in_doubt_is_refused(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)
