"""Several results as one: the shards of a run, runs on several machines, or a history of runs."""

from __future__ import annotations

import json
from collections.abc import Hashable, Sequence
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.base.files import StrPath
from benchmark.base.settings import PASSES
from benchmark.base.units import plural
from benchmark.commands.shared import judging
from benchmark.commands.shared.shards import other_notes
from benchmark.results import views
from benchmark.results.result import PlainRow, Result
from benchmark.results.rows.common import Row, TypedResult
from benchmark.results.rows.comparison import ComparisonResult
from benchmark.results.rows.profile import ModelResult, model_key
from benchmark.results.rows.run import RunResult, RunRow

# What gives the rows of a kind their meaning, and so must agree between files.
_SUBJECT = {
    "ab": ("a", "b", "threshold"),
    "compare": ("threshold",),
    "history": ("runs", "threshold"),
    "bisect": ("good", "bad", "commit"),
    "range": ("model", "variables", "settings", "selected"),
    "minimize": ("model", "variables", "settings", "backends", "whole"),
}


def check_alike(paths: Sequence[StrPath], parts: Sequence[Result]) -> None:
    for path, part in zip(paths, parts, strict=True):
        if part.kind != parts[0].kind:
            raise UsageError(f"cannot merge {paths[0]}, a result of {parts[0].kind}, with {path}, one of {part.kind}")
        if part.header["reference_version"] != parts[0].header["reference_version"]:
            raise UsageError(f"cannot merge {paths[0]} with {path}: their reference workloads differ")
        if (ours := parts[0].header.get("timer", "opperf")) != (theirs := part.header.get("timer", "opperf")):
            raise UsageError(f"cannot merge {paths[0]} with {path}: their timers differ ({ours}; {theirs})")
        for name in _SUBJECT.get(part.kind, ()):
            if part.header.get(name) != parts[0].header.get(name):
                what = {"a": "side A", "b": "side B", "whole": "search", "selected": "nodes"}.get(name, name)
                raise UsageError(f"cannot merge {paths[0]} with {path}: they differ in their {what}")


def merge(results: Sequence[Result]) -> Result:
    """Every measurement is kept once, with the time of its run as `created`, and with the keys that we do not know."""
    parts = [views.typed(result) for result in results]
    merged = Result(parts[0].kind)
    for result in results:
        merged.environments |= result.environments
        merged.header |= result.header
    if len({result.header.get("label") for result in results}) > 1:
        del merged.header["label"]
    notes = [note for part in parts for note in other_notes(part)]
    if merged.kind == "model":  # each table is found by its model and settings, so the last of a kind counts
        merged.header["models"], merged.rows = _latest_models(parts)
    else:
        merged.rows = _distinct_rows(parts)
        if repeated := sum(len(part.rows) for part in parts) - len(merged.rows):
            notes.append(f"{plural(repeated, 'row')} came more than once; each is shown once.")
    if shards := [list(shard) for part in parts for shard in part.shards]:
        merged.header["shards"] = shards
    for name in ("peaks", "warnings"):
        if hasattr(parts[0], name) and (items := _union(parts, name)):
            merged.header[name] = items
    if times := [part.created for part in parts if part.created]:
        merged.header["created"] = max(times)
    if not all(part.complete for part in parts):
        merged.header["complete"] = False
    if isinstance(parts[0], ComparisonResult) and parts[0].threshold is not None:
        merged.header |= {side: _union(parts, side) for side in "ab"}
        judging.summarise(merged, parts[0].threshold, _union(parts, "differences"))
    merged.header["notes"] = list(dict.fromkeys(notes))
    return merged


def _union(parts: Sequence[TypedResult[Any]], name: str) -> list[Any]:
    items = [item for part in parts if part.value(name) for item in part.plain.header[name]]
    return list({json.dumps(item, sort_keys=True): item for item in items}.values())


def _distinct_rows(parts: Sequence[TypedResult[Any]]) -> list[PlainRow]:
    rows: list[tuple[Row, PlainRow]] = []
    seen: set[Hashable] = set()
    for part in parts:
        earlier = seen.copy()
        for row, plain in zip(part.rows, part.plain.rows, strict=True):
            row.created = row.created or part.created
            dated = plain | {"created": row.created} if row.created else plain
            if isinstance(part, RunResult) and part.label not in (None, part.created):
                dated = {"label": part.label} | dated
            seen.add(name := _measurement(row, dated))
            if name not in earlier:
                rows.append((row, dated))
    if parts[0].kind == "run":  # a case's rows stand together, the earliest first
        places = {key: place for place, key in enumerate(dict.fromkeys(row.key for row, _ in rows))}
        rows.sort(key=lambda pair: (places[pair[0].key], pair[0].created or ""))
    return [plain for _, plain in rows]


def _measurement(row: Row, plain: PlainRow) -> Hashable:
    """Equal for two copies of one row. Two runs can start in the same second, but do not find the same times."""
    if not isinstance(row, RunRow):
        return json.dumps(plain, sort_keys=True)
    return row.key, row.environment, row.created, *((row.of(name).wall_us, row.of(name).op_us) for name in PASSES)


def _latest_models(parts: Sequence[ModelResult]) -> tuple[list[PlainRow], list[PlainRow]]:
    latest = {
        model_key(summary): (plain, part)
        for part in parts
        for summary, plain in zip(part.models, part.plain.header["models"], strict=True)
    }
    rows = [
        plain
        for key, (_, part) in latest.items()
        for row, plain in zip(part.rows, part.plain.rows, strict=True)
        if model_key(row) == key
    ]
    return [summary for summary, _ in latest.values()], rows
