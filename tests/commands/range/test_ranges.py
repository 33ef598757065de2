"""`range` and `minimize` with real workers. The slowdown is so large that nothing hangs on the machine's noise."""

import json
from pathlib import Path

import pytest
import torch

NETS = ("--load", Path(__file__).with_name("nets.py"), "--ctx", "cpu")


def saved(name="out.json"):
    return json.loads(Path(name).read_text())


def test_minimize_finds_the_slow_node_despite_a_crash_and_its_file_reproduces_it(opperf):
    backends = "eager,nets.slow_sin_crashing_cos"
    words = ("--backend", backends, "--threshold", "1000%", "--save", "found", "-o", "out.json", "-o", "out.csv")
    status, out, err = opperf("minimize", "nets.net", *NETS, *words)
    (row,), (failed,) = saved()["rows"], saved()["failed"]
    assert status == 1 and "compiling nodes" in err
    assert (row["range"], row["ops"], row["share"], row["confirmed"]) == ([3, 3], ["sin"], 1, True)
    assert row["inside"]["interval_covers"] == "12 rounds in 4 processes" and saved()["confirming_lowerings"] >= 6
    assert failed["range"] == [6, 6] and "SIGABRT" in failed["reason"] and "SIGABRT" in out
    assert "inside_ratio_low" in Path("out.csv").read_text()
    assert opperf("report", "out.json")[1] == out

    status, out, _ = opperf("range", row["file"], *NETS, "--backend", "nets.slow_sin", "-o", "again.json")
    (again,) = saved("again.json")["rows"]
    assert (status, again["ops"], again["verdict"], again["max_error"]) == (0, ["sin"], "slower", 0)
    assert "in f32[2,8]" in out and "15 rounds in 5 processes" in out


def test_minimize_finds_the_first_wrong_node(opperf):
    words = ("--backend", "eager,nets.wrong_tanh", "--on", "mismatch", "--batch", 5, "--save", ".", "-o", "out.json")
    status, out, _ = opperf("minimize", "nets.net", *NETS, *words)
    (row,) = saved()["rows"]
    assert (status, row["range"], row["verdict"]) == (1, [5, 5], "mismatch")
    assert "--sweep batch=5 --range 5,5" in out
    program = torch.export.load("nodes-5-5.pt2")
    (real,), _ = program.example_inputs
    assert real.shape == (5, 8) and torch.equal(program.module()(real)[0], real.tanh())


@pytest.mark.slow
def test_minimize_names_the_module_that_verify_names(opperf):
    words = ("--backend", "eager,nets.wrong_tanh", "--on", "mismatch", "-o", "out.json")
    out = opperf("minimize", "nets.layered", *NETS, *words)[1]
    assert saved()["rows"][0]["where"].startswith("1 (Tanh)") and "wrong by itself is 1 (Tanh)" in out


def test_a_budget_that_allows_nothing_names_nothing_and_says_why(opperf):
    status, out, _ = opperf("minimize", "nets.net", *NETS, "--backend", "nets.slow_sin", "--budget", "0.01")
    assert status == 1 and "compiled 0 ranges" in out and "too short" in out and "No range could be measured" in out


def test_a_model_that_cannot_be_exported_gets_one_line(opperf):
    status, out, err = opperf("range", "nets.branching", *NETS)
    assert (status, out, err.count("\n")) == (2, "", 1) and "torch.export cannot capture" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["minimize"], "name the two backends"),
        (["minimize", "--backend", "a,b,c"], "name the two backends"),
        (["minimize", "--backend", "eager,eager", "--budget", "0"], "budget must be"),
        (["minimize", "--backend", "eager,eager", "--on", "memory"], "unknown --on"),
        (["range", "--range", "9,2"], "FIRST,LAST"),
        (["range", "--dtype", "f32,f64"], "one value for each setting"),
        (["range", "--save", "taken"], "pass --force"),
    ],
)
def test_wrong_usage_is_refused_before_any_work(opperf, words, message):
    Path("taken").mkdir()
    Path("taken/nodes-1-2.pt2").touch()
    status, _, err = opperf(*words, "nets.net", *NETS)
    assert status == 2 and message in err
