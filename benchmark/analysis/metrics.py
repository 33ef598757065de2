"""What `ab` and `compare` can judge. A new metric is a line here and a field of `rows.run.PassColumns`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from benchmark.base.units import format_bytes, format_count, format_time


@dataclass(frozen=True)
class Metric:
    name: str
    field: str  # of a pass
    unit: str = "us"  # a comparison holds the two sides as a_UNIT and b_UNIT
    show: Callable[[float | None], str] = format_time
    is_counted: bool = False  # it is found once, and taken as exact; the others have a value a round
    threshold: float | None = None  # in the place of a command's own default
    apart: bool = False  # in one process, the side that goes first would pay for both


METRICS = {
    metric.name: metric
    for metric in (
        Metric("wall", "wall_us"),
        Metric("op", "op_us"),
        Metric("cpu", "cpu_us"),
        Metric("first", "first_us", apart=True),
        Metric("memory", "peak_bytes", "bytes", format_bytes, is_counted=True),
        Metric("instructions", "instructions", "instructions", format_count, True, 0.005),
    )
}
WALL, OP, CPU, MEMORY, INSTRUCTIONS = (METRICS[name] for name in ("wall", "op", "cpu", "memory", "instructions"))
# The keys of a comparison's row that may hold its sides' amounts.
AMOUNTS = tuple(dict.fromkeys(f"{side}_{metric.unit}" for metric in METRICS.values() for side in "ab"))
