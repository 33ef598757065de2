"""Keeps track of which rows a run has, and which jobs it still has to measure, also across `--resume`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Flag, Status
from benchmark.commands.shared.passes import key_fields
from benchmark.measure.jobs import Job, Side
from benchmark.measure.steps import is_replayed
from benchmark.results.rows.common import KEY_SETTINGS, Row
from benchmark.results.rows.run import RunRow

_Key = tuple[Any, ...]


class Checklist:
    """The rows that a run's jobs are to give, one for each side, and those that it has so far."""

    def __init__(
        self, jobs: Sequence[Job], settings: Sequence[Settings], earlier: Sequence[RunRow], unfinished: Sequence[RunRow]
    ) -> None:
        """Start from the `earlier` rows of a resumed file. The `unfinished` among them are to be measured again."""
        # What a cluster leaves to each machine does not make a case another one.
        unresolved = {name for choice in settings for name, value in choice.as_dict().items() if value is None}
        self._key_settings = [name for name in KEY_SETTINGS if name not in unresolved]
        sides = [side for job in jobs for side in job.sides]
        self._places = {self._key_of_side(side): place for place, side in enumerate(sides)}
        self._model_calls = {self._key_of_side(job.sides[0]) for job in jobs if is_replayed(job)}
        self._earlier = [(self._key(row), row) for row in earlier]
        self._measured: dict[_Key, RunRow] = {}

        # A run that was interrupted before its replay has timed a model's calls only by themselves.
        timed_alone = {key for key, row in self._earlier if row.status == Status.OK and Flag.IN_STEP not in row.flags}
        to_repeat = {self._key(row) for row in unfinished} | (timed_alone & self._model_calls)
        self.done = {key for key, _ in self._earlier} - to_repeat  # the earlier rows that stay as they are
        self.pending = [job for job in jobs if any(self._key_of_side(side) not in self.done for side in job.sides)]

    def add(self, rows: Iterable[RunRow]) -> None:
        """Take newly measured rows. An earlier row that is done stays, though its job had to run for another side."""
        for row in rows:
            if (key := self._key(row)) not in self.done:
                self._measured[key] = row

    def rows(self) -> list[RunRow]:
        """Return all rows so far. An earlier row that is unfinished stays until it has been measured again."""
        return [row for key, row in self._earlier if key not in self._measured] + list(self._measured.values())

    def ranked_rows(self) -> list[RunRow]:
        """Return all rows in their final order: cases that come with counts by count times time, the rest as given."""
        return sorted(
            self.rows(), key=lambda row: (-(row.count or 0) * row.time_us, self._places.get(self._key(row), -1))
        )

    def rows_of_model_calls(self) -> list[RunRow]:
        """Return the rows that are meant to be timed among the other calls of their model."""
        return [row for row in self.rows() if self._key(row) in self._model_calls]

    def count_missing(self) -> int:
        """Return how many of the jobs' sides have no row yet."""
        return len(self._places.keys() - {self._key(row) for row in self.rows()})

    def _key(self, row: Row) -> _Key:
        settings = {"inputs": "same"} | row.settings  # release 0.1 had no other inputs, and did not name them
        return row.case, *(settings.get(name) or None for name in self._key_settings)

    def _key_of_side(self, side: Side) -> _Key:
        return self._key(Row(**key_fields(side)))
