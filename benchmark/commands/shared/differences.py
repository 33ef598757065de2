"""Puts into words what differs between two environments, and what differs underneath a case whose time has changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmark.base.units import format_bytes, format_time
from benchmark.results.rows.run import Pass
from benchmark.results.views.common import some

SAME_OPERATORS = "the same operators are dispatched"
_MOST_FUNCTIONS = 6  # that one explanation lists
_LEAST_CHANGE = 0.003  # of a call's instructions; above the share from which a function is kept
_SHOWN_AS_SETTINGS = ("threads", "allocator")  # an environment has them too


def underneath(a: Pass, b: Pass) -> list[str]:
    """Return a phrase for each difference between two passes in instructions, operators, kernels and memory."""
    phrases = [*_changed_functions(a, b)]
    if a.dispatched and b.dispatched:
        counts = [(name, a.dispatched.get(name, 0), b.dispatched.get(name, 0)) for name in a.dispatched | b.dispatched]
        changed = [f"{name} {x} → {y}" for name, x, y in counts if x != y]
        phrases.append(f"operators: {some(changed)}" if changed else SAME_OPERATORS)
    kernels_a, kernels_b = a.kernels_us or {}, b.kernels_us or {}
    for side, kernels, other_kernels in (("A", kernels_a, kernels_b), ("B", kernels_b, kernels_a)):
        if only := [
            f"{name[:80]} ({format_time(time)})" for name, time in kernels.items() if name not in other_kernels
        ]:
            phrases.append(f"kernels only on {side}: {some(only)}")
    for key, label, show in (("allocations", "allocations", str), ("peak_bytes", "peak memory", format_bytes)):
        both = a.value(key), b.value(key)
        if None not in both and both[0] != both[1]:
            phrases.append(f"{label}: {show(both[0])} → {show(both[1])}")
    before, after = a.page_faults, b.page_faults
    if before is not None and after is not None and abs(before - after) >= max(1, before / 10, after / 10):
        phrases.append(f"page faults a call: {before:,.0f} → {after:,.0f}")
    return phrases


def _changed_functions(a: Pass, b: Pass) -> list[str]:
    """Return a phrase for each function whose count of instructions changed most.

    A pass keeps only the functions that execute many.
    """
    if not (a.instructions_by_function and b.instructions_by_function and a.instructions and b.instructions):
        return []
    counts_a, counts_b = a.instructions_by_function, b.instructions_by_function
    changes = {name: counts_b.get(name, 0) - counts_a.get(name, 0) for name in counts_a | counts_b}
    least = max(abs(b.instructions - a.instructions) / 20, a.instructions * _LEAST_CHANGE)
    largest = sorted(changes.items(), key=lambda item: -abs(item[1]))[:_MOST_FUNCTIONS]
    return [f"{change:+,.0f} instructions in {name}" for name, change in largest if abs(change) > least]


def between(a: Iterable[Mapping[str, Any]], b: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return a phrase for each difference between two groups of environments, or of settings.

    A key that one group lacks is no difference, unless it is an environment variable.
    """
    values_a, values_b = _values_by_key(a), _values_by_key(b)
    phrases = []
    for key in {**values_a, **values_b}:
        is_variable = key.startswith("variables.") and "variables" in values_a and "variables" in values_b
        x, y = (side.get(key, {"unset"} if is_variable else None) for side in (values_a, values_b))
        if x is None or y is None or x == y:
            continue
        name = key.removeprefix("variables.").replace(".", " ")
        if key in ("torch_build", "instruction_sets"):
            phrases.append(name.replace("_", " "))
        else:
            phrases.append(f"{name} {' or '.join(sorted(x))} → {' or '.join(sorted(y))}")
    return phrases


def between_machines(a: Sequence[Mapping[str, Any]], b: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a phrase for each difference between two groups of environments, apart from their settings."""
    is_one_version = len({environment.get("torch") for environment in (*a, *b)}) == 1
    left_out = set(_SHOWN_AS_SETTINGS)
    if not is_one_version:
        left_out.add("torch_commit")  # the versions already tell the builds apart

    def trimmed(environment: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in environment.items() if key not in left_out}

    return between(map(trimmed, a), map(trimmed, b))


def _values_by_key(records: Iterable[Mapping[str, Any]]) -> dict[str, set[str]]:
    """Return the values that each key has in any record. A nested key is named as in "variables.PATH"."""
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
