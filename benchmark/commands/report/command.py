"""The options of `opperf report`, and how it opens its files."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from benchmark.base.files import StrPath
from benchmark.base.options import option
from benchmark.commands.report.merging import check_mergeable, merge, timer_of
from benchmark.commands.shared.command import Command
from benchmark.commands.shared.destination import Destination
from benchmark.commands.shared.shards import other_notes, shard_notes
from benchmark.results.loading import load_result
from benchmark.results.result import Result
from benchmark.results.rows.run import OWN_TIMER


class Report(Command):
    """Shows saved results, or converts them to another format. Several files are merged into one result.

    opperf report run.json -o run.html
    opperf report shard-1.json shard-2.json -o whole.json
    """

    files: Sequence[StrPath] = option(
        (), "The results to read: opperf's JSON or CSV, or a file of another benchmark tool.", "FILE", positional="+"
    )

    def __post_init__(self) -> None:
        """Read the files at once, since the formats that -o allows depend on their kind."""
        parts = [_load_with_timer_note(path) for path in self.files]
        check_mergeable(self.files, parts)
        self._result = parts[0] if len(parts) == 1 else merge(parts)
        if about_shards := shard_notes(self._result.shards):
            self._result.notes = other_notes(self._result) + about_shards

    @cached_property
    def destination(self) -> Destination:
        return self.destination_for(self._result.kind)

    def execute(self) -> Result:
        return self._result

    def remarks(self, result: Result, output_format: str) -> Iterable[str]:
        """Return the notes, which may be warnings, unless the printed format has a place for them."""
        return () if output_format in ("text", "md") else result.notes


def _load_with_timer_note(path: StrPath) -> Result:
    """Open a result in any format. If another tool took its times, its first note says so."""
    result = load_result(path, any_format=True)
    if (timer := timer_of(result)) != OWN_TIMER:
        note = f"The times are those of {timer}, not of opperf's timer."
        result.notes = list(dict.fromkeys([note, *result.notes]))
    return result
