"""The `parse` command: a profiler's dump as a table of operators, and a GPU trace as a diagnosis."""

from __future__ import annotations

import contextlib
import fnmatch
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from benchmark.base.errors import UsageError, hint_for
from benchmark.base.files import StrPath, is_file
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

    For a GPU trace it also says why the GPU was idle, and which calls are far from the hardware's limit. It reads
    traces (plain, gzip, bzip2 or xz), the text of key_averages().table(), and MXNet's statistics and traces.

      opperf parse trace.json.gz
      opperf parse trace.json --by shape --op conv2d,linear -o layers.csv
      opperf parse decode.json --capture capture_traces/
      opperf parse trace.json --save-cases cases.txt && opperf run --cases cases.txt
    """

    heading = "what to measure"

    dump: Any = option(
        None,
        "The profiler's file, or - for standard input.",
        "DUMP",
        lambda _, name: name if name == "-" else Path(name),
        positional="1",
    )
    by: str = option(
        "op",
        "Split each operator's row by its input shapes, or by the kernels under it.",
        choices=("op", "shape", "kernel"),
    )
    op: str | Iterable[str] | None = option(
        None, "Show only these operators, such as linear,conv*.", "GLOB", repeatable=True
    )
    alias: Mapping[str, str] | Iterable[str] | None = option(
        None, "Count the events called NAME as the operator OP.", "NAME=OP", repeatable=True
    )
    capture: Any = option(
        None,
        "Give the kernels of CUDA graphs to their operators, from the trace of their capture or a folder of such.",
        "FILE|FOLDER",
        repeatable=True,
    )
    peaks: StrPath | None = option(None, "Read the peaks of further GPUs from this TOML file.", "FILE")
    table: int | None = option(None, "Read this table of a text that has several (default: 1).", "N", whole_number)

    @property
    def _captures(self) -> list[Any]:
        """The sources that --capture names. From Python each may be anything that `parse` takes."""
        if self.capture is None:
            return []
        return list(self.capture) if isinstance(self.capture, list | tuple) else [self.capture]

    def __post_init__(self) -> None:
        written = [Path(path).resolve() for path in (*self.output, self.save_cases) if path]
        read = [Path(path) for path in (self.dump, self.peaks, *self._captures) if isinstance(path, str | Path)]
        if any(path.resolve() in written for path in read if is_file(str(path))):
            raise UsageError("the dump, --save-cases and -o need different files")
        super().__post_init__()

    def execute(self) -> ParseResult:
        """Read the dump, keep the rows that --op names, and save their calls if asked."""
        from benchmark.dumps import gpu_peaks, reading  # these import NumPy, which --help need not

        with _showing_progress() if self.in_shell else contextlib.nullcontext(self.progress) as on_progress:
            options = reading.DumpOptions(
                by=None if self.by == "op" else self.by,
                alias=aliases.user_aliases(self.alias),
                table=self.table,
                inputs=self.by == "shape" or self.save_cases is not None,
                peaks=gpu_peaks.read_peaks(self.peaks) if self.peaks else {},
                captures=reading.read_captures(self._captures),
                progress=on_progress,
            )
            dump = reading.read(self.dump, options)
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
        if result.limits:
            shown = {row.op for row in result.rows}
            result.limits.calls = [call for call in result.limits.calls if call.op in shown]
        result.saved_cases = counts
        return result

    def _save(self, dump: Dump, rows: list[dict[str, Any]]) -> SavedCaseCounts:
        """Write the calls of these rows to the file of cases, and warn of those that could not be written whole."""
        from benchmark.dumps.saved_cases import cases_of

        if dump.trace is None:
            raise UsageError("--save-cases needs a trace of torch's, recorded with record_shapes=True")
        saved = cases_of(*dump.trace, {row["op"] for row in rows}, aliases.user_aliases(self.alias))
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
        """Return the result's text without its warnings, which go to standard error."""
        shown = replace(result, warnings=[]) if output_format == "text" else result
        return super().on_screen(shown, output_format)

    def remarks(self, result: ParseResult, output_format: str) -> Iterable[str]:
        yield from (f"warning: {result.source}: {warning}" for warning in result.warnings)
        yield from super().remarks(result, output_format)


def _selected(
    rows: list[dict[str, Any]], wanted: str | Iterable[str] | None, warnings: list[str]
) -> list[dict[str, Any]]:
    """Return the rows that --op names. A name matches whole, under any alias: `clip` is `clamp`, `relu` not `relu6`."""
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
    """Yield a function that shows the progress through a large file, once its size is known."""
    with contextlib.ExitStack() as stack:
        advance: Callable[[float], None] | None = None
        shown = 0

        def on_progress(done: int, size: int | None) -> None:
            nonlocal advance, shown
            if size is None or size < _PROGRESS_FROM:
                return
            advance = advance or stack.enter_context(progress("reading MB", math.ceil(size / _MB)))
            if step := math.ceil(done / _MB) - shown:
                advance(step)
                shown += step

        yield on_progress
