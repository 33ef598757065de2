import json
import random
from pathlib import Path

import pytest

import benchmark


def save(path, times, noise=0.005, cpu="one", **settings):
    """`times` maps a case to a call's time, or to a status."""
    draw, rows = random.Random(path), []
    for case, time in times.items():
        row = {"case": case, "op": case, "device": "cpu", "dtype": "float32", "environment": cpu, **settings}
        if isinstance(time, str):
            rows.append(row | {"status": time, "reason": "why", "forward": None, "backward": None})
            continue
        rounds = [time * draw.lognormvariate(0, noise) for _ in range(5)]
        slices = [
            {"process": n, "round": n, "calls": 1, "time_us": t, "reference_us": 20} for n, t in enumerate(rounds)
        ]
        forward = {"wall_us": sorted(rounds)[2], "wall_interval_us": [min(rounds), max(rounds)], "slices": slices}
        rows.append(row | {"status": "ok", "forward": forward, "backward": None})
    Path(path).write_text(json.dumps({"format": 1, "kind": "run", "environments": {cpu: {"cpu": cpu}}, "rows": rows}))
    return path


def verdicts(*arguments, **options):
    return {row["case"]: row["verdict"] for row in benchmark.compare(*arguments, **options).rows}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(opperf):
    pass


def test_each_kind_of_change_gets_its_verdict(opperf):
    save("a.json", {"same": 10, "slower": 10, "faster": 10, "missing": 10, "failed": 10, "hangs": 10})
    save("b.json", {"same": 10, "slower": 13, "faster": 7, "new": 10, "failed": "crashed", "hangs": "timeout"})
    names = ("same", "slower", "faster", "missing", "failed", "new")
    assert verdicts("a.json", "b.json") == {name: name for name in names} | {"hangs": "slower"}
    assert opperf("compare", "a.json", "b.json")[0] == 0
    assert opperf("compare", "a.json", "b.json", "--fail-on-slower")[0] == 1
    assert opperf("compare", save("c.json", {"same": 10.1}), "a.json", "--fail-on-slower")[0] == 0


def test_nothing_in_common_is_an_error(opperf):
    status, _, err = opperf("compare", save("a.json", {"add": 1}), save("b.json", {"mul": 1}))
    assert status == 2
    assert "no case in common" in err


def test_a_common_shift_and_the_other_machine_are_named(opperf):
    save("a.json", {f"op{n}": 10 + n for n in range(9)})
    save("b.json", {f"op{n}": 1.2 * (10 + n) for n in range(9)}, cpu="two", threads=2)
    out = " ".join(opperf("compare", "a.json", "b.json")[1].split())
    assert "cpu one → two" in out
    assert "20% more" in out
    assert all(row["flags"] == ["raw"] for row in benchmark.compare("a.json", "b.json").rows)


def test_a_setting_that_is_constant_in_each_file_is_named_and_one_that_varies_is_matched(opperf):
    save("f32.json", {"add": 10})
    save("f16.json", {"add": 20}, dtype="float16")
    assert benchmark.compare("f32.json", "f16.json").header["differences"] == ["dtype float32 → float16"]
    opperf("report", "f32.json", "f16.json", "-o", "both.json")
    assert [row["verdict"] for row in benchmark.compare("f32.json", "both.json").rows] == ["same", "new"]
    assert [row["verdict"] for row in benchmark.compare("f32.json", "both.json", ignore="dtype").rows] == [
        "same",
        "slower",
    ]


def test_a_thousand_noisy_cases_raise_no_alarm_and_fit_a_comment(opperf):
    times = {f"some_operator_{n}(T([1024, 1024]), T([1024, 1024]))": 10 for n in range(1000)}
    save("a.json", times | {"planted": 10}, noise=0.1)
    save("b.json", times | {"planted": 40}, noise=0.1)
    found = verdicts("a.json", "b.json")
    assert [case for case, verdict in found.items() if verdict in ("slower", "faster")] == ["planted"]
    comment = opperf("compare", "a.json", "b.json", "-f", "md")[1]
    assert len(comment) < 65_536
    assert comment.index("Geometric mean") < comment.index("planted") < comment.index("some_operator")


def test_many_real_changes_do_not_open_the_door_to_false_ones():
    unchanged = {f"unchanged{n}": 10 for n in range(1000)}
    save("a.json", unchanged | {f"planted{n}": 10 for n in range(1000)}, noise=0.15)
    save("b.json", unchanged | {f"planted{n}": 40 for n in range(1000)}, noise=0.15)
    changed = [case for case, verdict in verdicts("a.json", "b.json").items() if verdict in ("slower", "faster")]
    false = sum(case in unchanged for case in changed)
    assert false < 5 and len(changed) - false > 950


def test_our_csv_compares_with_our_json(opperf):
    opperf("report", save("a.json", {"add(T([4]))": 10}), "-o", "a.csv")
    assert verdicts("a.csv", save("b.json", {"add(T([4]))": 20})) == {"add(T([4]))": "slower"}


def test_without_samples_there_is_a_ratio_and_no_verdict(opperf):
    for name, time in (("a", 100), ("b", 300)):
        row = {"op": "linear", "forward": {"calls": 10, "cpu_us": time, "device_us": None}, "backward": None}
        Path(name).write_text(json.dumps({"format": 1, "kind": "parse", "environments": {}, "rows": [row]}))
    result = benchmark.compare("a", "b")
    assert [(row["a_us"], row["ratio"], row["interval"], row["verdict"]) for row in result.rows] == [
        (10, 3, None, "unsure")
    ]
    assert "no confidence interval" in repr(result)
    assert "different timers" in repr(benchmark.compare("a", save("c.json", {"linear": 10})))
