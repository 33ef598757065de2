"""The gates of `compare` and `history`. That of `ab` is in tests/commands/ab/test_gate.py."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmark.results.public import Results

GATES = (["--fail-on-slower"], ["--fail-on", "slower"])
HARMLESS = ("same", "noise", "faster")
HARMFUL = ("slower", "slower and vague", "error", "crashed", "withheld", "skipped")
seeded = settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))


def row_of(number, fate="same"):
    factor = {"noise": 1.0 + 0.001, "faster": 0.5, "slower": 2, "slower and vague": 3}.get(fate, 1)
    time_us, width = 10 * (1.11 if fate == "noise" else factor), {"slower and vague": 5, "noise": 1.25}.get(fate, 1.03)
    forward = {"best_us": time_us, "best_interval_us": [time_us / width, time_us * width], "best_reference_us": 20}
    forward |= {"instructions": round(10_000 * factor), "counter": "callgrind"}
    row = {"case": f"op{number}()", "status": "ok", "device": "cpu", "threads": 1, "forward": forward}
    if fate == "withheld":
        return row | {"status": "skipped", "flags": ["busy"], "forward": {"visits": 0}}
    return row | {"status": fate, "reason": "no", "forward": None} if fate in ("error", "crashed", "skipped") else row


def save(path, rows, night=0, **header):
    Path(path).parent.mkdir(exist_ok=True)
    header = {"created": f"2026-01-{night + 1:02}T03:00:00+00:00", **header}
    Results("run", rows=rows, header=header).save(path, force=True)


def last_line(err):
    return err.splitlines()[-1]


@seeded
@given(
    fates=st.lists(st.sampled_from(HARMLESS * 4 + HARMFUL), min_size=1, max_size=5),
    ending=st.sampled_from(["whole"] * 4 + ["unfinished", "cut short"]),
    command=st.sampled_from(["compare", "history"]),
    metric=st.sampled_from([[], ["--metric", "instructions"]]),
    gate=st.sampled_from(GATES),
)
def test_a_gate_passes_exactly_if_every_case_was_compared_and_none_regressed(
    opperf, fates, ending, command, metric, gate
):
    shutil.rmtree("nights", ignore_errors=True)
    for night in range(8):
        save(f"nights/{night}.json", [*map(row_of, range(len(fates)))], night)
    save(newest := Path("nights/8.json"), [*map(row_of, range(len(fates)), fates)], 8, complete=ending != "unfinished")
    if ending == "cut short":
        newest.write_text(newest.read_text()[:-30])
    words = ["nights/7.json", newest] if command == "compare" else ["nights", "--recent", 1]
    status, _, err = opperf(command, *words, *metric, *gate)
    assert (status == 0) == (ending == "whole" and set(fates) <= set(HARMLESS))
    assert ("The gate passes" in last_line(err)) == (status == 0)


def counts(*factors):
    for night, factor in enumerate(factors):
        row = row_of(0)
        row["forward"]["instructions"] = round(10_000 * factor)
        save(f"nights/{night:02}.json", [row], night)
    return "history", "nights", "--metric", "instructions", "--recent", 1, "--fail-on-slower", "-f", "json"


@pytest.mark.parametrize(
    ("latest", "steps", "status"),
    [
        ([1.05, 2], [1.05, 2 / 1.05], 1),
        ([1.05, 2, 2], [1.05, 2 / 1.05], 0),
        ([1.05, 1.1, 1.2], [1.05, 1.1 / 1.05, 1.2 / 1.1], 1),
        ([0.5, 1], [0.5, 2], 1),
        ([2, 1], [], 0),
    ],
)
def test_each_rise_of_a_count_is_a_step_on_its_own_night(opperf, latest, steps, status):
    found, out, _ = opperf(*counts(*[1] * 10, *latest))
    rows = sorted(json.loads(out)["rows"], key=lambda row: row["run"])
    assert ([row["ratio"] for row in rows], found) == (pytest.approx(steps, rel=1e-3), status)


@pytest.mark.parametrize(("latest", "copied", "status"), [(2, "10", 1), (1, "10", 0), (2, "03", 1)])
@pytest.mark.parametrize("is_dated", [True, False])
def test_a_copy_of_a_night_counts_once(opperf, latest, copied, status, is_dated):
    words = counts(*[1] * 10, latest)
    for path in () if is_dated else Path("nights").iterdir():
        path.write_text(
            json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "created"})
        )
    shutil.copy(f"nights/{copied}.json", "nights/latest.json")
    found, out, _ = opperf(*words)
    assert (found, len(json.loads(out)["runs"])) == (status, 11)


@pytest.mark.parametrize(
    ("name", "text", "status"),
    [
        ("06.json", "", 1),
        ("06.json", '{"format": 1, "kind": "run", "rows": []}', 1),
        ("today.json", '{"format": 1, "ki', 1),
        ("02.json", "", 0),
        ("old.json", '{"format": 1, "created": "2025-12-01T03:00:00+00:00", "ki', 0),
        ("settings.json", '{"threads": 1}', 0),
    ],
)
def test_a_broken_file_fails_the_gate_unless_it_is_surely_old(opperf, name, text, status):
    words = counts(*[1] * 6)
    Path("nights", name).write_text(text)
    found, _, err = opperf(*words)
    assert found == status and (name in last_line(err)) == bool(status)


def test_a_latest_run_on_another_machine_cannot_be_judged(opperf):
    for night in range(6):
        rows = [row_of(0) | {"environment": "e"}]
        Results("run", {"e": {"cpu": "new" if night == 5 else "old"}}, rows).save(f"{night}.json", force=True)
    status, _, err = opperf("history", *sorted(Path().glob("*.json")), "--fail-on-slower")
    assert status == 1 and "no earlier run on a like machine" in last_line(err)


def pytest_json(path, median, **stats):
    stats = {"median": median, "q1": median * 0.99, "q3": median * 1.01, "rounds": 1000} | stats
    Path(path).write_text(json.dumps({"machine_info": {}, "benchmarks": [{"fullname": "t.py::a", "stats": stats}]}))


@pytest.mark.parametrize(("ratio", "rounds", "status"), [(10, 1000, 1), (1.02, 1000, 0), (10, 1, 2), (1, 1, 2)])
def test_pytest_benchmarks_files_are_judged_by_their_quartiles_or_refused(opperf, ratio, rounds, status):
    pytest_json("a.json", 1e-4, rounds=rounds)
    pytest_json("b.json", 1e-4 * ratio, rounds=rounds)
    found, _, err = opperf("compare", "a.json", "b.json", "--fail-on-slower")
    assert found == status and ["passes", "slower", "could not be judged"][status] in last_line(err)


def test_a_case_that_lost_its_count_is_missing(opperf):
    uncounted = row_of(1)
    del uncounted["forward"]["instructions"]
    save("a.json", [row_of(0), row_of(1)])
    save("b.json", [row_of(0), uncounted])
    status, out, _ = opperf("compare", "a.json", "b.json", "--metric", "instructions", "--fail-on-slower", "-f", "json")
    assert (status, [row["verdict"] for row in json.loads(out)["rows"]]) == (1, ["same", "missing"])


def test_a_removed_case_fails_only_if_missing_is_named_and_a_new_one_never(opperf):
    save("a.json", [row_of(0), row_of(1)])
    save("b.json", [row_of(0), row_of(2)])
    found = [opperf("compare", "a.json", "b.json", *gate, "-o", f"{len(gate)}.md") for gate in GATES]
    assert [status for status, _, _ in found] == [1, 0] and "1 row new, 1 row removed" in last_line(found[1][2])
    assert "The gate fails: 1 row missing" in Path("1.md").read_text()


@pytest.mark.parametrize(
    ("forward", "backward", "verdicts"), [("", 40, ["missing", "unsure"]), (2.5, "", ["unsure", "missing"])]
)
def test_an_empty_time_in_operator_benchmarks_csv_leaves_the_other_pass_matched(opperf, forward, backward, verdicts):
    text = "Benchmarking Framework,Case Name,run_backward,Execution Time\n"
    text += "PyTorch,relu,False,{}\nPyTorch,relu_bwdall_BACKWARD,True,{}\n"
    Path("a.csv").write_text(text.format(2.5, 40))
    Path("b.csv").write_text(text.format(forward, backward))
    rows = json.loads(opperf("compare", "a.csv", "b.csv", "-f", "json")[1])["rows"]
    assert [(row["case"], row["verdict"]) for row in rows] == [("relu", verdict) for verdict in verdicts]


def test_one_run_given_twice_fails_the_gate(opperf):
    save("nights/0.json", [row_of(0)])
    shutil.copy("nights/0.json", "copy.json")
    status, _, err = opperf("compare", "nights/0.json", "copy.json", "--fail-on-slower")
    assert status == 1 and "the same run" in last_line(err)
