"""`ab` with real workers. The slowdowns are so large that no verdict hangs on the machine's noise."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

MINE = Path(__file__).parents[2] / "fixtures" / "mine.py"


def verdicts(opperf, *words):
    status, out, err = opperf("ab", *words, "--ctx", "cpu", "-f", "json")
    assert out, err
    return status, json.loads(out)["rows"]


def test_more_work_is_slower_is_explained_and_trips_the_gate(opperf):
    longer = "neg(" * 8 + "relu(T([64]))" + ")" * 8
    status, rows = verdicts(opperf, "relu(T([64]))", longer, "--fail-on-slower")
    assert status == 1
    assert [(row["pass"], row["verdict"], row["max_error"]) for row in rows] == [
        ("forward", "slower", 0),
        ("backward", "slower", 0),
    ]
    assert all(row["confirmed"] and row["confidence"] == 0.975 for row in rows)
    assert "aten::neg 0 → 8" in rows[0]["explanation"][0]
    assert shlex.split(rows[0]["command"])[:4] == ["opperf", "ab", "relu(T([64]))", longer]


def test_a_wrong_answer_is_a_mismatch_and_never_a_speed_up(opperf):
    status, rows = verdicts(opperf, "gelu(T([64]))", "relu(T([64]))")
    assert status == 1
    assert [(row["verdict"], row["ratio"]) for row in rows] == [("mismatch", None)] * 2
    assert rows[0]["max_error"] > 0.1


@pytest.mark.parametrize(
    "words",
    [
        ["gelu(T([64]))", "relu(T([64]))", "--no-check"],
        ["rand_like(T([64]))", "randn_like(T([64]))"],
        ["log(T([64]))", "mul(log2(abs(T([64]))), 0.6931471805599453)"],
        ["floor(T([999], values=(0, 4)))", "--b", "dtype=bf16"],
    ],
)
def test_what_is_no_mismatch(opperf, words):
    status, (row,) = verdicts(opperf, *words, "--pass", "forward", "--metric", "memory")
    assert status == 0
    assert row["verdict"] in ("same", "faster", "slower")


def test_a_crash_between_turns_is_blamed_on_the_right_side(opperf):
    _, rows = verdicts(opperf, "relu(T([4]))", "mine.dies_later(T([4]))", "--load", MINE, "--pass", "forward")
    assert [(row["verdict"], row["statuses"]) for row in rows] == [("failed", ["ok", "crashed"])]


@pytest.mark.slow
def test_another_python_that_has_only_torch_runs_in_lock_step(opperf, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    (packages,) = tmp_path.glob("other/lib/*/site-packages")
    needed = ("torch", "functorch", "typing_extensions", "sympy", "mpmath", "nvidia", "filelock", "networkx")
    for entry in Path(torch.__file__).parent.parent.iterdir():
        if entry.name.startswith(needed):
            (packages / entry.name).symlink_to(entry)
    calls = ["mine.by_mode(T([4]))", *(f"mine.broken_by_mode(T([4]), '{how}')" for how in ("raises", "hangs", "wrong"))]
    Path("cases.txt").write_text("\n".join(calls))
    sides = ["--b", "python=other", "--b", "env.MODE=slow", "--load", MINE]
    _, rows = verdicts(
        opperf, "--cases", "cases.txt", *sides, "--pass", "forward", "--timeout", 3, "--metric", "memory"
    )
    assert [row["verdict"] for row in rows] == ["same", "failed", "slower", "mismatch"]
    assert "--b python=other --b env.MODE=slow" in rows[0]["command"]


def test_settings_of_the_process_put_the_sides_in_separate_ones(opperf):
    words = ["mine.threads(T([4]), 1)", "mine.threads(T([4]), 2)", "--a", "threads=1", "--b", "threads=2"]
    status, (row,) = verdicts(opperf, *words, "--load", MINE, "--pass", "forward", "--threshold", "900%")
    assert (status, row["statuses"], row["a"]["threads"], row["b"]["threads"]) == (0, ["ok", "ok"], 1, 2)
    rounds = len(row["round_ratios"])
    assert row["interval_covers"] == f"{rounds} rounds in {rounds} processes"  # sharing one, it would last three


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ([], "say what differs"),
        (["--b", "dtpye=f16"], "did you mean dtype"),
        (["--b", "dtype"], "KEY=VALUE"),
        (["--b", "python=/no/such/python"], "no such program"),
        (["--b", "dtype=f16", "--fail-on", "slow"], "did you mean slower"),
    ],
)
def test_a_mistake_gets_one_line(opperf, words, hint):
    status, _, err = opperf("ab", "relu(T([4]))", *words)
    assert (status, err.count("\n")) == (2, 1)
    assert hint in err
