"""`model` on unchanged training scripts, with real workers."""

import json
import shlex
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

LOOPS = Path(__file__).parents[2] / "fixtures" / "scripts" / "loops.py"
RANKS = LOOPS.with_name("ranks.py")


def profile(opperf, *arguments, runs=3):
    status, out, err = opperf("model", LOOPS, "-r", runs, "-f", "json", "--", *arguments)
    assert status == 0, err
    assert "the script's own" not in out + err
    result = json.loads(out)
    return result, {(row["op"], row["phase"]): row for row in result["rows"]}


def calls(row):
    return tuple(row[direction] and row[direction]["calls"] for direction in ("forward", "backward"))


def test_a_step_holds_all_passes_of_an_accumulated_gradient_and_every_row_has_a_bound(opperf):
    result, rows = profile(opperf, "accumulating")
    assert calls(rows["linear", None]) == (6, 6) and calls(rows["sqrt", "optimizer"]) == (4, None)
    assert ("sqrt", None) not in rows and rows["linear", None]["line"].endswith("loops.py:21")
    assert rows["linear", None]["forward"]["flops"] == 3 * 2 * 64 * (16 * 32 + 32 * 4)
    assert all(row[name]["bound"] for row in result["rows"] for name in ("forward", "backward") if row[name])
    (summary,) = result["models"]
    assert [part["name"] for part in summary["phases"]] == ["forward", "backward", "optimizer", "outside operators"]
    assert sum(part["wall_us"] for part in summary["phases"]) == pytest.approx(summary["wall_us"], rel=0.01)
    assert summary["train"] and shlex.split(summary["command"])[-2:] == ["--", "accumulating"]


def test_the_rarest_optimizer_ends_a_step(opperf):
    _, rows = profile(opperf, "adversarial")
    assert calls(rows["mean", None]) == (3, 3) and calls(rows["sqrt", "optimizer"]) == (4, None)


def test_a_closure_is_not_the_optimizers_work(opperf):
    _, rows = profile(opperf, "closure")
    assert calls(rows["mse_loss", None]) == (2, 2) and ("randn", None) in rows
    assert ("dot", "optimizer") in rows and not {("dot", None), ("linear", "optimizer")} & rows.keys()


def test_a_hand_written_update_counts_as_the_optimizer(opperf):
    _, rows = profile(opperf, "by_hand")
    assert calls(rows["add_", "optimizer"]) == (4, None) and ("roll", None) in rows


def test_a_moving_average_counts_as_the_optimizer_and_a_batch_or_a_metric_does_not(opperf):
    _, rows = profile(opperf, "averaging")
    assert calls(rows["copy_", "optimizer"]) == (4, None) and ("linalg.vector_norm", None) not in rows
    assert calls(rows["linear", None]) == (6, 1) and {("argmax", None), ("clamp", "optimizer")} <= rows.keys()
    assert {("div_", None), ("clone", None)} <= rows.keys() and not {
        ("mul", None),
        ("linear", "optimizer"),
    } & rows.keys()


def test_a_script_is_stopped_without_a_trace(opperf):
    Path("best.pt").write_text("a week of training")
    result, rows = profile(opperf, "epochs", runs=40)
    assert Path("best.pt").read_text() == "a week of training" and "best.pt" in result["notes"][0]
    assert not Path("unwound").exists() and not Path("at-exit").exists()
    states = [Path(f"/proc/{file.name[7:]}/stat") for file in Path().glob("worker-*")]
    assert states and all(not state.exists() or ") Z " in state.read_text() for state in states)
    (summary,) = result["models"]
    assert summary["phases"][-1]["name"] == "loading data" and summary["unusual_steps"] >= 1
    assert summary["loop_us"] > summary["wall_us"]
    assert calls(rows["linear", None]) == (2, 2) and ("argmax", None) not in rows


def test_a_short_script_is_run_again(opperf):
    result, rows = profile(opperf, "short", 3)
    assert rows["linear", None]["backward"]["bound"] and "ends after 3 steps" in result["notes"][0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "short", 0], "ended without a training step"),
        (["--", "short", 1], "ended after 1 step, which is too few"),
        (["--", "failing", 2], "failed after 2 steps, at loops.py:108: ValueError: the loss is NaN"),
        (["--", "complaining"], "exited before its first step: loops.py: error: no such flag"),
        (["--dtype", "bf16"], "a script runs unchanged, so --dtype does not apply"),
        (["--batch", 2], "put its own arguments after --"),
    ],
)
def test_what_cannot_be_profiled_gets_one_line(opperf, words, message):
    status, out, err = opperf("model", LOOPS, *words)
    assert (status, out) == (2, "") and message in err.splitlines()[-1]


@pytest.mark.parametrize(("steps", "is_measured"), [(4, False), (5, True)])
def test_a_failure_of_a_later_run_is_not_blamed_on_the_script(opperf, steps, is_measured):
    Path("once.py").write_text(
        "import os, torch\nos.mkdir('run')\nweight = torch.ones(4, requires_grad=True)\n"
        f"for _ in range({steps}):\n    weight.sum().backward()\n"
    )
    status, out, err = opperf("model", "once.py", *(["--warmup", 1, "-r", 1] if is_measured else []))
    assert (status == 0) == is_measured and ("The parts of a step" in out) == is_measured
    text = " ".join((out + err).split())
    assert "opperf started it again" in text and "FileExistsError" in text


def test_rank_0_of_a_spawned_script_is_profiled_and_no_rank_changes_a_file(opperf):
    for name in ("settings.txt", "rank1.pt"):
        Path(name).write_text("old")
    status, out, err = opperf("model", RANKS, "-r", 3, "--threads", 1, "-f", "json", "--", 2)
    assert status == 0, err
    result = json.loads(out)
    assert "rank 0 of 2" in result["notes"][0]
    assert any(row["shape"].startswith("[8, 16], [4, 16]") for row in result["models"][0]["shapes"])
    assert [calls(row)[0] for row in result["rows"] if row["op"] == "copy_"] == [None]  # DDP's, in backward
    assert [Path(name).read_text() for name in ("settings.txt", "rank1.pt")] == ["old", "old"]


def test_a_script_for_torchrun_runs_as_one_rank(opperf):
    status, out, err = opperf("model", RANKS, "-r", 3)
    assert status == 0 and "allreduce" in out and "needs torchrun" in out, err


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [("model", ["--failing"], "failed in rank 1: ValueError: no second shard"), ("advise", [], "in 2 processes")],
)
def test_what_goes_wrong_with_ranks_gets_one_line(opperf, command, arguments, message):
    status, _, err = opperf(command, RANKS, "--threads", 1, "--", 2, *arguments)
    assert status == 2 and message in err.splitlines()[-1]


def test_the_time_of_page_faults_is_given(opperf):
    Path("large.py").write_text(
        "import torch\nweight = torch.ones(2**24, requires_grad=True)\nwhile True:\n    weight.neg().sum().backward()\n"
    )
    status, out, err = opperf("model", "large.py", "-r", 2, "--warmup", 1, "-f", "json")
    assert status == 0, err
    (summary,) = json.loads(out)["models"]
    assert 0 < summary["page_fault_us"] <= summary["wall_us"]
