"""The scheduler on a made-up GPU, which reports through NVIDIA's library and profiles as an H100 did."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

import benchmark
from benchmark.dumps import records
from benchmark.process import nvml
from benchmark.process.messages import MARKER, Profiled

H100_CONV2D = json.loads((Path(__file__).parents[1] / "fixtures" / "h100_conv2d.json").read_text())
H100_KERNELS_US = 4.128 + 2.145


def h100_profile(calls):
    found = []
    for call in range(calls):
        start, number = call * 10**6, call * 10**4
        found.append((records.ANNOTATION, MARKER, 1, start, 200_000, -1, 0, 0, number + 9999))
        for event in H100_CONV2D:
            source = {"cpu_op": records.OPERATOR, "kernel": records.KERNEL}.get(event["cat"], records.LAUNCH)
            times = start + 1000 + round(event["ts"] * 1000), round(event["dur"] * 1000)
            ids = event["correlation"] and event["correlation"] + number, event["external"] + number
            found.append((source, event["name"], 7 if source == records.KERNEL else 1, *times, -1, 0, *ids))
    return Profiled(found, [200.0] * calls, False)


@pytest.fixture
def gpu(machine, monkeypatch):
    state = SimpleNamespace(
        mhz=lambda: 1980, reasons=lambda: 0, pids=lambda: [one.pid for one in machine.workers if one.alive]
    )

    def unsupported(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    functions = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-0123-abcd": "handle"}.__getitem__,
        "nvmlDeviceGetClockInfo": lambda handle, clock: state.mhz() if clock == pynvml.NVML_CLOCK_SM else 2619,
        "nvmlDeviceGetMaxClockInfo": lambda handle, clock: 1980,
        "nvmlDeviceGetTemperature": lambda handle, sensor: 61,
        "nvmlDeviceGetCurrentClocksEventReasons": unsupported,  # as with an older driver
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda handle: state.reasons(),
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: [SimpleNamespace(pid=pid) for pid in state.pids()],
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    machine.accelerators, machine.profiled = ("cuda",), h100_profile(3)
    nvml._handle.cache_clear()
    yield state
    nvml._handle.cache_clear()


def run(*calls, **options):
    return benchmark.run(*calls, ctx="gpu", passes="forward", **options).rows


def test_a_row_has_its_kernels_time_and_the_gpus_state(gpu):
    (row,) = run("conv2d()")
    assert row["forward"]["op_us"] == pytest.approx(H100_KERNELS_US) and len(row["forward"]["kernels_us"]) == 2
    assert row["flags"] == []
    assert row["gpu_state"].items() >= {"sm_mhz": [1980, 1980], "temperature_c": [61, 61], "other_processes": 0}.items()


def test_no_worker_times_anything_once_it_has_profiled_or_lives_beside_another(machine, gpu):
    machine.scripts["a"] = lambda visit: alive.append(
        [one for one in machine.workers if one.alive and "ApplySettings" in one.requests]
    )
    alive = []
    benchmark.ab("a()", "b()", ctx="gpu")
    run("a()", "b()")
    profilers = [worker.requests for worker in machine.workers if "Profile" in worker.requests]
    later = {request for requests in profilers for request in requests[requests.index("Profile") :]}
    assert len(profilers) >= 5 and not later & {"TimeSlices", "TimeSingly", "TimeCpu", "Visit"}
    assert {len(workers) for workers in alive} == {1}  # a GPU in exclusive mode has room for one


def test_calls_whose_kernels_the_profiler_has_lost_are_left_out(machine, gpu):
    whole = h100_profile(4)
    lost = [record for record in whole.records if record[0] == records.KERNEL][:5]
    machine.profiled = whole._replace(records=[record for record in whole.records if record not in lost])
    assert run("conv2d()")[0]["forward"]["op_us"] == pytest.approx(H100_KERNELS_US)


def test_an_idle_gpu_is_warmed_up_before_it_is_timed(machine, gpu):
    clock = [345]
    gpu.mhz = lambda: clock[0]
    machine.while_warming = lambda: clock.__setitem__(0, min(clock[0] * 2, 1980))
    assert run("a()")[0]["gpu_state"]["sm_mhz"] == [1980, 1980]


def test_a_gpu_that_falls_back_to_its_idle_clock_is_flagged(machine, gpu):
    clock = [345]
    gpu.mhz = lambda: clock[0]
    machine.while_warming = lambda: clock.__setitem__(0, 1980)
    machine.scripts["a"] = lambda visit: clock.__setitem__(0, 345)
    with pytest.warns(UserWarning, match="throttled"):
        assert run("a()")[0]["gpu_state"]["reasons"] == ["idleness"]


def test_a_notebooks_own_context_is_no_other_user(gpu, monkeypatch):
    ours, gpu.pids = gpu.pids, lambda: [*ours(), os.getpid()]
    monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(is_initialized=lambda: True))
    assert run("a()")[0]["flags"] == []


def test_saved_runs_are_judged_by_both_times(machine, gpu):
    base = benchmark.run("a()", ctx="gpu", passes="forward")
    machine.scripts["a"] = lambda visit: setattr(visit, "call_us", 50)
    new = benchmark.run("a()", ctx="gpu", passes="forward")
    (row,) = benchmark.compare(base, new).rows
    assert (row["verdict"], row["metric"], row["other_time"]["ratio"]) == ("slower", "wall", 1)
    nights = [benchmark.run("a()", ctx="gpu", passes="forward", label=n) for n in range(4)]
    machine.scripts.clear()
    nights += [benchmark.run("a()", ctx="gpu", passes="forward", label=n) for n in range(4, 8)]
    assert [(row["metric"], row["verdict"]) for row in benchmark.history(*nights).rows] == [("wall", "faster")]


def test_throttled_rounds_are_dropped_and_taken_again(machine, gpu):
    hot = []

    def throttled_twice(visit):
        hot[:] = [visit.process in (0, 1)]
        visit.call_us = 30 if hot[0] else 10

    machine.scripts["a"] = throttled_twice
    gpu.mhz, gpu.reasons = (
        lambda: 700 if any(hot) else 1980,
        lambda: pynvml.nvmlClocksEventReasonHwThermalSlowdown * any(hot),
    )
    (row,) = run("a()")
    assert {piece["round"] for piece in row["forward"]["slices"]} == {2, 3, 4, 5}
    assert (row["forward"]["wall_us"], row["flags"]) == (10, [])
    assert (row["gpu_state"]["throttled_rounds"], row["gpu_state"]["reasons"]) == (2, ["temperature"])


def test_verbose_shows_a_throttled_round_being_replaced(machine, gpu, capsys):
    machine.scripts["a"] = lambda visit: setattr(gpu, "mhz", lambda: 700 if visit.process == 0 else 1980)
    gpu.reasons = lambda: pynvml.nvmlClocksEventReasonHwThermalSlowdown
    run("a()", verbose=True)
    assert capsys.readouterr().err.splitlines() == [
        "opperf: a() [cuda, float32], forward: In round 1, the GPU was throttled to 700 of 1980 MHz (temperature).",
        "opperf: a() [cuda, float32]: The GPU was throttled in 1 round. Adding round 5.",
        "opperf: a() [cuda, float32], forward: The GPU was throttled in 1 of 5 rounds. Those are dropped.",
    ]


def test_a_gpu_that_stays_throttled_is_flagged_and_the_usual_power_limit_is_not(gpu):
    gpu.mhz, gpu.reasons = lambda: 1700, lambda: pynvml.nvmlClocksEventReasonSwPowerCap
    assert run("a()")[0]["flags"] == []
    gpu.mhz = lambda: 900
    with pytest.warns(UserWarning, match="throttled during 1 of 1 row"):
        assert run("a()")[0]["flags"] == ["throttled"]


def test_a_clock_that_the_user_has_locked_is_no_throttling(gpu):
    gpu.mhz, gpu.reasons = lambda: 900, lambda: pynvml.nvmlClocksEventReasonApplicationsClocksSetting
    assert run("a()")[0]["flags"] == []


def test_another_user_is_noticed_and_our_own_worker_under_the_hosts_number_is_not(gpu):
    ours, gpu.pids = gpu.pids, lambda: [77]
    assert run("a()")[0]["flags"] == []
    gpu.pids = lambda: [*ours(), 77]
    with pytest.warns(UserWarning, match="Another process"):
        assert run("a()")[0]["flags"] == ["shared-gpu"]


def test_a_gpu_of_another_make_has_no_state(gpu, monkeypatch):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    (row,) = run("a()")
    assert row["status"] == "ok" and "gpu_state" not in row


@pytest.mark.parametrize("accelerators", [(), ("cuda",)])
def test_forks_inherit_a_compilers_imports_only_on_a_machine_without_a_gpu(machine, accelerators):
    machine.accelerators, machine.imports = accelerators, ["benchmark.backends.inductor_start"]
    benchmark.run("a()", ctx="cpu", passes="forward")
    assert any(worker.modules for worker in machine.workers) == (not accelerators)
