"""The exports for Bencher and for PyTorch's benchmark database."""

import json

import pytest

from benchmark.base.errors import UsageError
from benchmark.results import exports
from benchmark.results.public import Results

LABEL = '=f("<b>|,\n")'
FORWARD = {"wall_us": 3, "best_us": 2.5, "best_interval_us": [2, 2.75], "op_us": 1, "peak_bytes": 2048}
ROWS = [
    {"case": LABEL, "op": "f", "dtype": "bfloat16", "forward": FORWARD, "backward": {"wall_us": 40}},
    {"case": "wrong()", "status": "mismatch", "forward": FORWARD},
    {"case": "half()", "status": "error", "failed_pass": "backward", "forward": {"wall_us": 1}, "backward": FORWARD},
]


def exported(name, rows=ROWS):
    rows = [row | {"environment": "e", "device": "cuda:1", "threads": 2} for row in rows]
    return json.loads(exports.render(Results("run", {"e": {"gpu": {"name": "a GPU"}}}, rows)._to_result(), name))


def test_bencher_gets_nanoseconds_with_intervals_and_no_time_of_a_failure():
    assert {name: entry["measures"] for name, (entry,) in exported("bencher").items()} == {
        f"{LABEL}/device:cuda:1/dtype:bfloat16/forward": {
            "latency": {"value": 2500, "lower_value": 2000, "upper_value": 2750},
            "op-latency": {"value": 1000},
            "peak-bytes": {"value": 2048},
        },
        f"{LABEL}/device:cuda:1/dtype:bfloat16/backward": {"latency": {"value": 40000}},
        "half()/device:cuda:1/forward": {"latency": {"value": 1000}},
    }


def test_benchers_names_are_distinct_and_within_its_limit():
    names = exported("bencher", [{"case": "é" * 600 + end, "forward": FORWARD} for end in "abb"])
    assert len(names) == 3
    assert all(len(name.encode()) <= 1024 and name.endswith("/forward") for name in names)


def test_the_database_gets_a_record_for_each_metric():
    records = exported("pytorch")
    found = [
        (one["benchmark"]["mode"], *map(one["metric"].get, ("name", "unit", "benchmark_values"))) for one in records
    ]
    assert found == [
        ("inference", "latency", "us", [2.5]),
        ("inference", "op latency", "us", [1]),
        ("inference", "peak memory", "KB", [2]),
        ("training", "latency", "us", [40]),
        ("inference", "latency", "us", [1]),
    ]
    about = records[0]["benchmark"]
    assert records[0]["model"]["name"].startswith(LABEL) and about["dtype"] == "bfloat16"
    assert about["extra_info"].items() >= {"device": "cuda", "arch": "a GPU", "threads": "2"}.items()
    assert all(isinstance(value, str) for value in about["extra_info"].values())


@pytest.mark.parametrize("name", ["bencher", "pytorch"])
def test_other_kinds_are_refused(name):
    with pytest.raises(UsageError, match="for results of run"):
        exports.format_of("ab", None, name)
