"""Reads what the operating system says about this machine and this process: CPU, memory and scheduling."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import resource
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from benchmark.base.files import system_text
from benchmark.process import cgroups

_INSTRUCTION_SETS = re.compile(r"sse4.*|avx.*|amx.*|fma|f16c|asimd.*|sve.*|sme.*|bf16|i8mm|vsx|vx.*|nnpa")


def _field(path: str, name: str) -> str | None:
    """Return the value of a `name: value` line in a file such as /proc/cpuinfo, or None. `name` is a regex."""
    match = re.search(rf"^{name}[\s:]+(.+)$", system_text(path), re.MULTILINE)
    return match[1].strip() if match else None


def _size_field(path: str, name: str) -> int | None:
    """Return, in bytes, a field that the file gives in kB."""
    text = _field(path, name)
    return int(text.split()[0]) * 1024 if text else None


def _output(*command: str) -> str | None:
    """Run a command and return its output, or None if it fails or prints nothing."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip() or None
    return None


def cpu_name() -> str:
    """Return the CPU's brand name, or else its architecture."""
    if sys.platform == "darwin":
        return _output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    return _field("/proc/cpuinfo", "model name") or platform.machine()


def cpu_model() -> str | None:
    """Return the CPU's family and model numbers, as in "25/1". Virtual machines give many generations one name."""
    parts = [_field("/proc/cpuinfo", name) for name in ("cpu family", r"model(?=\s*:)", "CPU implementer", "CPU part")]
    return "/".join(part for part in parts if part) or None


def instruction_sets() -> list[str]:
    """Return the CPU's vector and matrix extensions, such as avx2."""
    flags = _field("/proc/cpuinfo", "flags") or _field("/proc/cpuinfo", "[Ff]eatures") or ""
    return sorted(flag for flag in flags.split() if _INSTRUCTION_SETS.fullmatch(flag))


def usable_cores() -> int | None:
    """Return how many logical cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def last_level_cache_bytes() -> int | None:
    sizes = [system_text(path).strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
    return max((int(size[:-1]) * {"K": 2**10, "M": 2**20}[size[-1]] for size in sizes if size), default=None)


def total_bytes() -> int:
    """Return the size of the machine's physical memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_bytes() -> int:
    """Return how much memory can be allocated without swapping, within a container's limit if there is one."""
    available = _size_field("/proc/meminfo", "MemAvailable") or total_bytes()
    allowed = cgroups.free_bytes()
    return available if allowed is None else max(min(available, allowed), 0)


def data_bytes() -> int | None:
    """Return how much of this process's memory counts towards RLIMIT_DATA, or None where that is not known."""
    return _size_field("/proc/self/status", "VmData")


def page_faults() -> int:
    """Return how many page faults this process has taken."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def resident_pages() -> int:
    """Return roughly how many pages this process has in memory, or 0 where the system does not tell."""
    fields = system_text("/proc/self/statm").split()
    return int(fields[1]) if fields else 0


def anonymous_bytes() -> int | None:
    """Return exactly how much memory this process has that no file backs. That takes a few milliseconds."""
    return _size_field("/proc/self/smaps_rollup", "Anonymous")


def waiting_ns() -> int:
    """Return how long this process's threads have waited for a core so far, or 0 where that is not counted."""
    total = 0
    with contextlib.suppress(OSError, IndexError, ValueError):
        for thread in os.listdir("/proc/self/task"):
            with open(f"/proc/self/task/{thread}/schedstat", "rb", buffering=0) as file:
                total += int(file.read(100).split()[1])
    return total


def cpu_clocks() -> list[int]:
    """Return the ids of clocks that together count this process's CPU time, for `cpu_ns`.

    On Linux there is one for each thread, since the clock of the whole process lags for all but the calling thread.
    """
    if sys.platform != "linux":
        return [time.CLOCK_PROCESS_CPUTIME_ID]
    return [~int(thread) << 3 | 6 for thread in os.listdir("/proc/self/task")]  # as pthread_getcpuclockid makes them


def cpu_ns(clocks: Iterable[int]) -> int:
    """Return the sum of the CPU time on these clocks."""
    total = 0
    for clock in clocks:
        with contextlib.suppress(OSError):  # the thread has ended
            total += time.clock_gettime_ns(clock)
    return total


def huge_pages() -> str | None:
    """Return the kernel's mode for transparent huge pages ("always", "madvise" or "never"), or None without any."""
    match = re.search(r"\[(\w+)\]", system_text("/sys/kernel/mm/transparent_hugepage/enabled"))
    return match[1] if match else None


def gpu_driver() -> str | None:
    """Return the version of NVIDIA's or AMD's driver, or None."""
    versions = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return versions.splitlines()[0] if versions else system_text("/sys/module/amdgpu/version").strip() or None
