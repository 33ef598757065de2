import csv
import itertools
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import benchmark
from benchmark.commands.history.steps import change_points
from benchmark.results.public import Results

FIXTURES = Path(__file__).parents[2] / "fixtures"


def nights(change=lambda night, case, row: None, count=20, cases=6, noise=0.02, machine=lambda night: "one"):
    """`change` may edit each row. The nights are labelled n0, n1 and so on."""
    draw, found = random.Random(1), []
    for night in range(count):
        rows = []
        for case in range(cases):
            time = (case + 1) * 10 * draw.lognormvariate(0, noise)
            one = {
                "best_us": time,
                "wall_us": time * 1.3,
                "best_reference_us": 20,
                "instructions": 10_000,
                "counter": "callgrind",
            }
            rows.append(
                {"case": f"op{case}()", "status": "ok", "device": "cpu", "environment": machine(night), "forward": one}
            )
            change(night, case, rows[-1])
        header = {"label": f"n{night}", "created": f"2026-01-{night + 1:02}T03:00:00+00:00"}
        found.append(Results("run", {machine(night): {"cpu": machine(night)}}, rows, header))
    return found


def scaled(by, when, keys=("best_us", "wall_us")):
    return lambda night, case, row: row["forward"].update(
        {key: row["forward"][key] * by for key in keys if when(night, case)}
    )


def steps(runs, **options):
    return [(row["case"], row["at"], row["verdict"]) for row in benchmark.history(runs, **options).rows]


@pytest.mark.parametrize("first", [2, 7, 13, 18])
def test_a_step_is_placed_at_its_run_in_whichever_order_the_files_come(first):
    runs = nights(scaled(1.2, lambda night, case: case == 2 and night >= first))
    (row,) = benchmark.history(runs[::-1]).rows
    assert (row["case"], row["pass"], row["at"], row["before"]) == ("op2()", "forward", f"n{first}", f"n{first - 1}")
    assert row["verdict"] == "slower" and row["interval"][0] < 1.2 < row["interval"][1]


def test_noise_makes_no_steps():
    assert steps(nights(cases=300, noise=0.05)) == []


def test_a_slowdown_that_was_mended_has_two_steps():
    runs = nights(scaled(1.5, lambda night, case: case == 0 and 6 <= night < 12))
    assert steps(runs) == [("op0()", "n6", "slower"), ("op0()", "n12", "faster")]


@pytest.mark.parametrize("bad", [{0}, {9}, {9, 10}, {19}])
@pytest.mark.parametrize("cases", [{0}, set(range(6))])
def test_a_bad_night_or_two_is_no_step(bad, cases):
    result = benchmark.history(nights(scaled(1.6, lambda night, case: night in bad and case in cases)))
    assert result.rows == []
    assert (f"n{max(bad)} (+" in str(result.header["notes"])) == (len(cases) > 1)


def test_a_slower_machine_is_told_from_a_step_by_the_reference_workload():
    keys = ("best_us", "wall_us", "best_reference_us")
    assert steps(nights(scaled(1.4, lambda night, case: night >= 8, keys))) == [("(all cases)", "n8", "machine")]
    assert steps(nights(scaled(1.4, lambda night, case: night >= 8))) == [("(all cases)", "n8", "slower")]
    assert steps(nights(scaled(1.4, lambda night, case: night >= 8, keys), cases=1)) == [("op0()", "n8", "machine")]


def test_another_machine_is_named_and_a_later_step_is_still_found():
    def change(night, case, row):
        row["forward"]["best_us"] *= (1 + case / 4 if night >= 8 else 1) * (1.3 if night >= 14 and case == 1 else 1)

    runs = nights(change, machine=lambda night: "old" if night < 8 else "new")
    assert steps(runs) == [("op1()", "n14", "slower"), ("(all cases)", "n8", "machine")]
    assert "cpu old → new" in benchmark.history(runs).rows[1]["reason"]


def test_machines_that_take_turns_show_one_step():
    def change(night, case, row):
        row["forward"]["best_us"] *= (2 if night % 2 else 1) * (1.3 if night >= 11 and case == 1 else 1)

    found = steps(nights(change, machine=lambda night: "ab"[night % 2]))
    assert found == [("op1()", "n11", "slower"), ("(all cases)", "n1", "machine")]


def test_counts_show_one_percent_in_the_latest_run_on_any_machine():
    change = scaled(1.01, lambda night, case: (night, case) == (5, 3), ["instructions"])
    runs = nights(change, count=6, machine=lambda night: f"runner {night}")
    assert steps(runs, metric="instructions") == [("op3()", "n5", "slower")]


def test_a_case_that_began_to_fail_is_listed_and_one_that_was_mended_is_a_note():
    def change(night, case, row):
        if (case == 0 and night >= 17) or (case, night) == (1, 4):
            row |= {"status": "error", "reason": "no kernel", "forward": None}

    result = benchmark.history(nights(change))
    assert [(row["case"], row["at"], row["verdict"], row["reason"]) for row in result.rows] == [
        ("op0()", "n17", "failed", "error: no kernel")
    ]
    assert "op1() at n4" in result.header["notes"][0]


def test_runs_from_before_best_times_are_no_step():
    assert steps(nights(lambda night, case, row: night < 9 and row["forward"].pop("best_us"))) == []


def test_files_folders_merged_files_and_the_gate(opperf):
    Path("nights").mkdir()
    for place, run in enumerate(nights(scaled(1.55, lambda night, case: case == 0 and night >= 6), count=10)):
        run.save(f"nights/{9 - place}.json")
    assert opperf("report", *Path("nights").iterdir(), "-o", "merged.json")[0] == 0
    status, out, _ = opperf("history", "nights", "-o", "steps.json", "-o", "steps.csv")
    assert status == 0 and opperf("history", "merged.json")[1] == out == opperf("report", "steps.json")[1]
    (row,) = csv.DictReader(Path("steps.csv").read_text().splitlines())
    assert (row["case"], row["at"], row["verdict"]) == ("op0()", "n6", "slower")
    gates = [
        opperf("history", "nights", "--fail-on", "slower", *more)[0] for more in ([], ["--recent", 3], ["--recent", 2])
    ]
    assert gates == [1, 1, 0]


def test_shards_with_one_label_are_one_run():
    runs = nights(scaled(1.3, lambda night, case: case == 4 and night >= 5), count=10)
    shards = [
        Results("run", run.environments, run.rows[n::2], run.header | {"shards": [[n + 1, 2]]})
        for run in runs
        for n in (0, 1)
    ]
    assert len(benchmark.history(shards).header["runs"]) == 10 and steps(shards) == [("op4()", "n5", "slower")]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("other_tools/gbench.csv", "2.5", "5.0"),
        ("other_tools/operator_benchmark.csv", "2.5", "5.0"),
        ("other_tools/operator_benchmark.txt", "2.5", "5.0"),
        ("other_tools/timer_compare.txt", "2.5", "5.0"),
        ("other_tools/tritonbench.csv", "0.02", "0.04"),
        ("dumps/table_serving.txt", "1.000ms", "2.000ms"),
    ],
)
def test_other_tools_files_are_named_and_ordered_as_given(tmp_path, name, old, new):
    text = (FIXTURES / name).read_text()
    paths = [tmp_path / f"{letter}{Path(name).suffix}" for letter in "zyxwvu"]
    for place, path in enumerate(paths):
        path.write_text(text if place < 3 else text.replace(old, new))
    assert {(at, verdict) for _, at, verdict in steps(paths)} == {(paths[3].name, "slower")}


def test_what_is_no_history_gets_one_line(opperf):
    run, ab = FIXTURES / "format1/run.json", FIXTURES / "format1/ab.json"
    Path("later.json").write_text(json.dumps(json.loads(run.read_text()) | {"created": "2027-01-01T00:00:00+00:00"}))
    for words, said in (
        ([run], "two runs"),
        ([run, shutil.copy(run, "again.json")], "two runs"),
        ([run, ab], "a result of ab"),
        ([run, "later.json", "--metric", "instructions"], "saves them"),
    ):
        status, _, err = opperf("history", *words)
        assert (status, err.count("\n")) == (2, 1) and said in err


def test_a_run_is_labelled_as_asked_else_by_its_commit_else_by_the_time(opperf, repository):
    commit = repository.commit({"mine.py": "def f(x): return x"})

    def label(*words):
        return json.loads(opperf("run", "neg(T([1]))", "-r", 1, "--pass", "forward", "-f", "json", *words)[1])["label"]

    assert label("--label", "v2") == "v2" and label().startswith("20")
    assert commit.startswith(label("--load", repository.folder / "mine.py"))


def test_a_step_is_new_on_just_one_night_however_late_it_shows():
    def change(night, case, row):
        row["forward"]["best_us"] *= (2 if night % 2 else 1) * (1.5 if night >= 10 and case == 1 else 1)

    runs = nights(change, count=16, machine=lambda night: "ab"[night % 2])
    found = (benchmark.history(runs[:count], recent=1).rows for count in range(10, 17))
    assert [any(row["is_new"] and row["verdict"] == "slower" for row in rows) for rows in found].count(True) == 1


def test_a_slowdown_that_grows_is_dated_from_its_start():
    for count in (12, 20):
        runs = nights(
            lambda night, case, row: scaled(2 if night == 10 else 5, lambda n, c: n >= 10 and c == 0)(night, case, row),
            count,
        )
        assert steps(runs) == [("op0()", "n10", "slower")]


def test_a_call_with_two_speeds_has_no_step_in_a_streak_of_one():
    assert steps(nights(scaled(0.8, lambda night, case: case == 0 and night in (3, 8, 12, 18, 19)))) == []


def test_what_the_latest_runs_lack_is_missing_unless_they_are_unfinished_or_busy():
    def change(night, case, row):
        if night >= 18 and case == 0:
            row |= {"status": "skipped", "forward": None}
        if night == 19 and case == 1:
            row |= {"status": "skipped", "flags": ["busy"], "forward": {"visits": 0}}

    runs = nights(change)
    assert steps(runs) == [("op0()", "n18", "missing")]
    runs[-1].rows, runs[-1].header["complete"] = runs[-1].rows[4:], False
    assert steps(runs) == [("op0()", "n18", "missing")]
    uncounted = nights(lambda night, case, row: night == 19 and row["forward"].pop("instructions"))
    assert steps(uncounted, metric="instructions") == [("(all cases)", "n19", "missing")]


def test_undated_files_go_by_their_numbers_and_a_stray_one_in_a_folder_is_left_out(tmp_path):
    for number, run in enumerate(nights(scaled(1.5, lambda night, case: case == 0 and night >= 7), count=12), 1):
        del run.header["created"]
        run.save(tmp_path / f"n{number}.json")
    (tmp_path / "cut.json").write_text('{"format": 1, "ki')
    assert steps([tmp_path]) == [("op0()", "n7", "slower")]
    assert "cut.json" in benchmark.history(tmp_path).header["notes"][0]


def test_runs_that_are_named_by_commits_lead_to_bisect():
    runs = nights(
        lambda night, case, row: row.update(command="opperf run 'op0()' --runs 5 --load a.py"), cases=1, count=6
    )
    for number, run in enumerate(runs):
        run.header["label"], run.rows[0]["forward"]["best_us"] = f"abcdef{number}", 10 if number < 3 else 20
    assert (
        benchmark.history(runs).rows[0]["command"] == "opperf bisect 'op0()' --load a.py --good abcdef2 --bad abcdef3"
    )


def test_change_points_are_the_cheapest_of_all_cuts():
    def cost(signal, cuts):
        return sum(((part - part.mean()) ** 2).sum() for part in np.split(signal, cuts)) + 6 * len(cuts)

    draw = np.random.default_rng(0)
    for length in range(2, 10):
        signal = 1e6 + draw.normal(0, 3, length)
        every = [list(cuts) for count in range(length) for cuts in itertools.combinations(range(1, length), count)]
        assert change_points(signal, 6) == min(every, key=lambda cuts: cost(signal, cuts))
