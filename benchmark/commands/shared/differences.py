"""In words: what differs between two environments, and what differs underneath a changed case."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmark.base.units import format_bytes, format_time
from benchmark.results.rows.run import Pass
from benchmark.results.views.common import some

SAME_OPERATORS = "the same operators are dispatched"
_MOST_FUNCTIONS = 6
_LEAST_CHANGE = 0.003  # of a call's instructions; above the share from which a function is kept
_NOT_OF_THE_MACHINE = ("threads", "allocator", "torch_commit")  # named as settings, or by the version


def underneath(a: Pass, b: Pass) -> list[str]:
    found = [*_functions(a, b)]
    if a.dispatched and b.dispatched:
        counts = [(name, a.dispatched.get(name, 0), b.dispatched.get(name, 0)) for name in a.dispatched | b.dispatched]
        changed = [f"{name} {x} → {y}" for name, x, y in counts if x != y]
        found.append(f"operators: {some(changed)}" if changed else SAME_OPERATORS)
    kernels_a, kernels_b = a.kernels_us or {}, b.kernels_us or {}
    for side, ours, theirs in (("A", kernels_a, kernels_b), ("B", kernels_b, kernels_a)):
        if only := [f"{name[:80]} ({format_time(time)})" for name, time in ours.items() if name not in theirs]:
            found.append(f"kernels only on {side}: {some(only)}")
    for key, label, show in (("allocations", "allocations", str), ("peak_bytes", "peak memory", format_bytes)):
        both = a.value(key), b.value(key)
        if None not in both and both[0] != both[1]:
            found.append(f"{label}: {show(both[0])} → {show(both[1])}")
    before, after = a.page_faults, b.page_faults
    if before is not None and after is not None and abs(before - after) >= max(1, before / 10, after / 10):
        found.append(f"page faults a call: {before:,.0f} → {after:,.0f}")
    return found


def _functions(a: Pass, b: Pass) -> list[str]:
    """Those whose counts changed most. A pass keeps only the functions that execute much."""
    if not (a.instructions_by_function and b.instructions_by_function and a.instructions and b.instructions):
        return []
    ours, theirs = a.instructions_by_function, b.instructions_by_function
    changes = {name: theirs.get(name, 0) - ours.get(name, 0) for name in ours | theirs}
    least = max(abs(b.instructions - a.instructions) / 20, a.instructions * _LEAST_CHANGE)
    largest = sorted(changes.items(), key=lambda item: -abs(item[1]))[:_MOST_FUNCTIONS]
    return [f"{change:+,.0f} instructions in {name}" for name, change in largest if abs(change) > least]


def between(a: Iterable[Mapping[str, Any]], b: Iterable[Mapping[str, Any]]) -> list[str]:
    """What differs between two groups of environments, or of settings. A key that one group lacks is no difference."""
    ours, theirs = _values(a), _values(b)
    found = []
    for key in {**ours, **theirs}:
        is_variable = key.startswith("variables.") and "variables" in ours and "variables" in theirs
        x, y = (side.get(key, {"unset"} if is_variable else None) for side in (ours, theirs))
        if x is None or y is None or x == y:
            continue
        name = key.removeprefix("variables.").replace(".", " ")
        if key in ("torch_build", "instruction_sets"):
            found.append(name.replace("_", " "))
        else:
            found.append(f"{name} {' or '.join(sorted(x))} → {' or '.join(sorted(y))}")
    return found


def between_machines(a: Sequence[Mapping[str, Any]], b: Sequence[Mapping[str, Any]]) -> list[str]:
    is_one_version = len({environment.get("torch") for environment in (*a, *b)}) == 1
    left_out = _NOT_OF_THE_MACHINE[: 2 if is_one_version else None]
    return between(*([{k: v for k, v in one.items() if k not in left_out} for one in side] for side in (a, b)))


def _values(records: Iterable[Mapping[str, Any]]) -> dict[str, set[str]]:
    values: dict[str, set[str]] = {}
    for record in records:
        for key, value in record.items():
            if isinstance(value, dict):
                values.setdefault(key, set())
            items = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
            for name, item in items.items():
                if item is not None:
                    values.setdefault(name, set()).add(str(item))
    return values
