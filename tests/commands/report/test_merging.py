"""Shards, histories and unlike machines, through `report` and `compare`."""

import json
from pathlib import Path

import pytest

from benchmark.results.public import Results

MACHINES = {"x": {"cpu": "Xeon", "cores": 8}, "y": {"cpu": "EPYC", "cores": 8}}


def save(name, rows, kind="run", day=1, **header):
    environments = {row["environment"]: MACHINES[row["environment"]] for row in rows}
    Results(kind, environments, rows, {"created": f"2026-01-0{day}T00:00:00", **header}).save(name, force=True)
    return name


def timed(case, us, on="x"):
    forward = {"wall_us": us, "wall_interval_us": [us * 0.99, us * 1.01]}
    return {"case": case, "status": "ok", "environment": on, "forward": forward}


def judged(case, ratio, on="x"):
    side = {"case": case, "environment": on}
    verdict = {"pass": "forward", "metric": "wall", "verdict": "slower", "ratio": ratio, "interval": [ratio, ratio]}
    return side | verdict | {"a": side, "b": side}


@pytest.fixture
def printed(opperf):
    return lambda *words: json.loads(opperf(*words, "-f", "json")[1])


def test_missing_and_doubled_shards_are_named(opperf, printed):
    one = save("1.json", [timed("a()", 1)], shards=[[1, 3]], peaks=[{"limit": "memory"}])
    two = save("2.json", [], shards=[[2, 3]], peaks=[{"limit": "matmul"}])
    three = save("3.json", [timed("b()", 1)], day=2, shards=[[3, 3]])
    assert "Shards missing: 2/3, 3/3." in opperf("report", one)[1]
    assert "Shards missing: 2/3, 3/3." in opperf("report", one, "-f", "csv")[2]
    merged = printed("report", one, one, two)
    assert merged["notes"][-2:] == ["Shards missing: 3/3.", "Shards doubled: 1/3."]
    assert len(merged["rows"]) == 1 and len(merged["peaks"]) == 2
    opperf("report", one, two, "-o", "most.json")
    whole = opperf("report", "most.json", three)[1]
    assert "Shards" not in whole and "2026" not in whole  # parts of one run are no history


def test_an_empty_shard_is_no_failure(opperf):
    status, _, told = opperf("relu(T([4]))", "--shard", "2/2", "-o", "part.json")
    assert status == 0 and "empty" in told and json.loads(Path("part.json").read_text())["shards"] == [[2, 2]]


def test_a_history_keeps_each_run_once_and_compare_takes_the_latest(opperf, printed):
    new, old = save("new.json", [timed("a()", 2)], day=2), save("old.json", [timed("a()", 1), timed("b()", 5)])
    assert "2026-01-02 00:00:00" in opperf("report", new, old, "-o", "history.json")[1]
    rows = printed("report", "history.json", old)["rows"]
    assert [(row["case"], row["forward"]["wall_us"]) for row in rows] == [("a()", 1), ("a()", 2), ("b()", 5)]
    compared = printed("compare", old, "history.json")
    assert [row["ratio"] for row in compared["rows"]] == [2, 1] and "latest" in compared["notes"][0]


def test_shards_of_ab_get_one_summary_but_unlike_machines_one_each(opperf, printed):
    def shard(name, row, b="dtype=float16"):
        return save(name, [row], "ab", a=[], b=[b], threshold=0.03, geometric_mean=row["ratio"])

    one, two = shard("1.json", judged("a()", 2)), shard("2.json", judged("b()", 8))
    assert printed("report", one, two)["geometric_mean"] == 4
    other = shard("3.json", judged("c()", 3, on="y"))
    assert printed("report", one, two, other)["geometric_mean"] is None
    assert "4.000 on [1], 3.000 on [2]" in opperf("report", one, two, other)[1]
    status, _, told = opperf("report", one, shard("4.json", judged("b()", 8), b="threads=2"))
    assert status == 2 and "side B" in told


def test_compare_blames_no_case_for_the_machine_that_it_landed_on(printed):
    base = save("base.json", [timed("a()", 1, "x"), timed("b()", 1, "x"), timed("b()", 3, "y")])
    new = save("new.json", [timed("a()", 3, "y"), timed("b()", 3, "y"), timed("b()", 1, "x")])
    rows = printed("compare", base, new)["rows"]
    assert [(row["case"], row["ratio"]) for row in rows] == [("a()", None), ("b()", 1), ("b()", 1)]
    assert (rows[0]["verdict"], rows[0]["reason"]) == ("unsure", "measured on unlike machines")
