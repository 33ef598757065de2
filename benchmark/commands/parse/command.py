from __future__ import annotations

import contextlib
import fnmatch
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from benchmark.base.errors import UsageError, hint_for
from benchmark.base.options import option, whole_number
from benchmark.base.progress import progress
from benchmark.base.units import plural
from benchmark.commands.shared.opening import result_of_dump
from benchmark.commands.shared.options import SaveCasesOptions
from benchmark.results.loading import blaming
from benchmark.results.rows.profile import ParseResult, SavedCaseCounts
from benchmark.rules import aliases

if TYPE_CHECKING:
    from benchmark.dumps.reading import Dump

_NAMED_IN_A_WARNING = 8
_MB = 10**6
_PROGRESS_FROM = 10 * _MB  # a smaller file is read in about a second, even if it is packed


class DumpWarning(UserWarning):
    """A part of the dump was lost or left out."""


class Parse(SaveCasesOptions):
    """Turns a profiler dump into a table of operators, forward and backward.

    It reads traces (plain, gzip, bzip2 or xz), the text of key_averages().table(), and MXNet's statistics and traces.

      opperf parse trace.json.gz
      opperf parse trace.json --by shape --op conv2d,linear -o layers.csv
      opperf parse trace.json --save-cases cases.txt && opperf run --cases cases.txt
    """

    heading = "what to measure"

    dump: Any = option(
        None,
        "a file, or - for standard input",
        "DUMP",
        lambda _, name: name if name == "-" else Path(name),
        positional="1",
    )
    by: str = option("op", "split rows by input shapes, or by what ran under them", choices=("op", "shape", "kernel"))
    op: str | Iterable[str] | None = option(None, "only these, such as linear,conv*", "GLOB", repeatable=True)
    alias: Mapping[str, str] | Iterable[str] | None = option(
        None, "count the events called NAME as the operator OP", "NAME=OP", repeatable=True
    )
    table: int | None = option(None, "which table of a text that has several; default: 1", "N", whole_number)

    def __post_init__(self) -> None:
        written = [Path(path).resolve() for path in (*self.output, self.save_cases) if path]
        if isinstance(self.dump, Path) and self.dump.resolve() in written:
            raise UsageError("the dump, --save-cases and -o need different files")
        super().__post_init__()

    def execute(self) -> ParseResult:
        from benchmark.dumps import reading

        by, has_inputs = None if self.by == "op" else self.by, self.by == "shape" or self.save_cases is not None
        with _showing_progress() if self.in_shell else contextlib.nullcontext(self.progress) as heard:
            request = reading.DumpOptions(
                by=by, alias=aliases.user_aliases(self.alias), table=self.table, inputs=has_inputs, progress=heard
            )
            dump = reading.read(self.dump, request)
        summary, self.source = dump.summary, reading.label_of(self.dump)
        try:
            rows = _selected(summary.rows(), self.op, summary.warnings)
            counts = self._save(dump, rows) if self.save_cases is not None else None
        except UsageError as error:
            raise UsageError(f"{self.source}: {error}") from None
        if self.op:
            summary.notes.append("Shares are of the whole profile, not of the operators shown.")
        with blaming(self.source):
            result = result_of_dump(summary, self.source, rows)
        result.saved_cases = counts
        return result

    def _save(self, dump: Dump, rows: list[dict[str, Any]]) -> SavedCaseCounts:
        from benchmark.dumps.saved_cases import cases_of

        if dump.timeline is None:
            raise UsageError("--save-cases needs a trace of torch's, recorded with record_shapes=True")
        saved = cases_of(*dump.timeline, {row["op"] for row in rows}, aliases.user_aliases(self.alias))
        warnings = dump.summary.warnings
        if not saved.cases:
            reasons = "; ".join(f"{op}: {reason}" for (op, _, reason), _ in saved.left_out.most_common(2))
            raise UsageError(f"no call is described fully enough to save ({reasons or 'there are no forward calls'})")
        counts = self.write_cases(saved)
        if counts.left_out:
            names = list(dict.fromkeys(op for (op, _, _), _ in saved.left_out.most_common()))
            listed = ", ".join(names[:_NAMED_IN_A_WARNING]) + (", ..." if len(names) > _NAMED_IN_A_WARNING else "")
            lost = plural(counts.left_out, "call")
            warnings.append(f"{lost} could not be saved ({listed}); the end of the file of cases says why")
        if counts.assumed:
            warnings.append(f"{plural(counts.assumed, 'saved call')} had an argument assumed, as the comments say")
        return counts

    def on_screen(self, result: ParseResult, output_format: str) -> str:
        """Warnings go to standard error, and the screen shows them once."""
        shown = replace(result, warnings=[]) if output_format == "text" else result
        return super().on_screen(shown, output_format)

    def remarks(self, result: ParseResult, output_format: str) -> Iterable[str]:
        yield from (f"warning: {result.source}: {warning}" for warning in result.warnings)
        yield from super().remarks(result, output_format)


def _selected(
    rows: list[dict[str, Any]], wanted: str | Iterable[str] | None, warnings: list[str]
) -> list[dict[str, Any]]:
    """A name matches exactly, under any of its aliases: `relu` is not `leaky_relu`, and `clip` is `clamp`."""
    if not wanted:
        return rows
    present = list(dict.fromkeys(row["op"] for row in rows))
    texts = [wanted] if isinstance(wanted, str) else wanted
    patterns = [part.strip() for text in texts for part in ([text] if text in present else text.split(","))]
    matches = {
        pattern: [pattern]
        if pattern in present
        else [op for op in present if op == aliases.operator_of(pattern) or fnmatch.fnmatchcase(op, pattern)]
        for pattern in patterns
    }
    chosen = {op for ops in matches.values() for op in ops}
    for pattern, ops in matches.items():
        if not ops:
            message = f"no outermost operator matches {pattern!r}{hint_for(pattern, present)}"
            if not chosen:
                raise UsageError(message)
            warnings.append(message)
    return [row for row in rows if row["op"] in chosen]


@contextlib.contextmanager
def _showing_progress() -> Iterator[Callable[[int, int | None], None]]:
    """Through a large file, from when its size is known."""
    with contextlib.ExitStack() as stack:
        advance: Callable[[float], None] | None = None
        shown = 0

        def heard(done: int, size: int | None) -> None:
            nonlocal advance, shown
            if size is None or size < _PROGRESS_FROM:
                return
            advance = advance or stack.enter_context(progress("reading MB", math.ceil(size / _MB)))
            if step := math.ceil(done / _MB) - shown:
                advance(step)
                shown += step

        yield heard
