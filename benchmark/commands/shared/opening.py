"""Opens a file that holds a result or a profiler's dump."""

from __future__ import annotations

from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from benchmark.base.errors import UsageError
from benchmark.base.files import StrPath
from benchmark.results.loading import blaming, load_result
from benchmark.results.rows.profile import ClockTotals, ParseResult, ProfileRow
from benchmark.results.rows.records import from_json

if TYPE_CHECKING:
    from benchmark.dumps.summary import Summary


def open_result_or_dump(path: StrPath) -> Any:
    """Return the result in a file, or what `parse` makes of the dump in it. The path `-` is standard input."""
    from benchmark.results.readers import NotAResult

    is_file = str(path) != "-" and Path(path).is_file()
    if is_file and _is_trace(Path(path)):  # it may be gigabytes, which `parse` reads in pieces
        return _parse_dump(Path(path), path)
    try:
        return load_result(path, any_format=True, will_be_saved=False)
    except NotAResult as refusal:
        try:
            return _parse_dump(Path(path) if is_file else refusal.text.encode(), path)
        except UsageError as error:
            raise UsageError(
                f"{refusal}. Nor is it a dump that `parse` reads: {str(error).removeprefix(f'{Path(path)}: ')}"
            ) from None


def _is_trace(path: Path) -> bool:
    """Return whether a file, packed or not, begins like a profiler's trace."""
    from benchmark.dumps import streams
    from benchmark.results.readers import starts_like_a_trace

    try:
        with path.open("rb") as file:
            head = next(streams.pieces(file, []), b"")
    except (OSError, UsageError):  # whoever reads it next says why
        return False
    return starts_like_a_trace(head.decode(errors="replace"))


def _parse_dump(dump: Path | bytes, label: StrPath) -> Any:
    """Return the result of `parse` with its default options. `label` names the dump in a message."""
    from benchmark.dumps import reading

    summary = reading.read(dump, reading.DumpOptions()).summary
    with blaming(label):
        return result_of_dump(summary, reading.label_of(dump), summary.rows())


def result_of_dump(summary: Summary, source: str, rows: list[dict[str, Any]]) -> ParseResult:
    """Return a dump's summary as a result of `parse`. `rows` are all of `summary.rows()`, or some."""
    result = ParseResult(
        source=PurePath(source).name,
        by=summary.by,
        totals=ClockTotals(cpu_us=summary.total("cpu"), device_us=summary.total("device")),
        notes=summary.notes,
        warnings=summary.warnings,
        rows=from_json(rows, list[ProfileRow]),
    )
    result.update(from_json(summary.diagnosis, ParseResult))
    environment = result.add_environment({"source": result.source, "dump_format": summary.format})
    for row in result.rows:
        row.environment = environment
    return result
