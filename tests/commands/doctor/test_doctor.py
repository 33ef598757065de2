import json
from pathlib import Path

import pytest

from benchmark.commands.doctor import command, machine
from benchmark.process.nvml import GpuState

LYING = """
import torch
from benchmark.commands.doctor.worker import known_answers
wait, mm = known_answers.wait, torch.mm
known_answers.wait = lambda tensor, us: wait(tensor, us / 2)
torch.mm = lambda a, b: mm(a, b) + (a.dtype == torch.float32)
"""


@pytest.fixture
def verdicts(opperf, monkeypatch):
    monkeypatch.setattr(command, "_ON_ANY_DEVICE", ())
    monkeypatch.setattr(command, "_ON_A_CPU", ("numpy",))

    def run(*words):
        status, out, _ = opperf("doctor", "--ctx", "cpu", "--budget", 600, *words, "-o", "out.json", "-o", "out.html")
        assert opperf("report", "out.json")[1] == out
        return status, {row["check"]: row["verdict"] for row in json.loads(Path("out.json").read_text())["rows"]}

    return run


def test_known_answers_come_out_right(verdicts):
    _, found = verdicts()
    assert [found[check] for check in ("copy", "product", "profiler", "numpy")] == ["pass"] * 4
    assert {"noise", "quota", "governor", "compiler", "valgrind", "wait"} <= set(found)


def test_a_wrong_time_and_a_wrong_product_fail(verdicts, monkeypatch):
    monkeypatch.setattr(command, "_ON_A_CPU", ())
    Path("lying.py").write_text(LYING)
    status, found = verdicts("--load", "lying.py")
    assert status == 1 and {check for check in found if found[check] == "fail"} == {"wait", "product"}


def test_a_governor_and_turbo_get_their_cures(tmp_path, monkeypatch):
    for name, text in (("cpu0/cpufreq/scaling_governor", "powersave"), ("intel_pstate/no_turbo", "0")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "CPUS", tmp_path)
    governor, turbo = machine.clocks()
    assert (governor.verdict, turbo.verdict) == ("warn", "warn")
    assert "-g performance" in governor.reason and "write 1" in turbo.reason


def test_noise_and_a_gpus_state_are_judged():
    assert [machine.noise([20] * quick + [32] * (100 - quick)).verdict for quick in (95, 40)] == ["pass", "warn"]
    well = GpuState(1980, 1980, 2619, 40, (), 0)
    assert machine.gpu(well, [well]).verdict == "pass"
    found = machine.gpu(well._replace(other_processes=1), [well._replace(sm_mhz=600, reasons=("temperature",))])
    assert found.verdict == "warn" and "1 other process" in found.reason and "temperature" in found.reason
