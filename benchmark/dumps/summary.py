"""What every reader arrives at: totals by operator and pass, and the rows of a result made from them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from benchmark.base.units import format_time, plural

PASSES = ("forward", "backward")
CLOCKS = ("cpu", "device")

# The rows that are no operator's.
ACCUMULATION = "(gradient accumulation)"
COMMUNICATION = "(communication)"
UNATTRIBUTED = "(unattributed)"


@dataclass
class Summary:
    format: str
    by: str | None = None  # "shape" or "kernel": the key of a row's detail
    notes: list[str] = field(default_factory=list)  # what this kind of dump cannot tell
    warnings: list[str] = field(default_factory=list)  # what was lost or left out of this one
    memory_kb: dict[str, float] = field(default_factory=dict)  # the most in use, by device, where the dump says
    # The clocks whose times overlap, so that they have no sum and no shares, each with the total that the dump states.
    overlapping: dict[str, float | None] = field(default_factory=dict)
    cells: dict[tuple[str, str | None], dict[str, dict[str, Any]]] = field(default_factory=dict)

    def add(self, op: str, detail: str | None, backward: bool, **amounts: float | None) -> None:
        """Adds `calls`, `cpu_us`, `device_us` and the like to one pass of one row. None adds nothing."""
        blank = {"calls": None, "cpu_us": None, "device_us": None}
        cell: dict[str, Any] = self.cells.setdefault((op, detail), {}).setdefault(PASSES[backward], blank)
        for key, amount in amounts.items():
            cell[key] = cell.get(key) if amount is None else (cell.get(key) or 0) + amount

    def total(self, clock: str) -> float | None:
        if clock in self.overlapping:
            return self.overlapping[clock]
        return _sum([cell[f"{clock}_us"] for passes in self.cells.values() for cell in passes.values()])

    def rows(self) -> list[dict[str, Any]]:
        """The costliest operator first, by device time if there is any, and its shapes or kernels likewise.

        Places are ranked each by itself.
        """
        totals = {clock: None if clock in self.overlapping else self.total(clock) for clock in CLOCKS}
        rows = []
        for (op, detail), passes in self.cells.items():
            row: dict[str, Any] = {"op": op, **({self.by: detail} if self.by else {})}
            row |= {name: _with_means(passes[name]) if name in passes else None for name in PASSES}
            for clock, total in totals.items():
                time = _sum([cell[f"{clock}_us"] for cell in passes.values()])
                row[f"{clock}_share"] = time / total if total and time is not None else None
            rows.append(row)
        of_op: dict[str, list[float]] = {}
        for row in rows:
            of_op[row["op"]] = [a + b for a, b in zip(of_op.get(row["op"], (0, 0)), _cost(row), strict=True)]

        def place(row: dict[str, Any]) -> tuple[Any, ...]:
            op = row["op"]
            detail = row.get(self.by or "") or ""
            first = _cost(row) if self.by == "place" else of_op[op]
            return op == UNATTRIBUTED, [round(cost, 6) for cost in first], op, _cost(row), detail

        return sorted(rows, key=place)


def shape_label(dims: list[Any]) -> str:
    """The shapes of a call's tensors. Profilers write `[]` for every other argument, and those are left out."""
    return ", ".join(str(item) for item in dims if item) or "[]"


def waiting_note(us: float) -> str:
    return f"The device also spent {format_time(us)} waiting, which is not counted."


def no_kernels_note(launches: int) -> str:
    return (
        f"Device time is missing: the profile launched {plural(launches, 'kernel')} and recorded none. CPU times are "
        "those of launching, not of the work."
    )


def _cost(row: dict[str, Any]) -> list[float]:
    return [-sum(row[name][key] or 0 for name in PASSES if row[name]) for key in ("device_us", "cpu_us")]


def _sum(times: list[float | None]) -> float | None:
    known = [time for time in times if time is not None]
    return round(sum(known), 3) if known else None


def _with_means(cell: dict[str, Any]) -> dict[str, Any]:
    """Dumps resolve a nanosecond at best, so totals are rounded to that."""
    out = {key: value if key == "calls" or value is None else round(float(value), 3) for key, value in cell.items()}
    for clock in CLOCKS:
        time = out[f"{clock}_us"]
        out[f"mean_{clock}_us"] = round(time / out["calls"], 6) if time is not None and out["calls"] else None
    return out
