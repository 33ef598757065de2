import json
from pathlib import Path

import pytest

import benchmark
from benchmark.base.vocabulary import Flag, Status
from benchmark.results.rows.records import as_json, from_json
from benchmark.results.rows.run import Pass, PassColumns, RunRow

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"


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
    assert as_json(row.forward.always_write("speedup"))["speedup"] is None


def test_every_column_of_a_pass_comes_back_from_the_csv(tmp_path):
    one = {name: number + 1 for number, name in enumerate(PassColumns.field_names())}
    one |= {"bound": "memory", "compile_cached": True, "counter": "callgrind"}
    row = {"case": "f()", "status": "error", "reason": "why", "failed_pass": "backward", "forward": one}
    benchmark.Results("run", rows=[row]).save(tmp_path / "a.csv")
    (back,) = benchmark.load(tmp_path / "a.csv").rows
    assert back["forward"] == one | {"wall_interval_us": None}
    assert back["failed_pass"] == "backward"


@pytest.mark.parametrize("kind", ["run", "ab", "compare", "overhead", "range", "minimize"])
def test_every_kind_explains_its_flags_and_keeps_unknown_ones(opperf, kind):
    result = benchmark.load(FIXTURES / f"{kind}.json")
    result.rows[0]["flags"] = ["recompile", "from-the-future"]
    result.save("flagged.json")
    assert f"recompile: {Flag.RECOMPILE.meaning}." in opperf("report", "flagged.json")[1]
    assert json.loads(opperf("report", "flagged.json", "-f", "json")[1])["rows"] == result.rows


def objects_in(value):
    """Yield the JSON objects within a value that are records, and not free mappings such as `ops_us`."""
    if isinstance(value, dict):
        if value.keys() & {"kind", "case", "wall_us", "calls", "torch", "limit", "range", "op", "device"}:
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.json")), ids=lambda path: path.stem)
def test_unknown_keys_survive_a_merge_at_every_depth(tmp_path, path):
    document = json.loads(path.read_text())
    for record in list(objects_in(document)):
        record["future"] = {"values": [1, None]}
    (tmp_path / "a.json").write_text(json.dumps(document))
    merged = benchmark.load(tmp_path / "a.json", tmp_path / "a.json")
    dated = {"created": document["created"]} if "created" in document else {}
    assert merged.rows == [row | dated for row in document["rows"]]
    assert merged.environments == document["environments"]
    kept = document.keys() - {"format", "kind", "rows", "environments", "notes"}
    assert {key: merged.header[key] for key in kept} == {key: document[key] for key in kept}


def test_a_record_gains_no_key_and_keeps_nulls_that_its_fields_refuse():
    saved = {"case": "f()", "reason": "backward: SIGSEGV", "flags": None, "gpu_state": {"sm_mhz": None}}
    row = from_json(saved, RunRow)
    assert row.flags == [] and as_json(row) == saved
    row.flags.append(Flag.BUSY)
    row.remove("reason")
    assert as_json(row) == {"case": "f()", "flags": ["busy"], "gpu_state": {"sm_mhz": None}}


def test_unknown_keys_survive_resuming(opperf):
    options = ("--pass", "forward", "-p", "python", "-r", "2", "-o", "a.json")
    opperf("relu(T([4]))", *options)
    document = json.loads(Path("a.json").read_text())
    for record in list(objects_in(document)):
        record["future"] = 1
    Path("a.json").write_text(json.dumps(document))
    assert opperf("relu(T([4]))", "neg(T([4]))", *options, "--resume")[0] == 0
    resumed = json.loads(Path("a.json").read_text())
    assert (resumed["future"], resumed["rows"][0], len(resumed["rows"])) == (1, document["rows"][0], 2)
    assert resumed["environments"] == document["environments"]
