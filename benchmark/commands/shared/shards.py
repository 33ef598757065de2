"""Records which shards a result holds, and says which it lacks. `--shard I/N` runs the Ith of N parts."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable

from benchmark.results.result import Result

_MOST_NAMED = 50  # shards in one note


def note_shard(result: Result, shard: tuple[int, int] | None) -> None:
    """Record that the result holds this shard, beside any that a resumed one has. With None it is the whole."""
    result.notes = other_notes(result)
    if shard is None:
        result.remove("shards")
    else:
        result.shards = list(dict.fromkeys([*result.shards, shard]))


def other_notes(result: Result) -> list[str]:
    """Return the result's notes without those about its shards, which a merge or a further shard makes untrue."""
    return [note for note in result.notes if note not in shard_notes(result.shards)]


def shard_notes(shards: Iterable[tuple[int, int]]) -> list[str]:
    """Return sentences on what is wrong with this set of shards, if anything.

    `other_notes` finds them in saved files by their text, so that text must not change.
    """
    counts = Counter(shards)
    totals = sorted({total for _, total in counts})
    absent = ((index, total) for total in totals for index in range(1, total + 1) if (index, total) not in counts)
    missing = list(itertools.islice(absent, _MOST_NAMED + 1))
    doubled = [shard for shard, count in counts.items() if count > 1]
    notes = []
    if missing:
        notes.append(f"Shards missing: {_list_shards(missing)}.")
    if doubled:
        notes.append(f"Shards doubled: {_list_shards(doubled)}.")
    if len(totals) > 1:
        notes.append("Shards of different splits are mixed, so cases may overlap.")
    return notes


def _list_shards(shards: list[tuple[int, int]]) -> str:
    """Return the shards as text, such as "1/3, 3/3"."""
    more = " and more" if len(shards) > _MOST_NAMED else ""
    return ", ".join(f"{index}/{total}" for index, total in shards[:_MOST_NAMED]) + more
