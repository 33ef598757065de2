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
# These are named only where they vary: the settings that a machine settles, and the allocator.
_OF_THE_MACHINE = [name for name, default in DEFAULTS.items() if default is None] + ["allocator"]


def named_rows(result: RunResult) -> Iterator[tuple[str, RunRow]]:
    """As `relu(T([4096]))/dtype:bfloat16`. No two have the same name."""
    varying, mixed = varying_settings(result.rows), is_mixed(result)
    seen: Counter[str] = Counter()
    for row in result.rows:
        parts = [f"/{name}:{value}" for name, value in row.settings.items() if _is_named(name, value, varying)]
        if mixed:  # a dashboard would draw one line through them
            parts.append(f"/machine:{environment_id({'hardware': result.environment_of(row).hardware})}")
        seen[name := "".join([row.case, *parts])] += 1
        yield name if seen[name] == 1 else "".join([f"{row.case} #{seen[name]}", *parts]), row


def _is_named(name: str, value: Any, varying: list[str]) -> bool:
    """A name must stay the same from run to run, so a default is left out even where the setting varies."""
    return bool(value) and (name in varying if name in _OF_THE_MACHINE else value != DEFAULTS.get(name))


def measured_passes(row: RunRow) -> Iterator[tuple[str, Pass]]:
    """Those before a failure. The time of a wrong answer is never plotted."""
    for direction in PASSES:
        if row.status != Status.OK and direction == (row.failed_pass or "forward"):
            return
        yield direction, row.of(direction)


def nanoseconds(time_us: float) -> float:
    return float(f"{time_us * 1000:.9g}")
