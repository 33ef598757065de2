"""What the exports for dashboards share: a name for each row that lasts from run to run, and the passes to plot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from benchmark.base.publishing import environment_id
from benchmark.base.settings import PASSES, Settings
from benchmark.base.vocabulary import Status
from benchmark.results.merged_runs import is_mixed
from benchmark.results.rows.run import Pass, RunResult, RunRow
from benchmark.results.views.common import varying_settings

DEFAULTS = Settings().as_dict() | {"device": "cpu"}
# These are named only where they vary: the settings whose default depends on the machine, and the allocator.
_MACHINE_SETTINGS = [name for name, default in DEFAULTS.items() if default is None] + ["allocator"]


def named_rows(result: RunResult) -> Iterator[tuple[str, RunRow]]:
    """Yield each row with a name that no other has, such as `relu(T([4096]))/dtype:bfloat16`."""
    varying = varying_settings(result.rows)
    mixed = is_mixed(result)
    seen: Counter[str] = Counter()
    for row in result.rows:
        parts = [f"/{name}:{value}" for name, value in row.settings.items() if _belongs_in_name(name, value, varying)]
        if mixed:  # a dashboard would draw one line through them
            parts.append(f"/machine:{environment_id({'hardware': result.environment_of(row).hardware})}")
        name = "".join([row.case, *parts])
        seen[name] += 1
        if seen[name] > 1:
            name = "".join([f"{row.case} #{seen[name]}", *parts])
        yield name, row


def _belongs_in_name(name: str, value: Any, varying: list[str]) -> bool:
    """Return whether a setting is part of a row's name.

    A name must stay the same from run to run, so a default is left out even where the setting varies.
    """
    if not value:
        return False
    if name in _MACHINE_SETTINGS:
        return name in varying
    return value != DEFAULTS.get(name)


def measured_passes(row: RunRow) -> Iterator[tuple[str, Pass]]:
    """Yield the row's passes with their names, up to one that failed. The time of a wrong answer is never plotted."""
    for direction in PASSES:
        if row.status != Status.OK and direction == (row.failed_pass or "forward"):
            return
        yield direction, row.in_pass(direction)


def nanoseconds(time_us: float) -> float:
    """Convert microseconds to nanoseconds, without the stray digits of floating point."""
    return float(f"{time_us * 1000:.9g}")
