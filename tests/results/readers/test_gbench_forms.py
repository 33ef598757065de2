import pytest

from benchmark.base.errors import UsageError

CSV = """Run on (2 X 2000 MHz CPU s)
Load Average: 0.10, 0.20, 0.30
name,iterations,real_time,cpu_time,time_unit,bytes_per_second,items_per_second,label,error_occurred,error_message,"rms"
"BM_a<int, 2>/repeats:2",10,1,1,ms,,,"a ""label"" here",,,7
"BM_a<int, 2>/repeats:2",10,3,1,ms,,,,,,7
"BM_a<int, 2>/repeats:2_mean",2,2,1,ms,,,,,,7
"BM_a<int, 2>/repeats:2_stddev",2,1.41,0,ms,,,,,,0
"BM_a<int, 2>/repeats:2_cv",2,0.7,0,,,,,,,0
"BM_b/8",10,1.5e+06,1,ns,1e+09,,,,,
"BM_b_BigO",,0.5,0.5,NlgN,,,,,,
"BM_b_RMS",,0.01,0.01,,,,,,,
"BM_c",,,,,,,,true,"it broke"
"BM_d",,,,,,,,false,"not here"
"""


@pytest.mark.parametrize("prefix", ["", "2025-01-02T03:04:05.678Z "])
def test_the_csv_has_cases_statistics_and_failures(times, prefix):
    assert times("".join(prefix + line for line in CSV.splitlines(keepends=True))) == {
        "BM_a<int, 2>": 2000,
        "BM_b/8": 1500,
        "BM_c": ("error", "it broke"),
        "BM_d": ("skipped", "not here"),
    }


@pytest.mark.parametrize(
    "text", ["name,real_time\na,1\n", "name,real_time,time_unit\na,1,\n", CSV.replace("ns", "min")]
)
def test_a_unit_is_never_guessed(read, text):
    with pytest.raises(UsageError, match="time_unit"):
        read(text)


@pytest.mark.parametrize("counter", ["rms", "skipped", "big_o", "error_occurred"])
def test_a_counter_may_have_any_name(times, counter):
    entry = {"name": "BM_a", "run_type": "iteration", "real_time": 2.5, "time_unit": "us", counter: 1.0}
    assert times({"context": {}, "benchmarks": [entry]}) == {"BM_a": 2.5}


def test_a_profilers_table_is_not_console_text(read):
    with pytest.raises(UsageError, match="not a benchmark result"):
        read("aten::mm  50.00%  4.000ms  50.00%  4.000ms  2.000ms  2\n")
