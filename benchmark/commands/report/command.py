from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from benchmark.base.files import StrPath
from benchmark.base.options import option
from benchmark.commands.report.merging import check_alike, merge
from benchmark.commands.shared.command import Command
from benchmark.commands.shared.destination import Destination
from benchmark.commands.shared.shards import other_notes, shard_notes
from benchmark.results import views
from benchmark.results.loading import load_result
from benchmark.results.result import Result


class Report(Command):
    """Renders saved results in another format. Several files are merged."""

    files: Sequence[StrPath] = option((), "opperf's JSON or CSV, or another tool's result", "FILE", positional="+")

    def __post_init__(self) -> None:
        parts = [_loaded(path) for path in self.files]
        check_alike(self.files, parts)
        self._result = parts[0] if len(parts) == 1 else merge(parts)
        typed = views.typed(self._result)
        if of_shards := shard_notes(typed.shards):
            self._result.header["notes"] = other_notes(typed) + of_shards

    @cached_property
    def destination(self) -> Destination:
        return self.destination_for(self._result.kind)

    def execute(self) -> Result:
        return self._result

    def remarks(self, result: Result, output_format: str) -> Iterable[str]:
        """Most formats have no place for the notes, which may be warnings."""
        return () if output_format in ("text", "md") else result.header.get("notes") or ()


def _loaded(path: StrPath) -> Result:
    result = load_result(path, any_format=True)
    if (timer := result.header.get("timer", "opperf")) != "opperf":
        note = f"The times are those of {timer}, not of opperf's timer."
        result.header["notes"] = list(dict.fromkeys([note, *(result.header.get("notes") or ())]))
    return result
