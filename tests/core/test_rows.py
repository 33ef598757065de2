import json
from pathlib import Path

import pytest

import benchmark
from benchmark.base.vocabulary import Flag, Status
from benchmark.results.loading import load_result
from benchmark.results.rows.records import as_json, from_json
from benchmark.results.rows.run import Pass, PassColumns, RunRow

FIXTURES = Path(__file__).parent.parent / "fixtures" / "format1"


@pytest.mark.parametrize(
    ("given", "failed_pass"),
    [
        ({"reason": "backward: SIGSEGV"}, "backward"),
        ({"reason": "RuntimeError: backward: twice"}, None),
        ({"reason": "SIGSEGV", "failed_pass": "backward"}, "backward"),
    ],
)
def test_a_released_row_gets_its_failed_pass_from_its_reason(given, failed_pass):
    assert from_json({"case": "f()", **given}, RunRow).failed_pass == failed_pass


def test_json_is_plain_and_holds_sparse_fields_only_where_they_say_something():
    row = RunRow(
        case="f()", status=Status.ERROR, flags=[Flag.BUSY], forward=Pass(wall_interval_us=(1, 2)), threads=None
    )
    plain = as_json(row)
    assert [type(plain["status"]), type(plain["flags"][0]), plain["forward"]["wall_interval_us"]] == [str, str, [1, 2]]
    assert {"threads", "reason"} <= set(plain) and not {"dtype", "count", "speedup"} & set(plain)
    assert as_json(row, nulls=["speedup"])["forward"]["speedup"] is None


def test_every_column_of_a_pass_comes_back_from_the_csv(tmp_path):
    one = {name: number + 1 for number, name in enumerate(PassColumns.__struct_fields__)}
    one |= {"bound": "memory", "compile_cached": True, "counter": "callgrind"}
    row = {"case": "f()", "status": "error", "reason": "why", "failed_pass": "backward", "forward": one}
    benchmark.Results("run", rows=[row]).save(tmp_path / "a.csv")
    (back,) = load_result(tmp_path / "a.csv", any_format=True).rows
    assert back["forward"] == one | {"wall_interval_us": None}
    assert back["failed_pass"] == "backward"


@pytest.mark.parametrize("kind", ["run", "ab", "compare", "overhead", "range", "minimize"])
def test_every_kind_explains_its_flags_and_keeps_unknown_ones(opperf, kind):
    result = benchmark.load(FIXTURES / f"{kind}.json")
    result.rows[0]["flags"] = ["recompile", "from-the-future"]
    result.save("flagged.json")
    assert f"recompile: {Flag.RECOMPILE.meaning}." in opperf("report", "flagged.json")[1]
    assert json.loads(opperf("report", "flagged.json", "-f", "json")[1])["rows"] == result.rows
