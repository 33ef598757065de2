"""MXNet OpPerf's function for reading one operator's times from a profiler dump."""

from __future__ import annotations

import warnings
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.rules.aliases import operator_of

__all__ = ["parse_profiler_dump"]


def parse_profiler_dump(operator_name: str, profiler_dump: Any) -> dict[str, float]:
    """Return one operator's mean times in a dump, in ms: `avg_time_forward_<name>` and `avg_time_backward_<name>`.

    `profiler_dump` is anything that `benchmark.parse` takes, from MXNet or torch. An operator that launched kernels is
    given their time, and any other its time on the CPU. MXNet's statistics also give `max_storage_mem_alloc_<device>`,
    in kB. A pass that the dump lacks has no key, and an operator that it lacks gives a warning.
    """
    from benchmark.dumps import reading

    if profiler_dump is None or (isinstance(profiler_dump, str | bytes) and not profiler_dump):
        raise UsageError("the profiler dump is empty")
    # A row that has the very name asked for stays apart from its relatives, such as elemwise_add from broadcast_add.
    summary = reading.read(profiler_dump, reading.DumpOptions(alias={operator_name: operator_name})).summary
    for warning in summary.warnings:
        warnings.warn(warning, stacklevel=2)
    figures = {f"max_storage_mem_alloc_{device}": size for device, size in summary.memory_kb.items()}
    rows = {row["op"]: row for row in reversed(summary.rows())}  # of several phases, the costliest
    row = rows.get(operator_name) or rows.get(operator_of(operator_name))
    if row is None:
        warnings.warn(f"the profiler dump has no outermost operator {operator_name!r}", stacklevel=2)
        return figures
    cells = {name: row[name] for name in ("forward", "backward") if row[name] and row[name]["calls"]}
    clock = "device" if any(_total_us(cell, "device") for cell in cells.values()) else "cpu"
    for name, cell in cells.items():
        if (total := _total_us(cell, clock)) is not None:
            figures[f"avg_time_{name}_{operator_name}"] = round(total / cell["calls"] / 1000, 9)
    return figures


def _total_us(cell: dict[str, Any], clock: str) -> float | None:
    """Return the total time of one pass by `clock`, which is cpu or device, or None if the dump lacks it.

    A text table's own times leave out what ran inside the operator, so its inclusive times come first.
    """
    inclusive = cell.get(f"inclusive_{clock}_us")
    return cell[f"{clock}_us"] if inclusive is None else inclusive
