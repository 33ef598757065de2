"""Places a file in a history by its name, or by what is left of it if it is broken."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from benchmark.results.merged_runs import seconds_of

_DATE = re.compile(rb'"(?:created|datetime|date)":\s*"([^"]+)"')


def name_pattern(name: str) -> str:
    """Return a file's name without its numbers and commit hashes, which is what the files of one series share."""
    return re.sub(r"[0-9a-f]{7,}|\d+", "#", Path(name).name)


def in_natural_order(name: str) -> str:
    """Return a key by which 2 sorts before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


class BrokenFile(NamedTuple):
    """A file that was meant to hold a run, and holds none that can be used."""

    name: str
    created: float | None  # if its beginning has survived

    @classmethod
    def of(cls, path: Path, name: str) -> Self | None:
        """Describe a file that could not be read as a run.

        Return None for sound JSON of another kind, such as a configuration or an earlier history.
        """
        try:
            content = path.read_bytes()
        except OSError:
            return cls(name, None)
        try:
            document = json.loads(content)
            if document and not (isinstance(document, dict) and document.get("kind") == "run"):
                return None
        except (ValueError, RecursionError):
            pass
        date = _DATE.search(content)
        return cls(name, seconds_of(date[1].decode(errors="replace")) if date else None)

    def is_older_than(self, latest_name: str, latest_created: float | None, names: Sequence[str]) -> bool:
        """Return whether the file is known to be older than the latest run.

        Its date can show that, or else its name, if the `names` like it are in the order of time.
        """
        if self.created and latest_created:
            return self.created < latest_created
        is_in_series = name_pattern(self.name) == name_pattern(latest_name)
        keys = [in_natural_order(name) for name in names if name_pattern(name) == name_pattern(self.name)]
        return is_in_series and keys == sorted(keys) and in_natural_order(self.name) < in_natural_order(latest_name)
