"""`overhead`, `--preload` and an out-of-tree device, with real workers."""

import contextlib
import csv
import ctypes.util
import io
import json
import shlex
from pathlib import Path

import pytest
import torch

from benchmark.base.errors import UsageError
from benchmark.base.settings import Launch, Settings
from benchmark.cli import main
from benchmark.commands.overhead import command
from benchmark.process.pool import Pool

EXAMPLES = Path(__file__).parents[3] / "examples"
DEVICE = ["--load", EXAMPLES / "mydevice.py", "--ctx", "mydevice"]
JEMALLOC = ctypes.util.find_library("jemalloc")


@pytest.fixture(scope="module")
def climbed(tmp_path_factory):
    """The exit status, the table, and the saved file of one ladder."""
    path = tmp_path_factory.mktemp("overhead") / "ladder.json"
    loads = ["--load", EXAMPLES / "my_rungs.py", "--load", Path(__file__).with_name("troubled_rungs.py")]
    rungs = ["--rung", "slow,wrong,raises,dies,checked,unit,device", "--table", "checked"]
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        patch.setattr(command, "PLAN", command.PLAN.with_rounds(count=3).with_slices(round_us=1000))
        status = main([str(word) for word in ["overhead", "relu", *loads, *DEVICE, *rungs, "-o", path]])
    return status, out.getvalue(), path


@pytest.fixture
def rows(climbed):
    return {row["rung"]: row for row in json.loads(climbed[2].read_text())["rows"]}


def test_a_rung_that_fails_costs_only_its_row(climbed, rows):
    assert climbed[0] == 1
    failed = {name: row["status"] for name, row in rows.items() if row["status"] != "ok"}
    assert failed == {"wrong": "mismatch", "raises": "error", "dies": "crashed"}
    assert all(rows[name]["wall_us"] is rows[name]["ratio"] is None for name in failed)
    assert set(rows) - set(failed) == {"plain", "slow", "checked", "unit", "device"}
    assert "error: ZeroDivisionError" in climbed[1]


def test_a_rung_is_given_against_the_plain_call(rows):
    plain, slow = rows["plain"], rows["slow"]
    assert (plain["case"], plain["op"], plain["threads"]) == ("relu(T([1, 1])) [plain]", "relu", 1)
    assert (plain["ratio"], plain["added_us"], plain["interval"]) == (1, 0, None)
    assert slow["added_us"] == pytest.approx(slow["wall_us"] - plain["wall_us"], rel=1e-4)
    assert slow["interval"][0] <= slow["ratio"] <= slow["interval"][1]
    assert slow["ratio"] > 10
    assert slow["max_error"] == 0


def test_the_device_is_a_rung_with_a_fit_of_its_own(rows):
    assert (rows["plain"]["device"], rows["device"]["device"], rows["device"]["max_error"]) == ("cpu", "mydevice", 0)
    assert {name for name, row in rows.items() if row.get("fit")} == {"plain", "device"}
    assert [size["call"] for size in rows["plain"]["fit"]["sizes"][:2]] == ["relu(T([1, 1]))", "relu(T([4, 4]))"]
    assert shlex.split(rows["device"]["command"])[:5] == ["opperf", "overhead", "relu(T([1, 1]))", "--ctx", "mydevice"]


def test_the_table_shows_the_extra_calls_inside_a_rung(climbed, rows):
    assert [name for name, row in rows.items() if "table" in row] == ["checked"]
    events = rows["checked"]["table"]
    assert {"aten::relu": 1, "aten::isnan": 1}.items() <= {event["name"]: event["calls"] for event in events}.items()
    assert events == sorted(events, key=lambda event: -event["self_cpu_us"])
    assert "aten::isnan" in climbed[1]


def test_results_export(opperf, climbed, rows):
    assert opperf("report", climbed[2])[1] == climbed[1]
    assert "| `unit` |" in opperf("report", climbed[2], "-f", "md")[1]
    records = list(csv.DictReader(io.StringIO(opperf("report", climbed[2], "-f", "csv")[1])))
    assert [record["rung"] for record in records] == list(rows)
    assert float(records[0]["fit_worst_error"]) == rows["plain"]["fit"]["worst_error"]


def test_results_compare_with_intervals(opperf, climbed):
    changed = json.loads(climbed[2].read_text())
    for row in changed["rows"]:
        if row["rung"] == "unit":
            row["wall_us"] *= 1000
            row["slices"] = [piece | {"time_us": piece["time_us"] * 1000} for piece in row["slices"]]
    Path("new.json").write_text(json.dumps(changed))
    found = json.loads(opperf("compare", climbed[2], "new.json", "-f", "json")[1])["rows"]
    moved = [row for row in found if row["ratio"] and row["ratio"] > 2]
    assert [row["case"] for row in moved] == ["relu(T([1, 1])) [unit]"]
    assert 1 < moved[0]["interval"][0] < 1000 < moved[0]["interval"][1]
    assert "--pass" not in moved[0]["command"]


@pytest.mark.slow
def test_run_and_ab_work_on_an_out_of_tree_device(opperf):
    calls = ["mm(T([4, 8], layout='transposed'), T([8, 2]))", "add_(T([8]), T([8]))"]
    status, out, err = opperf("run", *calls, *DEVICE, "--threads", 1, "-f", "json")
    assert status == 0, err
    for row in json.loads(out)["rows"]:
        assert (row["device"], row["status"]) == ("mydevice", "ok")
        assert all(row[name][key] > 0 for name in ("forward", "backward") for key in ("wall_us", "op_us"))
    _, out, _ = opperf("ab", calls[0], *DEVICE, "--a", "ctx=cpu", "--metric", "op", "-f", "json")
    assert [(row["statuses"], row["max_error"]) for row in json.loads(out)["rows"]] == [(["ok", "ok"], 0)] * 2
    assert all(row["ratio"] for row in json.loads(out)["rows"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_is_the_default_device(opperf):
    _, out, _ = opperf("overhead", "relu", "--rung", "device", "--no-fit", "-f", "json")
    assert [(row["device"], row["status"]) for row in json.loads(out)["rows"]] == [("cpu", "ok"), ("cuda", "ok")]


@pytest.mark.skipif(JEMALLOC is None, reason="needs jemalloc (Debian's libjemalloc2)")
@pytest.mark.slow
def test_a_preloaded_allocator_is_in_force_and_on_record(opperf):
    words = ["relu(T([4]))", "--ctx", "cpu", "--preload", JEMALLOC, "-p", "python", "--pass", "forward", "-r", 2]
    (row,) = json.loads(opperf("run", *words, "-f", "json")[1])["rows"]
    assert (row["status"], row["allocator"], row["preload"]) == ("ok", "system", JEMALLOC)
    assert f"--preload {JEMALLOC}" in row["command"]


def test_a_library_that_the_loader_ignores_is_refused():
    with Pool() as pool, pytest.raises(UsageError, match=r"cannot preload libnowhere\.so"):
        pool.resolve_settings(Launch(preload="libnowhere.so"), Settings("cpu"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["overhead", "--preload", "./libnowhere.so"], "cannot preload ./libnowhere.so: no such file"),
        (["run", "relu(T([1]))", "--preload", ""], "preload takes a library's path or name"),
        (["ab", "relu(T([1]))", "--b", "preload=./libnowhere.so"], "no such file"),
        (["overhead", "relu(T([1]"], "relu(T([1]"),
        (["overhead", "--threads", "0"], "threads must be"),
    ],
)
def test_wrong_usage_is_one_line(opperf, words, message):
    status, out, err = opperf(*words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
