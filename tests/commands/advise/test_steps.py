"""Whole searches for steps. A sleep stands for slow work, so no verdict rests on the machine's speed."""

import json
import shlex
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import benchmark
from benchmark.base.settings import Settings
from benchmark.commands.advise import steps
from benchmark.commands.advise.messages import Idea, StepProposal, StepTimes
from benchmark.models.cases import ScriptCase

FIXTURES = Path(__file__).parents[2] / "fixtures"
TRAIN = """
import sys, time, torch
from importlib import import_module

adam = import_module("torch.optim.adam")
for name in ("_single_tensor_adam", "_multi_tensor_adam"):
    setattr(adam, name, lambda *args, own=getattr(adam, name), **kwargs: time.sleep(0.03) or own(*args, **kwargs))
weight = torch.nn.Parameter(torch.ones(8))
optimizer = torch.optim.Adam([weight])

def step(x):
    optimizer.zero_grad()
    (weight * x).sum().backward()
    optimizer.step()

if __name__ == "__main__":
    for _ in range(int(sys.argv[1])):
        step(torch.ones(8))
        assert len(sys.argv) < 3 or not optimizer.param_groups[0]["fused"]
"""
READS = """
import time, torch

weight = torch.ones(8).to("mydevice").requires_grad_()
optimizer = torch.optim.SGD([weight], 0.1)
total = 0
while True:
    time.sleep(0.02)
    torch.mydevice._sleep(2e7)
    weight.grad = weight.detach().neg()
    optimizer.step()
    total += weight.detach().sum().item()
"""


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(steps, "_SCREENING_ROUNDS", 2)
    monkeypatch.setattr(steps, "_CONFIRMING_ROUNDS", 8)
    monkeypatch.setattr(steps, "LARGE_FAULT_SHARE", float("inf"))


def advise(opperf, tmp_path, script, *words):
    (tmp_path / "train.py").write_text(script)
    status, out, err = opperf("advise", "-f", "json", *words)
    assert status == 0, err
    return json.loads(out)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [("train.py", "--", "40"), ("train.step(T([8]))", "--load", "train.py", "--threads", 1)], ids=str
)
def test_a_step_gets_the_line_for_a_fused_optimizer(opperf, tmp_path, words):
    row = advise(opperf, tmp_path, TRAIN, *words)["rows"][0]
    assert (row["kind"], row["where"]) == ("optimizer", "train.py:9")
    assert row["python"] == "optimizer = torch.optim.Adam([weight], fused=True)"
    assert row["interval"][1] < 1 and row["max_error"] < 1e-5
    assert shlex.split(row["command"])[:3] == ["opperf", "advise", words[0]]
    assert row["command"].endswith(" -- 40") == (words[0] == "train.py")


@pytest.mark.slow
def test_a_change_with_which_the_script_fails_is_no_suggestion(opperf, tmp_path):
    result = advise(opperf, tmp_path, TRAIN, "train.py", "--", "1000", "refuse")
    assert not any("fused" in row["python"] for row in result["rows"])
    assert any("fused" in note and "train.py:19: AssertionError" in note for note in result["notes"])


@pytest.mark.slow
def test_a_needless_wait_for_an_accelerator_is_found_with_its_line(opperf, tmp_path):
    result = advise(opperf, tmp_path, READS, "train.py", "--load", FIXTURES / "queued_device.py")
    (row,) = (row for row in result["rows"] if row["kind"] == "synchronisation")
    assert (row["where"], row["device"]) == ("train.py:12", "mydevice")
    assert row["python"] == "total += weight.detach().sum().detach().double()"


@pytest.mark.parametrize(("kept_us", "interval"), [(100, None), (80, (0.5, 0.8))])
def test_a_gain_must_hold_without_page_faults_too(monkeypatch, kept_us, interval):
    def take_rounds(self, bench, launch, variants, rounds, keeps_pages=False):
        return StepTimes([{(): 100, ("foreach",): kept_us if keeps_pages else 50}] * rounds)

    monkeypatch.setattr(steps.StepSearch, "_take_rounds", take_rounds)
    search = steps.StepSearch(ScriptCase(name="train.py"), Settings(), 60)
    proposal = StepProposal("foreach", "optimizer", Idea(), "", "")
    search._confirm(Mock(is_over=False), {("foreach",): proposal}, is_on_cpu=True)
    assert [gain.interval for gain in search.gains] == ([pytest.approx(interval)] if interval else [])
    assert any("not confirmed" in note for note in search.notes) == (interval is None)


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["absent.py"], "no such file"),
        (["train.py", "relu(T([4]))"], "by itself"),
        (["train.py", "--dtype", "bf16"], "runs unchanged"),
        (["relu(T([4]))", "--script-args", "1"], "only a script"),
    ],
)
def test_wrong_use_of_a_script_gets_one_line(opperf, tmp_path, words, hint):
    (tmp_path / "train.py").write_text(TRAIN)
    status, _, err = opperf("advise", *words)
    assert status == 2 and hint in err and len(err.splitlines()) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*quantize", "ignore:no change of the module")
def test_int8_weights_are_taken_only_by_name():
    class Net(nn.Sequential):
        def forward(self, x):
            time.sleep(0 if isinstance(self[0], torch.ao.nn.quantized.dynamic.Linear) else 0.02)
            return super().forward(x)

    net, x = Net(nn.Linear(32, 32)), torch.randn(4, 32)
    advice = benchmark.advise(net, args=(x,), threads=1, budget=90)
    (row,) = (row for row in advice.rows if row["suggestion"] == "int8")
    assert row["lowers_precision"] and 0 < row["relative_error"] < 0.1 and "standard deviation" in str(advice)
    assert type(advice.faster(lower_precision=True)[0]) is nn.Linear
    with torch.no_grad():
        assert float((advice.faster(weights="int8")(x) - net(x)).abs().max()) == pytest.approx(row["max_error"], 0.01)
    with pytest.raises(ValueError, match="not confirmed"):
        advice.faster(weights="int4")
