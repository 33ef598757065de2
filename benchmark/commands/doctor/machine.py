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
_STEADY = 0.8  # a machine is steady if this share of its samples ran at full speed


def finding(check: str, is_well: bool, reason: str, fix: str = "") -> FindingRow:
    """Return a pass, or else a warning that ends with how to fix it. `reason` and `fix` are whole sentences."""
    return FindingRow(
        check=check,
        verdict=DoctorVerdict.PASS if is_well else DoctorVerdict.WARN,
        reason=reason if is_well or not fix else f"{reason} {fix}",
    )


def other_work(cores: int) -> FindingRow:
    """Check whether other processes are using any of the cores."""
    free = free_cores(cores)
    return finding(
        "other work",
        free >= cores,
        f"Other processes leave {free} of {plural(cores, 'core')} free.",
        f"Stop them, or use --threads {free}." if free else "Stop them before you measure.",
    )


def noise(references_us: Sequence[float]) -> FindingRow:
    """Check how steady the core's speed was, from the times of the reference work that runs beside each slice."""
    if not references_us:
        return FindingRow(check="noise", verdict=DoctorVerdict.SKIPPED, reason="Nothing was timed on the CPU.")
    quick_us = full_speed_us(sorted(references_us))
    slow_us = [time_us for time_us in references_us if not is_at_full_speed(time_us, quick_us)]
    share = 1 - len(slow_us) / len(references_us)
    seen = f"The core ran at its full speed in {share:.0%} of the samples."
    if slow_us:
        seen += f" In the others it was typically {statistics.median(slow_us) / quick_us:.1f} times slower."
    return finding("noise", share >= _STEADY, seen, "To compare, prefer opperf ab or --metric instructions.")


def quota(cores: int) -> FindingRow:
    """Check whether a control group, such as a container's, allows less CPU time than the cores could give."""
    cpus, memory = cgroups.cpu_quota(), cgroups.free_bytes()
    limits = f"CPU time is limited to {cpus:g} of {plural(cores, 'core')}." if cpus else "CPU time is not limited."
    if memory is not None and memory < 2**60:  # a larger number means that there is no limit
        limits += f" {format_bytes(max(memory, 0))} of memory is left."
    if (cpus or 1) < 1:
        fix = "With less than one core every call is paused, so raise the limit."
    else:
        fix = f"Keep --threads at {math.floor(cpus or 1)} or less."
    return finding("quota", not cpus or cpus >= cores, limits, fix)


def clocks() -> Iterator[FindingRow]:
    """Check the CPU's frequency governor and its turbo mode, both of which let the clock vary."""
    governors = sorted({system_text(path).strip() for path in CPUS.glob("cpu[0-9]*/cpufreq/scaling_governor")})
    if not governors:
        yield FindingRow(
            check="governor",
            verdict=DoctorVerdict.SKIPPED,
            reason="This system shows no frequency governor, as is usual in a virtual machine.",
        )
        return
    fix = "To hold the clock steady, run: sudo cpupower frequency-set -g performance"
    yield finding("governor", governors == ["performance"], f"The frequency governor is {', '.join(governors)}.", fix)
    for name, off in (("intel_pstate/no_turbo", "1"), ("cpufreq/boost", "0")):
        if value := system_text(CPUS / name).strip():
            state = "Turbo is off." if value == off else "Turbo is on, so the clock follows the temperature."
            yield finding("turbo", value == off, state, f"To turn it off, write {off} to {CPUS / name}")
            return


def tools(settings: Settings) -> Iterator[FindingRow]:
    """Check for a C++ compiler, for a counter of instructions, and whether workers can be forked."""
    names = shlex.split(os.environ.get("CXX") or "")[:1] or ["c++", "g++", "clang++"]
    compiler = next(filter(shutil.which, names), None)
    fix = "Inductor and the native kernels need one: apt install g++, or xcode-select --install"
    reason = f"The C++ compiler is {Path(compiler).name}." if compiler else f"There is no C++ compiler {names[0]}."
    yield finding("compiler", bool(compiler), reason, fix)

    counter = counting.available_counter()
    reason = f"Instructions are counted by {counter}." if counter else "Instructions cannot be counted."
    yield finding("valgrind", counter == "callgrind", reason, f"To use valgrind, {counting.HOW_TO_GET_VALGRIND}.")

    start = "forked" if processes.CAN_FORK else "new"
    reason = f"Workers are {start} interpreters, with the {settings.allocator} allocator."
    fix = "Cases share a process here, so confirm a large case's time by running it alone."
    yield finding("workers", processes.CAN_FORK, reason, fix)


def gpu(state: GpuState | None, states_at_work: Sequence[GpuState]) -> FindingRow:
    """Check whether the GPU is shared or throttled.

    `state` was read before the known answers, the others during them.
    """
    if state is None:
        return FindingRow(
            check="GPU state",
            verdict=DoctorVerdict.SKIPPED,
            reason="NVIDIA's management library does not know this device.",
        )
    last = [state, *states_at_work][-1]
    facts, fixes = [], []
    if last.sm_mhz and last.most_sm_mhz:
        facts.append(f"Its clock is at {last.sm_mhz} of {last.most_sm_mhz} MHz.")
    if last.temperature_c is not None:
        facts.append(f"It is at {last.temperature_c} °C.")
    if others := max(reading.other_processes for reading in (state, *states_at_work)):
        facts.append(f"It is in use by {plural(others, 'other process')}.")
        fixes.append("Wait until it is free, or choose another GPU.")
    if reasons := sorted({reason for reading in states_at_work if reading.is_throttled for reason in reading.reasons}):
        facts.append(f"It was throttled by its {' and '.join(reasons)}.")
        fixes.append("Lock a lower clock with nvidia-smi --lock-gpu-clocks.")
    return finding("GPU state", not fixes, " ".join(facts) or "The GPU reports no readings.", " ".join(fixes))
