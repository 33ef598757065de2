"""Reads the CPU and memory limits that a container, Slurm or systemd puts on this process through cgroups.

Groups are nested, and a limit at any level above the process holds too, so the tightest one counts.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from benchmark.base.files import system_text

MEMBERSHIP = Path("/proc/self/cgroup")  # lists the groups that this process is in
MOUNT = Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the file of the limit, the file of the usage, and the key in memory.stat for unused cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's group for a controller, and those of all groups above it.

    A container may see only the last levels of the path that it is told, so some of these do not exist.
    """
    for line in system_text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (MOUNT / controllers / level for level in (group, *group.parents) if ".." not in level.parts)


def cpu_quota() -> float | None:
    """Return the tightest quota of CPU time, as a number of cores, or None if there is none."""
    quotas = []
    for group in _groups("cpu"):
        words = system_text(group / "cpu.max").split()
        words = words or [system_text(group / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
        if all(word.isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def free_bytes() -> int | None:
    """Return the memory left below the tightest limit, or None if there is none. Unused cached files count as free."""
    margins = []
    for group in _groups("memory"):
        for limit_name, used_name, cached_name in _MEMORY_FILES:
            if (limit := system_text(group / limit_name).strip()).isdigit():
                cached = re.search(rf"^{cached_name} (\d+)", system_text(group / "memory.stat"), re.MULTILINE)
                margins.append(int(limit) - int(system_text(group / used_name) or 0) + int(cached[1] if cached else 0))
    return min(margins, default=None)
