"""What about a machine gets in the way of measuring, and what to change."""

from __future__ import annotations

import math
import os
import shlex
import shutil
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmark.analysis.best import full_speed_us, is_at_full_speed
from benchmark.base.files import system_text
from benchmark.base.settings import Settings
from benchmark.base.units import format_bytes, plural
from benchmark.base.vocabulary import DoctorVerdict
from benchmark.commands.doctor.format import FindingRow
from benchmark.measure import counting
from benchmark.process import cgroups, processes
from benchmark.process.cores import free_cores
from benchmark.process.nvml import GpuState

CPUS = Path("/sys/devices/system/cpu")
_STEADY = 0.8  # of the time at full speed


def finding(check: str, is_well: bool, reason: str, fix: str = "") -> FindingRow:
    return FindingRow(
        check=check,
        verdict=DoctorVerdict.PASS if is_well else DoctorVerdict.WARN,
        reason=reason if is_well or not fix else f"{reason}; {fix}",
    )


def other_work(cores: int) -> FindingRow:
    free = free_cores(cores)
    return finding(
        "other work",
        free >= cores,
        f"{free} of {plural(cores, 'core')} free",
        f"stop it, or use --threads {free}" if free else "stop it",
    )


def noise(references_us: Sequence[float]) -> FindingRow:
    if not references_us:
        return FindingRow(check="noise", verdict=DoctorVerdict.SKIPPED, reason="nothing was timed on the CPU")
    quick_us = full_speed_us(sorted(references_us))
    slow_us = [one for one in references_us if not is_at_full_speed(one, quick_us)]
    share = 1 - len(slow_us) / len(references_us)
    seen = f"a core ran at its full speed in {share:.0%} of the samples"
    seen += f", and else usually {statistics.median(slow_us) / quick_us:.1f} times slower" if slow_us else ""
    return finding("noise", share >= _STEADY, seen, "prefer ab, or --metric instructions, to compare")


def quota(cores: int) -> FindingRow:
    cpus, memory = cgroups.cpu_quota(), cgroups.free_bytes()
    limits = [f"{cpus:g} of {plural(cores, 'core')}" if cpus else "no limit on CPU time"]
    limits += [f"{format_bytes(max(memory, 0))} of memory left"] if memory is not None and memory < 2**60 else []
    fix = (
        "under one core every call is paused; raise it"
        if (cpus or 1) < 1
        else f"keep --threads at {math.floor(cpus or 1)} or less"
    )
    return finding("quota", not cpus or cpus >= cores, ", ".join(limits), fix)


def clocks() -> Iterator[FindingRow]:
    governors = sorted({system_text(path).strip() for path in CPUS.glob("cpu[0-9]*/cpufreq/scaling_governor")})
    if not governors:
        yield FindingRow(
            check="governor", verdict=DoctorVerdict.SKIPPED, reason="this system shows none, as virtual machines do"
        )
        return
    fix = "sudo cpupower frequency-set -g performance"
    yield finding("governor", governors == ["performance"], ", ".join(governors), fix)
    for name, off in (("intel_pstate/no_turbo", "1"), ("cpufreq/boost", "0")):
        if value := system_text(CPUS / name).strip():
            state = "off" if value == off else "on, so the clock follows the temperature"
            yield finding("turbo", value == off, state, f"write {off} to {CPUS / name}")
            return


def tools(settings: Settings) -> Iterator[FindingRow]:
    names = shlex.split(os.environ.get("CXX") or "")[:1] or ["c++", "g++", "clang++"]
    compiler = next(filter(shutil.which, names), None)
    fix = "Inductor and the native kernels need one: apt install g++, or xcode-select --install"
    yield finding("compiler", bool(compiler), Path(compiler).name if compiler else f"no {names[0]}", fix)
    counter = counting.available_counter()
    counted = f"instructions are counted by {counter}" if counter else "instructions cannot be counted"
    yield finding("valgrind", counter == "callgrind", counted, counting.HOW_TO_GET_VALGRIND)
    is_kept_apart = processes.CAN_FORK
    allocator = f"the {settings.allocator} allocator, and {'forked' if processes.CAN_FORK else 'new'} interpreters"
    yield finding("workers", is_kept_apart, allocator, "cases share a process, so confirm a large one's time by itself")


def gpu(state: GpuState | None, states_at_work: Sequence[GpuState]) -> FindingRow:
    """`state` is from before the known answers."""
    if state is None:
        return FindingRow(
            check="GPU state", verdict=DoctorVerdict.SKIPPED, reason="NVIDIA's library does not know this device"
        )
    last = [state, *states_at_work][-1]
    facts = [f"{last.sm_mhz} of {last.most_sm_mhz} MHz"] if last.sm_mhz and last.most_sm_mhz else []
    facts += [f"{last.temperature_c} °C"] if last.temperature_c is not None else []
    fixes = []
    if others := max(one.other_processes for one in (state, *states_at_work)):
        facts.append(plural(others, "other process"))
        fixes.append("wait for the others, or choose another GPU")
    if reasons := sorted({reason for one in states_at_work if one.is_throttled for reason in one.reasons}):
        facts.append(f"throttled by its {' and '.join(reasons)}")
        fixes.append("lock a lower clock with nvidia-smi --lock-gpu-clocks")
    return finding("GPU state", not fixes, ", ".join(facts) or "it tells nothing", "; ".join(fixes))
