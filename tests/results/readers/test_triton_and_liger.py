"""Liger-Kernel's CSV, and that of Triton's perf_report."""

import pytest

from benchmark.base.errors import UsageError
from benchmark.results.readers import NotAResult

HEADING = (
    "kernel_name,kernel_provider,kernel_operation_mode,metric_name,metric_unit,x_name,x_label,x_value,"
    "y_value_50,y_value_20,y_value_80,extra_benchmark_config_str,gpu_name,timestamp,liger_version\n"
)
CASE = "gelu fused T=256 B=4 dtype=torch.half"


def line(mode, value, unit="ms", gpu="One GPU", config='""dtype"": ""torch.half"", ""B"": 4'):
    metric = "memory" if unit == "MB" else "speed"
    return f'gelu,fused,{mode},{metric},{unit},T,tokens,256,{value},0,99,"{{{config}}}",{gpu},2025-03-04 05:06:07,0.5\n'


def test_ligers_lines_become_the_passes_and_the_peak_of_one_row(read):
    result = read(HEADING + line("forward", 0.03) + line("backward", 0.07) + line("full", 6.0, "MB"))
    (row,) = result.rows
    assert (row["case"], row["op"]) == (CASE, "gelu")
    assert (row["forward"]["wall_us"], row["backward"]["wall_us"]) == (30, 70)
    assert (row["forward"]["peak_bytes"], row["backward"]["peak_bytes"]) == (None, 6 * 2**20)
    assert result.environments[row["environment"]]["gpu"] == {"name": "One GPU"}


def test_ligers_other_modes_are_cases_of_their_own(read):
    lines = [line("forward", 0.03), line("full", 0.1), line("full", 2, "MB"), line("no-grad-forward", 1, "MB")]
    passes = {row["case"]: row["forward"] for row in read(HEADING + "".join(lines)).rows}
    assert {case: (figures["wall_us"], figures["peak_bytes"]) for case, figures in passes.items()} == {
        CASE: (30, None),
        f"{CASE} [full]": (100, 2 * 2**20),
        f"{CASE} [no-grad-forward]": (None, 2**20),
    }


def test_ligers_gpus_and_repetitions_stay_apart(times):
    both = line("forward", 1) + line("forward", 2, gpu="Another") + line("backward", 3)
    assert times(HEADING + both) == {f"{CASE} on One GPU": (1000, 3000), f"{CASE} on Another": 2000}
    again = line("forward", 2, config='""B"": 4, ""dtype"": ""torch.half""')
    assert times(HEADING + line("forward", 1) + again) == {CASE: 1000, f"{CASE} #2": 2000}


def test_ligers_lines_without_a_time_are_skipped_or_named(read):
    result = read(HEADING + line("forward", "nan") + line("forward", 40, "TFLOPS"))
    assert [row["status"] for row in result.rows] == ["skipped"]
    assert "left out: 3" in result.header["notes"][-1]


def test_an_accent_is_the_same_however_it_is_composed_and_infinity_is_no_time(times):
    lines = line("forward", 1).replace("gelu", "g\xe9lu") + line("backward", 2).replace("gelu", "ge\u0301lu")
    assert times(HEADING + lines + line("forward", "inf")) == {
        CASE.replace("gelu", "g\xe9lu"): (1000, 2000),
        CASE: ("skipped", "the file has no time for it"),
    }


@pytest.mark.parametrize(
    "text",
    [
        "M,N,Triton (ms),Torch (jit) (ms)\n1024.000000,8.000000,0.011000,1.400000\n",
        "M,N,Triton (Latency (us)),Torch (jit) (Latency (us))\n1024,8,11,1400\n",
        "M,N,Triton (µs/call),Torch (jit) (µs/call),speedup\n1024,8,11,1400,127\nAverage,,11,1400,127\n",
        "M;N;Triton (ms);Torch (jit) (ms)\n1.024;8;0,011;1,4\n",
        "Triton (ms)\tTorch (jit) (ms)\tM\tN\n0.011\t1.4\t1024\t8\n",
    ],
)
def test_perf_report_gives_a_case_for_each_input_and_implementation(times, text):
    assert times(text) == {"Triton M=1024 N=8": 11, "Torch (jit) M=1024 N=8": 1400}


def test_a_size_that_did_not_run_in_perf_report_is_skipped(read):
    rows = read("mode,a (ms),b (ms),c (ms)\ncausal,0.500000,,inf\n").rows
    assert [row["case"] for row in rows] == ["a mode=causal", "b mode=causal", "c mode=causal"]
    assert [row["status"] for row in rows] == ["ok", "skipped", "skipped"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADING + line("forward", 0.03)[:46], "line 2 is cut short"),
        (HEADING.replace("metric_unit", "unit") + line("forward", 1), "no column named metric_unit"),
        ("N,Triton (GB/s)\n8.000000,900.000000\n", "no times, only figures with GB/s"),
        ("N,Triton (tokens per sec)\n8.000000,900.000000\n", "no times"),
        ("N,Triton ()\n8.000000,0.500000\n", "no unit"),
        ("N,Triton,Torch\n8.000000,0.500000,0.700000\n", r"no unit.*Triton \(ms\)"),
        ("N,a (ms),b (ms)\n8,0.5,0.7\n16,0.", "line 3 is cut short"),
    ],
)
def test_a_file_in_doubt_is_refused_with_the_cause(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_a_profilers_table_is_left_for_parse(read):
    with pytest.raises(NotAResult):
        read("Name\tTotal Count\tTime (ms)\tMin Time (ms)\nadd\t3\t0.5\t0.1\n")
