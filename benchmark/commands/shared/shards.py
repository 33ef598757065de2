"""Which shards a result holds, and which it lacks."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable

from benchmark.results.result import Result

_MOST_NAMED = 50


def note_shard(result: Result, shard: tuple[int, int] | None) -> None:
    """A resumed result keeps the shards that it has. Without a shard it becomes the whole."""
    result.notes = other_notes(result)
    if shard is None:
        result.remove("shards")
    else:
        result.shards = list(dict.fromkeys([*result.shards, shard]))


def other_notes(result: Result) -> list[str]:
    """Those that do not follow from its shards."""
    return [note for note in result.notes if note not in shard_notes(result.shards)]


def shard_notes(shards: Iterable[tuple[int, int]]) -> list[str]:
    counts = Counter(shards)
    totals = sorted({total for _, total in counts})
    absent = ((index, total) for total in totals for index in range(1, total + 1) if (index, total) not in counts)
    missing = list(itertools.islice(absent, _MOST_NAMED + 1))
    doubled = [shard for shard, count in counts.items() if count > 1]
    notes = [
        f"Shards {what}: {_named(found)}." for what, found in (("missing", missing), ("doubled", doubled)) if found
    ]
    if len(totals) > 1:
        notes.append("Shards of different splits are mixed, so cases may overlap.")
    return notes


def _named(shards: list[tuple[int, int]]) -> str:
    more = " and more" if len(shards) > _MOST_NAMED else ""
    return ", ".join(f"{index}/{total}" for index, total in shards[:_MOST_NAMED]) + more
