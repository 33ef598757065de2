"""The limits that a container, Slurm or systemd puts on this process. One at any level above it holds too."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from benchmark.base.files import system_text

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY_FILES = (  # of version 2 and of version 1
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _groups(controller: str) -> Iterator[Path]:
    """A container may see only the last levels of the path that it is told, so some of these do not exist."""
    for line in system_text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (MOUNT / controllers / one for one in (group, *group.parents) if ".." not in one.parts)


def cpu_quota() -> float | None:
    """In cores."""
    quotas = []
    for group in _groups("cpu"):
        words = system_text(group / "cpu.max").split()
        words = words or [system_text(group / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
        if all(word.isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def free_bytes() -> int | None:
    """Below the tightest limit. Cached files that are not in use count as free."""
    found = []
    for group in _groups("memory"):
        for limit_name, used_name, cached_name in _MEMORY_FILES:
            if (limit := system_text(group / limit_name).strip()).isdigit():
                cached = re.search(rf"^{cached_name} (\d+)", system_text(group / "memory.stat"), re.MULTILINE)
                found.append(int(limit) - int(system_text(group / used_name) or 0) + int(cached[1] if cached else 0))
    return min(found, default=None)
