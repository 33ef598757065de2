"""Merges several results into one: the shards of a run, runs on several machines, or a history of runs."""

from __future__ import annotations

import copy
import json
from collections.abc import Hashable, Sequence
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.base.files import StrPath
from benchmark.base.settings import PASSES
from benchmark.base.units import plural
from benchmark.commands.shared import judging
from benchmark.commands.shared.shards import other_notes
from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.comparison import ComparisonResult
from benchmark.results.rows.profile import ModelResult, ModelSummary, ProfileRow, model_key
from benchmark.results.rows.records import as_json
from benchmark.results.rows.run import OWN_TIMER, RunResult, RunRow

# The fields that give the rows of each kind their meaning, and so must agree between the files.
_MUST_AGREE = {
    "ab": ("a", "b", "threshold"),
    "compare": ("threshold",),
    "history": ("runs", "threshold"),
    "bisect": ("good", "bad", "commit"),
    "range": ("model", "variables", "settings", "selected"),
    "minimize": ("model", "variables", "settings", "backends", "whole"),
}
# How a message names those whose key would say nothing to the user.
_FIELD_WORDS = {"a": "side A", "b": "side B", "whole": "search", "selected": "nodes"}


def check_mergeable(paths: Sequence[StrPath], parts: Sequence[Result]) -> None:
    """Raise UsageError if a result differs from the first in its kind, its timer, or what its rows are about."""
    first = parts[0]
    for path, part in zip(paths, parts, strict=True):
        if part.kind != first.kind:
            raise UsageError(f"cannot merge {paths[0]}, a result of {first.kind}, with {path}, a result of {part.kind}")
        refusal = f"cannot merge {paths[0]} with {path}"
        if part.reference_version != first.reference_version:
            raise UsageError(f"{refusal}: their reference workloads differ, so their times are not comparable")
        if timer_of(part) != timer_of(first):
            raise UsageError(f"{refusal}: their timers differ ({timer_of(first)}; {timer_of(part)})")
        for name in _MUST_AGREE.get(part.kind, ()):
            if as_json(part.value(name)) != as_json(first.value(name)):  # as JSON, so that unknown keys count
                raise UsageError(f"{refusal}: they differ in their {_FIELD_WORDS.get(name, name)}")


def timer_of(result: Result) -> str:
    """Return the name of the tool that took a result's times."""
    return result.timer if isinstance(result, RunResult) else OWN_TIMER


def merge(parts: Sequence[Any]) -> Result:
    """Return one result that holds each measurement of the parts once. All must be of one kind.

    Each row gets the time of its run as `created`. For a key of the header that has no rule of its own here, known or
    not, the last part that has it counts.
    """
    merged = copy.copy(parts[0])
    for part in parts[1:]:
        merged.update(part)
    merged.environments = {name: environment for part in parts for name, environment in part.environments.items()}
    merged.created = max((part.created for part in parts if part.created), default=None)
    merged.complete = all(part.complete for part in parts)
    merged.shards = [shard for part in parts for shard in part.shards]
    merged.warnings = _union(parts, "warnings")
    notes = [note for part in parts for note in other_notes(part)]
    if isinstance(merged, ModelResult):
        merged.models, merged.rows = _latest_models(parts)
    else:
        merged.rows = _distinct_rows(parts)
        if repeated := sum(len(part.rows) for part in parts) - len(merged.rows):
            notes.append(f"{plural(repeated, 'row')} came more than once; each is shown once.")
    merged.notes = list(dict.fromkeys(notes))
    if isinstance(merged, RunResult):
        merged.peaks = _union(parts, "peaks")
        if len({part.label for part in parts}) > 1:
            merged.remove("label")
    if isinstance(merged, ComparisonResult) and merged.threshold is not None:
        merged.a = _union(parts, "a")
        merged.b = _union(parts, "b")
        judging.summarise(merged.always_write("a", "b"), merged.threshold, _union(parts, "differences"))
    return merged.always_write("notes")


def _union(parts: Sequence[Result], name: str) -> list[Any]:
    """Return the items that the parts have in one of their lists, each once."""
    return list({_canonical_text(item): item for part in parts for item in part.value(name)}.values())


def _canonical_text(value: Any) -> str:
    return json.dumps(as_json(value), sort_keys=True)


def _distinct_rows(parts: Sequence[Result]) -> list[Row]:
    """Return all rows that no earlier part has, and mark each with the time and the label of its run."""
    rows: list[Row] = []
    seen: set[Hashable] = set()
    for part in parts:
        in_earlier_parts = seen.copy()
        for row in part.rows:
            row.created = row.created or part.created
            if isinstance(part, RunResult) and row.label is None and part.label != part.created:
                row.label = part.label
            fingerprint = _fingerprint(row)
            seen.add(fingerprint)
            if fingerprint not in in_earlier_parts:
                rows.append(row)
    if parts[0].kind == "run":  # a case's rows stand together, the earliest first
        places = {key: place for place, key in enumerate(dict.fromkeys(row.key for row in rows))}
        rows.sort(key=lambda row: (places[row.key], row.created or ""))
    return rows


def _fingerprint(row: Row) -> Hashable:
    """Return a value that is equal for two copies of one row.

    Two runs can start in the same second, but they do not find the same times.
    """
    if not isinstance(row, RunRow):
        return _canonical_text(row)
    return (
        row.key,
        row.environment,
        row.created,
        *((row.in_pass(name).wall_us, row.in_pass(name).op_us) for name in PASSES),
    )


def _latest_models(parts: Sequence[ModelResult]) -> tuple[list[ModelSummary], list[ProfileRow]]:
    """Return the last profile of each model under each of its settings, as the summaries and their rows.

    Rows find their summary by the model and the settings, so a result cannot hold two such profiles.
    """
    latest = {model_key(summary): (summary, part) for part in parts for summary in part.models}
    rows = [row for key, (_, part) in latest.items() for row in part.rows if model_key(row) == key]
    return [summary for summary, _ in latest.values()], rows
