"""The pieces from which every reader builds its result: checked numbers, then passes, then rows."""

from __future__ import annotations

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from benchmark.base.errors import UsageError, one_line
from benchmark.base.publishing import environment_id
from benchmark.base.vocabulary import FAILURES, Status
from benchmark.results import json_format
from benchmark.results.result import Result
from benchmark.results.rows.common import KEY_SETTINGS

UNITS_US = {"ns": 1e-3, "us": 1.0, "µs": 1.0, "ms": 1e3, "s": 1e6}
# What a CI log, torchrun, ctest or a quotation puts before each line.
LOG_PREFIX = re.compile(r"^(?:\[?\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\]? |\[[\d:.]+\] |\[(?:rank|default)\d+\]: ?|\d+: |> )+")


def has_entries(document: Any, key: str, entry_key: str) -> bool:
    """Return whether a document has a list of `benchmarks`, and either `key` or an entry with `entry_key`."""
    entries = document.get("benchmarks") if isinstance(document, dict) else None
    if not isinstance(entries, list):
        return False
    return key in document or any(isinstance(entry, dict) and entry_key in entry for entry in entries)


def quantity(value: Any, what: str, scale: float = 1) -> float | None:
    """Return a time or a size from a file, multiplied by `scale`, or None where the file has no finite figure.

    Anything but a number of zero or more is refused. `what` names its place in the message.
    """
    if value is None:
        return None
    try:
        number = float(value) * scale
    except (TypeError, ValueError, OverflowError):
        number = None
    if number is None or number < 0 or isinstance(value, bool):
        raise UsageError(f"{one_line(what, 100)}: {one_line(repr(value), 40)} is not a number of zero or more")
    return float(f"{number:.12g}") if math.isfinite(number) else None


def microseconds(time: Any, unit: str, where: str) -> float | None:
    """Return a time in the given unit as microseconds, checked as by `quantity`."""
    if (scale := UNITS_US.get(unit.casefold().replace("μ", "u"))) is None:  # both signs for micro fold to this one
        raise UsageError(f"{one_line(where, 100)}: unknown time_unit {one_line(unit, 40)!r}; use ns, us, ms or s")
    return quantity(time, where, scale)


def timed(**fields: Any) -> dict[str, Any] | None:
    """Return one pass of a row with these fields, or None if they hold no time."""
    figures = {"wall_us": None, "op_us": None, "peak_bytes": None} | fields
    return None if figures["wall_us"] is None and figures["op_us"] is None else figures


def repeated(samples: Sequence[float | None]) -> dict[str, Any] | None:
    """Return the pass of a benchmark that one process ran once or more: the median, with the samples if there are
    several.
    """
    times = [time for time in samples if time is not None]
    if len(times) < 2:
        return timed(wall_us=times[0]) if times else None
    covers = f"{len(times)} repetitions in one process"
    return timed(wall_us=statistics.median(times), samples_us=times, interval_covers=covers)


def row_of(case: str, op: str | None, **fields: Any) -> dict[str, Any]:
    """Return a row with these fields. One that has no time, and no status that says why, is `skipped`."""
    row = {"case": case, "op": op, "status": Status.OK, "reason": None, "forward": None, "backward": None} | fields
    if row["status"] == Status.OK and not (row["forward"] or row["backward"]):
        row |= {"status": Status.SKIPPED, "reason": row["reason"] or "the file has no time for it"}
    return row


def with_passes_joined(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return rows of one pass each as rows of both: a case's nth backward goes into the row of its nth forward."""
    forwards = defaultdict(list)
    for row in rows:
        if not _is_backward(row):
            forwards[_row_key(row)].append(row)
    kept = []
    for row in rows:
        if _is_backward(row) and (waiting := forwards[_row_key(row)]):
            first = waiting.pop(0)
            has_forward_failed = first["status"] in FAILURES
            first |= {"backward": row["backward"]} if has_forward_failed else row | {"forward": first["forward"]}
        else:
            kept.append(row)
    return kept


def _row_key(row: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return the case and the settings, as `Row.key` will once the row is checked."""
    return (row.get("case"), *(row.get(name) or None for name in KEY_SETTINGS))


def _is_backward(row: Mapping[str, Any]) -> bool:
    """Return whether a row of one pass is that of backward, timed or failed."""
    return bool(row["backward"]) or row.get("failed_pass") == "backward"


def result_of(
    source: str,
    timer: str,
    rows: list[dict[str, Any]],
    environment: Mapping[str, Any] | None = None,
    notes: Sequence[str] = (),
) -> Result:
    """Return the rows as a result of `run`. `source` names the format, and `timer` the tool that took the times.

    A case that the file holds more than once keeps every row, numbered from the second on.
    """
    if not rows:
        raise UsageError(f"{source} without any results")
    header: dict[str, Any] = {"kind": "run", "source": source, "timer": timer}
    if notes:
        header["notes"] = list(notes)
    environments = {}
    seen: Counter[tuple[Any, ...]] = Counter()
    for row in rows:
        seen[key := (*_row_key(row), row.get("created"))] += 1
        if seen[key] > 1:
            row["case"] += f" #{seen[key]}"
        described = {**(environment or {}), **row.get("environment", {})}
        described = {name: value for name, value in described.items() if value not in (None, "")}
        row["environment"] = environment_id(described)
        environments[row["environment"]] = described
    return json_format.from_document(header | {"environments": environments, "rows": rows})
