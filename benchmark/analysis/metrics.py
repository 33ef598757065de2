"""The quantities that `ab` and `compare` can judge, as `--metric` names them.

A new metric is a line here and a field of `PassColumns` in a run's rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from benchmark.base.units import format_bytes, format_count, format_time


@dataclass(frozen=True)
class Metric:
    """A quantity of a pass by which two sides can be compared, such as its elapsed time or its peak memory."""

    name: str
    field: str  # its key in a saved pass
    unit: str = "us"  # a comparison holds the two sides as a_UNIT and b_UNIT
    show: Callable[[float | None], str] = format_time
    is_counted: bool = False  # it is measured once and taken as exact; the others have a value in each round
    threshold: float | None = None  # the least change that counts, in place of a command's own default
    apart: bool = False  # each side needs its own process, or the side that goes first would pay for both


METRICS = {
    metric.name: metric
    for metric in (
        Metric("wall", "wall_us"),
        Metric("op", "op_us"),
        Metric("cpu", "cpu_us"),
        Metric("first", "first_us", apart=True),
        Metric("memory", "peak_bytes", "bytes", format_bytes, is_counted=True),
        Metric("instructions", "instructions", "instructions", format_count, is_counted=True, threshold=0.005),
    )
}
WALL = METRICS["wall"]  # the elapsed time
OP = METRICS["op"]  # the profiler's time of the operators, or on an accelerator of the kernels
CPU = METRICS["cpu"]  # the time that the process's threads spend on cores
MEMORY = METRICS["memory"]  # the peak of what a call allocates
INSTRUCTIONS = METRICS["instructions"]  # the CPU instructions that a call executes
# The keys of a comparison's row that may hold its sides' amounts.
AMOUNTS = tuple(dict.fromkeys(f"{side}_{metric.unit}" for metric in METRICS.values() for side in "ab"))
