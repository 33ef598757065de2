"""Rewrites the labels that release 0.1 saved, so that its rows match today's rows of the same calls.

In that release, a call written with functions alone had rules of its own. A single bar joined the calls of a rotation,
and `arange`, `full` and `randint` of whole numbers took the run's dtype. Today both mean what they do in Python:

    relu(T([2])) | relu(T([3]))    becomes    relu(T([2])) || relu(T([3]))
    arange(8)                      becomes    arange(8, dtype=get_default_dtype())

A label that has been rewritten is not changed again, so such a result can be saved and opened any number of times.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.base.publishing import shell_line
from benchmark.calls.parser import calls_joined_by_bars, parse_rotation
from benchmark.calls.tree import RUN_DTYPE, has_only_functions, is_integer_factory, rebuild, rotation_text
from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.comparison import ComparisonRow

# Parsing every label of a large result would be slow, and only those that match this can change.
_MAY_CHANGE = re.compile(r" \| |\b(arange|full|randint)\(")


def upgrade(result: Result) -> None:
    """Rewrite, in place, the labels and commands of the rows that release 0.1 measured."""
    is_csv = getattr(result, "source", None) == "opperf CSV"  # it names no version, so only its rows can tell
    if not (is_csv or result.tool_version.startswith("0.1.")):
        return
    for row in result.rows:
        sides = row.sides if isinstance(row, ComparisonRow) else []
        # A result that was resumed or merged also has later rows. Only those have the setting `inputs`.
        if not any(record.value("inputs") for record in (row, *sides)):
            _upgrade_row(row, sides)


def _upgrade_row(row: Any, sides: Sequence[Row]) -> None:
    """Rewrite the labels of a row of any kind and of its sides, also where the row's command quotes them."""
    for record in (row, *sides):
        for name in ("case", "resolved"):
            old = getattr(record, name, None)
            if not old or (new := upgraded_label(old)) == old:
                continue
            setattr(record, name, new)
            if getattr(row, "command", None):
                row.command = row.command.replace(shell_line([old]), shell_line([new]))


def upgraded_label(label: str) -> str:
    """Return today's label for what release 0.1 called `label`."""
    if not _MAY_CHANGE.search(label):
        return label
    rotation = calls_joined_by_bars(label)
    try:
        calls = rotation or parse_rotation(label, {})
    except UsageError:  # it names a model or a test
        return label
    upgraded = [rebuild(call, _with_run_dtype) if has_only_functions(call) else call for call in calls]
    if not rotation and upgraded == calls:
        return label
    return rotation_text(upgraded)


def _with_run_dtype(node: Any) -> Any:
    """Give an integer factory the run's dtype, and return any other node as it is."""
    if is_integer_factory(node):
        return replace(node, kwargs={**node.kwargs, "dtype": RUN_DTYPE})
    return node
