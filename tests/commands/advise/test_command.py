"""Whole searches. An operator that sleeps stands for a slow one, so no verdict rests on the machine's speed."""

import csv
import io
import json
import math
import shlex

import pytest
import torch

import benchmark
from benchmark.commands.advise import calls, command
from benchmark.comparison import stages
from benchmark.rules import rewrites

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


def test_a_users_spelling_is_confirmed_and_its_command_runs(opperf, tmp_path):
    result = advise(opperf, tmp_path, "clamp(min=0)", "x.relu()", "mine.slow(T([8, 8]))")
    row = result["rows"][0]
    assert (row["kind"], row["python"], row["suggestion"]) == ("spelling", "x.relu()", "x.relu() with x=T([8, 8])")
    assert row["caveat"] == "its gradient differs at ties or zeros" and row["interval"][1] < 1 and row["max_error"] == 0
    assert min(row["ratio"], row["backward_ratio"]) <= row["both_ratio"] <= max(row["ratio"], row["backward_ratio"])
    assert opperf(*shlex.split(row["command"])[1:], "--pass", "forward")[0] == 0
    (tmp_path / "advice.json").write_text(json.dumps(result))
    assert "x.relu()" in opperf("report", "advice.json", "-o", "advice.html")[1]
    assert next(csv.DictReader(io.StringIO(opperf("report", "advice.json", "-f", "csv")[1])))["python"] == "x.relu()"


@pytest.mark.parametrize(
    ("body", "instead", "inputs", "where"),
    [
        ("clamp(-50, 50)", "x * 1", "T([8, 8])", "values"),
        ("clamp(-1e20, 1e20)", "x * 1", "T([8, 8], values=(0, 1))", "values"),
        ("where(x > 0, 0)", "x.relu()", "T([8, 8])", "values with NaN"),
        ("sum(1)", "x.sum(1, dtype=i32).long()", "T([8, 8], i32)", "integers"),
        ("sum()", "x.count_nonzero()", "T([8, 8], u8, values=(0, 2))", "integers"),
    ],
)
@pytest.mark.slow
def test_what_differs_on_any_value_of_its_dtype_is_no_suggestion(opperf, tmp_path, body, instead, inputs, where):
    result = advise(opperf, tmp_path, body, instead, f"mine.slow({inputs})", caveat="a caveat excuses nothing")
    assert "spelling" not in [row["kind"] for row in result["rows"]]
    assert any("is no suggestion" in note and where in note for note in result["notes"])


@pytest.mark.slow
def test_a_trace_of_a_gpu_is_refused_on_a_cpu_unless_that_is_asked_for(opperf, tmp_path):
    with torch.profiler.profile(record_shapes=True) as profile:
        torch.ones(8, 8).tanh()
    profile.export_chrome_trace("trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    kernel = {"ph": "X", "cat": "kernel", "name": "tanh_kernel", "pid": 0, "tid": 7, "ts": 1, "dur": 1, "args": {}}
    (tmp_path / "trace.json").write_text(json.dumps(trace | {"traceEvents": [*trace["traceEvents"], kernel]}))
    if not torch.cuda.is_available():
        status, _, err = opperf("advise", "trace.json", "--budget", 0.001)
        assert status == 2 and "--ctx cpu" in err
    assert opperf("advise", "trace.json", "--budget", 0.001, "--ctx", "cpu")[0] == 1


@pytest.mark.slow
def test_a_models_call_is_named_by_its_line_and_confirmed_in_the_whole(opperf, tmp_path):
    rows = {row["kind"]: row for row in advise(opperf, tmp_path, "abs()", "x.abs()", "mine.model")["rows"]}
    assert rows["spelling"]["where"] == "Net (mine.py:7)" and rows["spelling"]["count"] == 1
    assert rows["combined"]["case"] == "mine.model" and rows["combined"]["max_error"] == 0


@pytest.mark.slow
def test_a_python_user_takes_the_faster_module():
    class Net(torch.nn.Module):
        def forward(self, x):
            return torch.stack([row.exp() for row in x])

    net, x = Net(), torch.randn(512, 4)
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


@pytest.mark.parametrize(
    ("backward", "ratio", "both", "is_warned"),
    [(30, 2.1, "2.1 times slower", True), (3, 0.8, "1.25 times faster", False)],
)
def test_a_slower_backward_is_spelt_out(opperf, tmp_path, backward, ratio, both, is_warned):
    row = {"case": "f(x)", "kind": "spelling", "suggestion": "g(x)", "original": "f(x)", "python": "g(x)", "ratio": 0.1}
    row |= {"interval": [0.1, 0.2], "backward_ratio": backward, "backward_interval": [2, 40], "both_ratio": ratio}
    (tmp_path / "a.json").write_text(json.dumps({"format": 1, "kind": "advise", "environments": {}, "rows": [row]}))
    out = opperf("report", "a.json")[1]
    assert f"both passes together are {both}" in out and ("not for training" in out) == is_warned


def test_a_wrong_spelling_is_refused_at_once():
    with pytest.raises(ValueError, match="cannot read"):
        benchmark.spelling("x.relu()", "x.(")
    assert not rewrites.USER_REWRITE_RULES


LOSS = """
import time
import torch
import benchmark

def slow(x, labels):
    time.sleep(0.004)
    return torch.nn.functional.cross_entropy(x, labels)

benchmark.spelling(
    "mine.slow(x, y) with x=T([8, 8]), y=T([8], i64, values=(0, 8))", "-x.log_softmax(1).gather(1, y[:, None]).mean()"
)
"""


@pytest.mark.slow
def test_a_rewrite_of_a_loss_must_ignore_the_labels_that_the_loss_ignores(opperf, tmp_path, monkeypatch):
    # Every second step is tried, however long it takes. A cast to bfloat16 must not excuse the rewrite before it.
    monkeypatch.setattr(calls, "_WORTH_A_SECOND_STEP", math.inf)
    monkeypatch.setattr(calls, "_MOST_SCREENED", 30)
    monkeypatch.setattr(calls, "_MOST_VETTED", 30)
    (tmp_path / "mine.py").write_text(LOSS)
    call = "mine.slow(T([8, 8]), T([8], i64, values=(0, 8)))"
    result = json.loads(opperf("advise", call, "--load", "mine.py", "--threads", 1, "-f", "json")[1])
    assert not any("gather" in row["python"] for row in result["rows"])
    assert any("gather" in note and "labels of -100" in note for note in result["notes"])
