"""Files with the labels of release 0.1 still match today's rows.

Each folder of fixtures holds what one commit of that release wrote for `--rotate n=1,4` and the calls of `LABELS`: the
run as JSON, CSV and gbench, its comparison with itself, and the cases of a trace. They are never regenerated.
"""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import benchmark
from benchmark.calls.case_files import read_cases
from benchmark.calls.cases import cases_of
from benchmark.results.old_labels import upgraded_label

RELEASES = Path(__file__).parents[1] / "fixtures" / "releases"
OF_THE_CATALOGUE = [
    "arange(4096, dtype=get_default_dtype())",
    "full([64, 64], 1, dtype=get_default_dtype())",
    "randint(0, 100, [64, 64], dtype=get_default_dtype())",
]
OF_BOTH = [
    *OF_THE_CATALOGUE,
    "add(full([1], 2, dtype=get_default_dtype()), T([1])) || add(full([4], 2, dtype=get_default_dtype()), T([4]))",
    "isnan(T([1])) || isnan(T([4]))",
    "arange(4.0)",
]
LABELS = {
    "fde8bb7": OF_BOTH,
    "2540b58": [*OF_BOTH, "T([8])[arange(4)]", "(isnan(T([4])) | isnan(T([1])))", "T([1]).relu() || T([4]).relu()"],
}
# The conditions under which the fixtures were measured.
AS_THEN = ["--threads", "1", "--pass", "forward", "-w", "1", "-r", "2", "-p", "python"]
AS_THEN += ["--ctx", "cpu", "--allocator", "warm", "--inputs", "same"]

each_release = pytest.mark.parametrize("release", LABELS)


@pytest.fixture(scope="module")
def today():
    settings = {"ctx": "cpu", "threads": 1, "allocator": "warm", "inputs": "same", "profiler": "python"}
    return benchmark.run(*LABELS["2540b58"], passes="forward", warmup=1, runs=2, **settings)


def cases_in(result):
    return [row["case"] for row in result.rows]


@each_release
@pytest.mark.parametrize("name", ["run.json", "run.csv", "gbench.json", "compare.json"])
def test_a_saved_result_opens_with_todays_labels(release, name, tmp_path):
    opened = benchmark.load(RELEASES / release / name)
    assert sorted(cases_in(opened)) == sorted(LABELS[release])
    opened.save(tmp_path / "again.json")
    assert benchmark.load(tmp_path / "again.json").rows == opened.rows


@each_release
def test_an_upgraded_label_means_the_call_that_was_measured(release, today):
    resolved = {row["case"]: row["resolved"] for row in today.rows}
    for row in benchmark.load(RELEASES / release / "run.json").rows:
        assert row["resolved"] == resolved[row["case"]]
        assert shlex.split(row["command"])[2] == row["case"]
        assert [case.text for case in cases_of([row["case"]], {}, {})] == [row["case"]]


def test_the_catalogue_has_the_upgraded_labels(opperf):
    _, out, _ = opperf("list", "--op", "arange,full,randint", "--preset", "quick", "-f", "json")
    assert sorted(row["case"] for row in json.loads(out)["rows"]) == OF_THE_CATALOGUE


@each_release
@pytest.mark.parametrize("name", ["run.json", "run.csv"])
def test_compare_pairs_each_old_row_with_todays(release, name, today):
    rows = benchmark.compare(RELEASES / release / name, today).rows
    assert sorted(row["case"] for row in rows if row["a_us"] and row["b_us"]) == sorted(LABELS[release])


@each_release
def test_history_misses_no_old_case(release, today, tmp_path):
    old = RELEASES / release / "run.json"
    older = tmp_path / "older.json"
    older.write_text(json.dumps(json.loads(old.read_text()) | {"created": "2000-01-01T00:00:00+00:00"}))
    today.save(tmp_path / "today.json")
    saved = json.loads((tmp_path / "today.json").read_text()) | {"created": "2100-01-01T00:00:00+00:00"}

    def missing_from(rows):
        latest = tmp_path / "latest.json"
        latest.write_text(json.dumps(saved | {"rows": rows}))
        return [row["case"] for row in benchmark.history(older, old, latest).rows if row["verdict"] == "missing"]

    assert missing_from(saved["rows"]) == []
    assert missing_from(saved["rows"][1:]) == [saved["rows"][0]["case"]]


@each_release
def test_resume_keeps_the_old_rows_and_measures_only_a_new_call(release, opperf):
    shutil.copy(RELEASES / release / "run.json", "run.json")
    earlier = benchmark.load("run.json").rows
    assert opperf("run", *LABELS[release], "arange(4096)", *AS_THEN, "-o", "run.json", "--resume")[0] == 0
    *kept, added = benchmark.load("run.json").rows
    assert kept == earlier
    assert (added["case"], added["resolved"]) == ("arange(4096)", "arange(4096, device='cpu')")


@each_release
def test_a_saved_file_of_cases_means_what_it_did(release):
    assert [(str(call), count) for call, count in read_cases(RELEASES / release / "cases.txt")] == [
        ("aten.arange.default(8)", 2),
        ("aten.full.default([4], 1)", 2),
        ("aten.mul.Tensor(T([4], f32, grad=False), 2)", 2),
        ("aten.ones.default([4])", 2),
    ]


@pytest.mark.parametrize(
    "label",
    [
        "aten.arange.default(8)",
        "arange(8, dtype=i32)",
        "x + arange(4) with x=T([4])",
        "isnan(x) | isnan(y) with x=T([4]), y=T([4])",
        "tests/test_ops.py::test_full[full(a) | full(b)]",
    ],
)
def test_a_label_that_meant_the_same_stays(label):
    assert upgraded_label(label) == label
