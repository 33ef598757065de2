"""`run`, `ab` and `model` on functions that do a whole training step, with real workers."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch

import benchmark

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
LOAD = ["--load", FIXTURES / "trainer.py", "--ctx", "cpu", "--threads", 1, "-f", "json"]
SETTINGS = {"ctx": "cpu", "threads": 1}


def call(name):
    return f"trainer.{name}(trainer.x, trainer.y)"


@pytest.fixture
def trainer(monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES)
    yield importlib.import_module("trainer")
    del sys.modules["trainer"]


@pytest.mark.parametrize(
    "subject",
    [call("step"), "trainer.whole", "trainer.with_objects(trainer.net, trainer.adam, T([32, 16]), trainer.y)"],
)
def test_run_and_model_take_a_step_as_one_whole(opperf, subject):
    status, out, err = opperf("run", subject, "-r", 3, *LOAD)
    assert status == 0, err + out
    (row,) = json.loads(out)["rows"]
    assert row["forward"]["wall_us"] > 0 and row["backward"] is None and "whole-step" in row["flags"]

    status, out, err = opperf("model", subject, "-r", 2, *LOAD[:-2])
    assert status == 0, err
    assert "a whole training step" in out and "inference" not in out
    assert any(line.split()[:2] == ["sqrt", "optimizer"] for line in out.splitlines())


def test_ab_tells_equal_steps_on_one_model_from_other_ones(opperf):
    right, wrong = ["fused", "reordered"], ["higher_rate", "without_update", "without_zeroing"]
    _, out, err = opperf("ab", *map(call, ["step", *right, *wrong]), "--metric", "memory", *LOAD)
    rows = json.loads(out)["rows"]
    assert [row["verdict"] == "mismatch" for row in rows] == [False] * len(right) + [True] * len(wrong), err
    assert all(row["ratio"] for row in rows[: len(right)])


def test_ab_sees_a_moving_average_or_a_scheduler_that_is_dropped(opperf):
    sides = [
        f"trainer.with_extras(trainer.x, trainer.y{rest})" for rest in ("", ", 'mul'", ", None", ", 'lerp', False")
    ]
    rows = json.loads(opperf("ab", *sides, "--metric", "memory", *LOAD)[1])["rows"]
    assert [row["verdict"] == "mismatch" for row in rows] == [False, True, True]
    assert "moving averages" in rows[1]["reason"] and "learning rates" in rows[2]["reason"]


def test_ab_sees_a_moving_average_in_a_dictionary_or_a_list(opperf):
    right = ["averages='listed'", "averages='module'", "by_hand=True"]
    wrong = ["averages=None", "decay=0.98", "'listed', 0.98"]
    sides = [f"trainer.with_shadows(trainer.x, trainer.y, {rest})" for rest in ["", *right, *wrong]]
    rows = json.loads(opperf("ab", *sides, "--metric", "memory", *LOAD)[1])["rows"]
    assert [row["verdict"] == "mismatch" for row in rows] == [False] * len(right) + [True] * len(wrong), rows
    assert all(row["ratio"] for row in rows[: len(right)])


def test_verify_says_that_it_takes_no_step(opperf):
    status, _, err = opperf("verify", call("step"), call("fused"), *LOAD)
    assert status == 2 and "a whole training step, which only run, ab" in err


def test_an_optimizer_keeps_its_models_weights_on_the_way_to_a_worker(trainer):
    with_objects = trainer.net, trainer.adam, trainer.x, trainer.y
    for function, args in [(trainer.step, with_objects[2:]), (trainer.with_objects, with_objects)]:
        assert [row["status"] for row in benchmark.run(function, args=args, runs=3, **SETTINGS).rows] == ["ok"]
        rows = benchmark.model(function, args=args, runs=2, **SETTINGS).rows
        assert [row["forward"]["calls"] for row in rows if row["op"] == "sqrt"] == [6]


def test_a_second_optimizer_of_an_imported_model_trains_that_model(trainer):
    fused = torch.optim.AdamW(trainer.net.parameters(), fused=True)

    def step(x, y):
        return trainer.with_objects(trainer.net, fused, x, y)

    (row,) = benchmark.ab(trainer.step, step, args=(trainer.x, trainer.y), metric="memory", **SETTINGS).rows
    assert row["verdict"] != "mismatch" and row["ratio"]


def test_in_the_callers_process_a_step_trains_nothing(trainer):
    before = {name: tensor.clone() for name, tensor in trainer.net.state_dict().items()}
    (row,) = benchmark.ab(trainer.step, trainer.fused, args=(trainer.x, trainer.y), isolate=False).rows
    assert row["verdict"] != "mismatch" and row["ratio"]
    torch.testing.assert_close(trainer.net.state_dict(), before, rtol=0, atol=0)
    assert not trainer.adam.state and all(weight.grad is None for weight in trainer.net.parameters())


def test_an_optimizer_of_other_weights_is_refused(trainer):
    stray = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
    (row,) = benchmark.run(trainer.with_objects, args=(trainer.net, stray, trainer.x, trainer.y), **SETTINGS).rows
    assert row["status"] == "error" and "holds other weights than its model" in row["reason"]


def test_a_schedule_with_an_end_does_not_run_out(opperf):
    Path("cycle.py").write_text(
        "import torch\nweight = torch.ones(4, requires_grad=True)\nsgd = torch.optim.SGD([weight])\n"
        "schedule = torch.optim.lr_scheduler.OneCycleLR(sgd, 0.1, total_steps=10)\n"
        "def step():\n    sgd.zero_grad()\n    weight.sum().backward()\n    sgd.step()\n    schedule.step()\n"
    )
    status, out, err = opperf("ab", "cycle.step()", "cycle.step()", "-r", 40, "--load", "cycle.py", *LOAD[2:-2])
    assert status == 0 and "Tried to step" not in out, err + out
    assert "whole-step" in out and "grad mode" not in out
