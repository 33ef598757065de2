"""What every reader arrives at: totals by operator and pass, and the rows of a result made from them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmark.base.settings import PASSES
from benchmark.base.units import format_time, plural

CLOCKS = ("cpu", "device")

# The rows that are no operator's.
ACCUMULATION = "(gradient accumulation)"
COMMUNICATION = "(communication)"
RECOMPUTATION = "(recomputation)"
UNATTRIBUTED = "(unattributed)"


def graph_row(kind: str) -> str:
    """Return the name of the row for one kind of a graph's kernels, whose operators are unknown."""
    return f"(graph: {kind})"


class RowKey(NamedTuple):
    """What tells one row of a summary from another."""

    op: str
    detail: Any = None  # its shapes or its kernel
    phase: str | None = None


@dataclass
class Summary:
    """The totals of one dump, and what is to be said about them."""

    format: str
    by: str | None = None  # "shape" or "kernel": the key of a row's detail
    notes: list[str] = field(default_factory=list)  # what this kind of dump cannot tell
    warnings: list[str] = field(default_factory=list)  # what was lost or left out of this one
    memory_kb: dict[str, float] = field(default_factory=dict)  # the most in use, by device, where the dump says
    # The clocks whose times overlap, so that they have no sum and no shares, each with the total that the dump states.
    overlapping: dict[str, float | None] = field(default_factory=dict)
    cells: dict[RowKey, dict[str, dict[str, Any]]] = field(default_factory=dict)  # of each row, by pass
    diagnosis: dict[str, Any] = field(default_factory=dict)  # further keys of a trace's header

    def add(
        self, op: str, detail: Any, backward: bool, phase: str | None = None, **amounts: float | None
    ) -> dict[str, Any]:
        """Add `calls`, `cpu_us`, `device_us` and the like to one pass of one row, and return that pass's totals."""
        blank = {"calls": None, "cpu_us": None, "device_us": None}
        cell: dict[str, Any] = self.cells.setdefault(RowKey(op, detail, phase), {}).setdefault(PASSES[backward], blank)
        for key, amount in amounts.items():
            cell[key] = cell.get(key) if amount is None else (cell.get(key) or 0) + amount
        return cell

    def total(self, clock: str) -> float | None:
        """Return the time of all rows by one clock, or None if none has any."""
        if clock in self.overlapping:
            return self.overlapping[clock]
        return _sum([cell[f"{clock}_us"] for passes in self.cells.values() for cell in passes.values()])

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of a result: the costliest operator first, and under it its costliest shapes or kernels.

        Device time counts before CPU time. With `--by place`, each row is ranked by itself.
        """
        totals = {clock: None if clock in self.overlapping else self.total(clock) for clock in CLOCKS}
        rows = []
        for key, passes in self.cells.items():
            row: dict[str, Any] = {"op": key.op, **({self.by: key.detail} if self.by else {}), "phase": key.phase}
            row |= {name: _with_means(passes[name]) if name in passes else None for name in PASSES}
            for clock, total in totals.items():
                time = _sum([cell[f"{clock}_us"] for cell in passes.values()])
                row[f"{clock}_share"] = time / total if total and time is not None else None
            rows.append(row)
        rank_of_op: dict[tuple[str, str | None], list[float]] = {}
        for row in rows:
            so_far = rank_of_op.get((row["op"], row["phase"]), (0, 0))
            rank_of_op[row["op"], row["phase"]] = [a + b for a, b in zip(so_far, _rank(row), strict=True)]

        def position(row: dict[str, Any]) -> tuple[Any, ...]:
            op, phase = row["op"], row["phase"]
            first = _rank(row) if self.by == "place" else rank_of_op[op, phase]
            detail = row.get(self.by or "") or ""
            return op == UNATTRIBUTED, [round(cost, 6) for cost in first], op, phase or "", _rank(row), detail

        return sorted(rows, key=position)


def shape_label(dims: list[Any]) -> str:
    """Return the shapes of a call's tensors. Profilers write `[]` for every other argument, and those are left out."""
    return ", ".join(str(item) for item in dims if item) or "[]"


def waiting_note(us: float) -> str:
    return f"The device also spent {format_time(us)} waiting, which is not counted."


def no_kernels_note(launches: int) -> str:
    """Return the note for a profile that has launches, but none of their kernels."""
    return (
        f"Device time is missing: the profile launched {plural(launches, 'kernel')} and recorded none. CPU times are "
        "those of launching, not of the work."
    )


def _rank(row: dict[str, Any]) -> list[float]:
    """Return a key that sorts the costliest rows first."""
    return [-sum(row[name][key] or 0 for name in PASSES if row[name]) for key in ("device_us", "cpu_us")]


def _sum(times: list[float | None]) -> float | None:
    known = [time for time in times if time is not None]
    return round(sum(known), 3) if known else None


def _with_means(cell: dict[str, Any]) -> dict[str, Any]:
    """Return a pass's totals with the mean of a call. Times are rounded to the nanosecond that dumps resolve."""
    rounded = dict(cell)
    for key, value in cell.items():
        if key.endswith("_us") and isinstance(value, float | int):
            rounded[key] = round(float(value), 3)
    for clock in CLOCKS:
        time, calls = rounded[f"{clock}_us"], rounded["calls"]
        rounded[f"mean_{clock}_us"] = round(time / calls, 6) if time is not None and calls else None
    return rounded
