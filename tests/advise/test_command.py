"""Whole searches. An operator that sleeps stands for a slow one, so no verdict rests on the machine's speed."""

import csv
import io
import json
import shlex

import pytest
import torch

import benchmark
from benchmark.comparison import stages
from benchmark.rules import spellings
from benchmark.tasks.advise import command

MINE = """
import time
import torch
import benchmark

def slow(x):
    return torch.ops.advised.slow(x)

torch.library.define("advised::slow", "(Tensor x) -> Tensor")
torch.library.impl("advised::slow", "CompositeImplicitAutograd", lambda x: time.sleep(0.004) or x.{body})

def model():
    class Net(torch.nn.Module):
        def forward(self, x):
            return slow(x + 1)
    return Net(), (torch.randn(8, 8),)

benchmark.spelling("mine.slow(x)", {instead!r}, {caveat!r})
"""


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(stages, "_CONFIRMING_ROUNDS", 5)
    monkeypatch.setattr(
        command, "SCREENING", command.SCREENING.with_slices(paired_round_us=1000).with_rounds(per_process=5)
    )


def advise(opperf, tmp_path, body, instead, *words, caveat=None):
    (tmp_path / "mine.py").write_text(MINE.format(body=body, instead=instead, caveat=caveat))
    status, out, err = opperf("advise", *words, "--load", "mine.py", "--threads", 1, "-f", "json")
    assert status == 0, err
    return json.loads(out)


def test_a_users_spelling_is_confirmed_with_what_differs_and_its_command_runs(opperf, tmp_path):
    result = advise(opperf, tmp_path, "where(x > 0, 0)", "x.relu()", "mine.slow(T([8, 8]))")
    row = result["rows"][0]
    assert (row["kind"], row["python"], row["suggestion"]) == ("spelling", "x.relu()", "x.relu() with x=T([8, 8])")
    assert row["caveat"] == "differs on values with NaN" and row["interval"][1] < 1 and row["max_error"] == 0
    assert min(row["ratio"], row["backward_ratio"]) <= row["both_ratio"] <= max(row["ratio"], row["backward_ratio"])
    assert opperf(*shlex.split(row["command"])[1:], "--pass", "forward")[0] == 0
    (tmp_path / "advice.json").write_text(json.dumps(result))
    assert "x.relu()" in opperf("report", "advice.json", "-o", "advice.html")[1]
    assert next(csv.DictReader(io.StringIO(opperf("report", "advice.json", "-f", "csv")[1])))["python"] == "x.relu()"


@pytest.mark.parametrize(
    ("body", "caveat", "is_kept"),
    [
        ("clamp(-1, 1)", "a caveat excuses no ordinary value", False),
        ("clamp(-50, 50)", None, False),
        ("clamp(-50, 50)", "for small values", True),
    ],
)
def test_what_agrees_only_on_the_given_values_needs_a_caveat_or_is_dropped(opperf, tmp_path, body, caveat, is_kept):
    result = advise(opperf, tmp_path, body, "x * 1", "mine.slow(T([8, 8]))", caveat=caveat)
    caveats = [row["caveat"] for row in result["rows"] if row["python"] == "x * 1"]
    assert bool(caveats) == is_kept and all("values around 100" in one for one in caveats)
    assert result["searched"][0]["tried"]["spelling"]


def test_a_models_call_is_named_by_its_line_and_confirmed_in_the_whole(opperf, tmp_path):
    rows = {row["kind"]: row for row in advise(opperf, tmp_path, "abs()", "x.abs()", "mine.model")["rows"]}
    assert rows["spelling"]["where"] == "Net (mine.py:7)" and rows["spelling"]["count"] == 1
    assert rows["combined"]["case"] == "mine.model" and rows["combined"]["max_error"] == 0


def test_a_python_user_takes_the_faster_module():
    class Net(torch.nn.Module):
        def forward(self, x):
            import time

            time.sleep(0.004)  # a trace leaves out all Python
            return torch.stack([row.exp() for row in x])

    net, x = Net(), torch.randn(64, 4)
    faster = benchmark.advise(net, args=(x,), threads=1).faster()
    with torch.profiler.profile() as profile:
        answer = faster(x + 1)
    assert [one.name for one in profile.events()].count("aten::exp") == 1 and net.training
    torch.testing.assert_close(answer, net(x + 1))


def test_a_dump_is_searched_until_the_budget_ends(opperf):
    with torch.profiler.profile(record_shapes=True) as profile:
        torch.ones(8, 8).tanh().sum()
    profile.export_chrome_trace("trace.json")
    status, out, _ = opperf("advise", "trace.json", "--budget", 0.001)
    assert status == 1 and "The budget did not reach 3 more" in out


def test_a_case_that_does_not_run_is_named(opperf):
    status, out, _ = opperf("advise", "mm(T([4]), T([4]))")
    assert status == 1 and "Could not run mm(T([4]), T([4]))" in out and "matrix" in out


@pytest.mark.parametrize(("name", "hint"), [("absent.json", "no such file"), ("calls.txt", "--cases")])
def test_a_file_that_is_no_trace_gets_its_hint(opperf, tmp_path, name, hint):
    (tmp_path / "calls.txt").write_text("relu(T([4]))")
    status, _, err = opperf("advise", name)
    assert status == 2 and hint in err.lower()


@pytest.mark.parametrize(("backward", "both", "is_warned"), [(30, 2.1, True), (3, 0.8, False)])
def test_a_slower_backward_is_spelt_out(opperf, tmp_path, backward, both, is_warned):
    row = {"case": "f(x)", "kind": "spelling", "suggestion": "g(x)", "original": "f(x)", "python": "g(x)", "ratio": 0.1}
    row |= {"interval": [0.1, 0.2], "backward_ratio": backward, "backward_interval": [2, 40], "both_ratio": both}
    (tmp_path / "a.json").write_text(json.dumps({"format": 1, "kind": "advise", "environments": {}, "rows": [row]}))
    out = opperf("report", "a.json")[1]
    assert f"both passes {both} times" in out and ("not for training" in out) == is_warned


def test_a_wrong_spelling_is_refused_at_once():
    with pytest.raises(ValueError, match="cannot read"):
        benchmark.spelling("x.relu()", "x.(")
    assert not spellings.USER_SPELLINGS
