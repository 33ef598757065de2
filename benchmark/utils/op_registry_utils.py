"""MXNet OpPerf's view of the catalogue: dictionaries by operator name, to hand to `run_op_benchmarks`."""

from __future__ import annotations

from typing import Any

from benchmark import nd_operations
from benchmark.base.errors import unknown
from benchmark.rules.rule import RULES
from benchmark.rules.user_rules import USER_RULES

__all__ = [
    "get_all_binary_operators",
    "get_all_unary_operators",
    "get_operators",
    "get_remaining_miscellaneous_operators",
]


def get_operators(category: str | None = None) -> dict[str, dict[str, Any]]:
    """Return the operators of a category, or all, each with its `category`, `has_backward` and `cases`."""
    nd_operations._load_all()
    rules = (RULES | USER_RULES).values()
    operators = {
        rule.name: {
            "category": rule.category,
            "has_backward": rule.backward,
            "cases": list(map(str, rule.calls("default"))),
        }
        for rule in rules
        if category in (None, rule.category)
    }
    if not operators:
        raise unknown("category", category, (rule.category for rule in rules))
    return operators


def get_all_unary_operators() -> dict[str, dict[str, Any]]:
    """Return the element-wise operators of one tensor, as `get_operators` does."""
    return get_operators("unary")


def get_all_binary_operators() -> dict[str, dict[str, Any]]:
    """Return the element-wise operators of two or three tensors, as `get_operators` does."""
    return get_operators("binary")


def get_remaining_miscellaneous_operators() -> dict[str, dict[str, Any]]:
    """Return the counterparts of OpPerf's miscellaneous operators, as `get_operators` does."""
    return get_operators("misc")
