"""Recognises a dump by its content and hands it to its reader."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from benchmark.base.errors import UsageError
from benchmark.base.files import decode
from benchmark.base.units import format_bytes, plural
from benchmark.dumps import flat, graphs, live, mxnet, prefixes, recorded_work, roofline, streams, text_table, totals
from benchmark.dumps.attribution import Attribution, attribute
from benchmark.dumps.diagnosis.header import add_diagnosis
from benchmark.dumps.events import Events
from benchmark.dumps.gpu_peaks import GpuPeaks, peaks_of
from benchmark.dumps.summary import Summary

MAX_TEXT_BYTES = 128 * 10**6
_MAX_LINE = 20_000
_STRAY_ZEROS = 2

_EVENT_LIST = re.compile(rb'"traceEvents"\s*+:\s*+\[')
_ROOT_LIST = re.compile(rb'\[\s*+(?=\{(?:[^{}]|\{[^{}]*+\}){0,2000}?"ph"\s*+:)')
# An excerpt, or a trace that has lost its beginning.
_FIRST_EVENT = re.compile(rb'(?=\{\s*+(?:"\w+"\s*+:[^{}]{0,2000}?)?"ph"\s*+:\s*+"\w")')
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*+[A-Za-z]")
_OVERLAP = 1 << 16

Progress = Callable[[int, int | None], None]  # bytes read, and the file's size if it has one


@dataclass(frozen=True)
class DumpOptions:
    """How a dump is to be read and added up."""

    by: str | None = None
    alias: Mapping[str, str] = field(default_factory=dict)
    table: int | None = None  # which of a text's tables, from 1
    inputs: bool = False  # keep the arguments of all calls, and not only of those whose work can be counted
    captures: Sequence[graphs.Capture] = ()  # of the graphs that a trace replays
    peaks: dict[str, GpuPeaks] = field(default_factory=dict)  # the user's own table of GPUs
    progress: Progress | None = None


@dataclass
class Dump:
    """A dump's totals, and the events behind them if it is a trace of torch's."""

    summary: Summary
    trace: tuple[Events, Attribution] | None = None


def label_of(source: Any) -> str:
    """Return the name by which messages call the source."""
    if _is_path(source):
        return "standard input" if source == "-" else os.fspath(source)
    return "the profiler" if live.is_profile(source) else "the dump"


def _is_path(source: object) -> bool:
    """Return whether the source names a file, as opposed to being a dump's own text."""
    if isinstance(source, str):
        is_json = source.lstrip().startswith(("{", "[")) and '"' in source
        return not (is_json or "\n" in source or "\0" in source)
    return isinstance(source, os.PathLike)


def read(source: Any, options: DumpOptions) -> Dump:
    """Read a path, `-`, a dump's text or bytes, an open file, a profiler, or what `key_averages()` gives."""
    with _naming(source):
        contents = _contents(source, options)
        if isinstance(contents, Summary):
            if options.captures:
                raise UsageError("--capture needs the trace of a replay, and this dump has no timeline of torch's")
            return Dump(contents)
        return _diagnosed(contents, "live profile" if live.is_profile(source) else "trace", options)


def read_captures(sources: Sequence[Any]) -> list[graphs.Capture]:
    """Return the captures of CUDA graphs in these traces. A folder stands for the traces in it."""
    captures: list[graphs.Capture] = []
    for source in sources:
        is_folder = _is_path(source) and Path(source).is_dir()
        count_before = len(captures)
        for dump in sorted(filter(_is_trace_file, Path(source).glob("*.json*"))) if is_folder else [source]:
            with _naming(dump):
                contents = _contents(dump, DumpOptions(inputs=True))
            if isinstance(contents, Events):
                captures += graphs.captures_in(contents)
        if len(captures) == count_before:
            raise UsageError(
                f"{label_of(source)} holds no capture of a CUDA graph; record one with ProfilerActivity.CPU and "
                "ProfilerActivity.CUDA around `with torch.cuda.graph(...)`"
            )
    return captures


def _is_trace_file(path: Path) -> bool:
    """Return whether a file among captures is a trace. Serving engines put lists of their settings there."""
    with _naming(path), path.open("rb") as file:
        return _find_trace(streams.pieces(file, []))[1] is not None


@contextlib.contextmanager
def _naming(source: Any) -> Iterator[None]:
    """Start the message of any failure with the name of the source."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{label_of(source)}: {error.strerror or error}") from None
    except UsageError as error:
        raise UsageError(f"{label_of(source)}: {error}") from None


def _contents(source: Any, options: DumpOptions) -> Events | Summary:
    """Return the events of one of torch's traces, or the totals of any other dump."""
    if live.is_profile(source):
        return live.read_profile(source)
    if isinstance(source, list) and hasattr(source, "table"):
        source = source.table(row_limit=-1, max_name_column_width=None, max_shapes_column_width=None) + "\n"
    with _opened(source) as (file, size):
        streams.check_size(size or 0)
        return _from_file(file, size, options)


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[tuple[IO[Any], int | None]]:
    """Yield the source as an open file, with its size in bytes if that is known."""
    if isinstance(source, str) and source == "-":
        yield getattr(sys.stdin, "buffer", sys.stdin), None
    elif _is_path(source):
        with open(source, "rb") as file:
            yield file, os.fstat(file.fileno()).st_size or None
    elif isinstance(source, str | bytes):
        data = source.encode(errors="replace") if isinstance(source, str) else source
        yield io.BytesIO(data), len(data)
    elif hasattr(source, "read"):
        yield source, None
    else:
        raise UsageError(
            f"cannot parse an object of type {type(source).__name__}; give a path, a dump's text or a profiler"
        )


def _from_file(file: IO[Any], size: int | None, options: DumpOptions) -> Events | Summary:
    """Return the events of the trace in an open file, or the totals of the table in it."""
    warnings: list[str] = []
    progress = options.progress
    stream = streams.pieces(file, warnings, (lambda done: progress(done, size)) if progress else None)
    head, start = _find_trace(stream)
    contents: Events | Summary
    try:
        if start is None:
            contents = _from_text(decode(head.replace(b"\0", b"")), options)
        else:
            if start.re is _FIRST_EVENT:
                warnings.append("the beginning of the trace is missing; it was read from its first whole event")
            contents = _from_trace(_event_stream(head, start, stream), head[: start.start()], options)
    except UsageError as error:
        raise UsageError("; ".join([str(error), *warnings])) from None
    contents.warnings += warnings
    return contents


def _find_trace(stream: Iterator[bytes]) -> tuple[bytes, re.Match[bytes] | None]:
    """Read until a list of trace events opens, or else to the end."""
    parts: list[bytes] = []
    size, tail = 0, b""
    for piece in stream:
        if not size and piece[:1024].count(0) > _STRAY_ZEROS:
            raise UsageError("a binary file, not a profiler dump")
        parts.append(piece)
        size += len(piece)
        recent = tail + piece
        if b'"traceEvents"' in recent or b'"ph"' in recent:
            recent = _COLOUR.sub(b"", recent)
            if start := _EVENT_LIST.search(recent) or _ROOT_LIST.search(recent) or _FIRST_EVENT.search(recent):
                return recent, start
        if size > MAX_TEXT_BYTES:
            raise UsageError(f"no trace starts in its first {format_bytes(MAX_TEXT_BYTES)}, the limit for a text")
        tail = recent[-_OVERLAP:]
    return b"".join(parts), None


def _event_stream(head: bytes, start: re.Match[bytes], rest: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the bytes from inside the list on, without the colours and line prefixes of the log that held it."""
    stream = itertools.chain([head[start.end() :]], rest)
    before = head[max(head.rfind(b"\n", 0, start.start()) + 1, start.start() - prefixes.MAX_LENGTH) : start.start()]
    prefix = before.strip(b" \t\r{") if b'"' not in before and re.search(rb"[\w>]", before) else b""
    pattern = _COLOUR.pattern
    if prefix:
        pattern += b"|" + prefixes.pattern_of(prefix.decode(errors="replace")).encode().replace(b"^", b"(?<=\n)", 1)
    return _without(re.compile(pattern), stream, always=bool(prefix))


def _without(unwanted: re.Pattern[bytes], stream: Iterator[bytes], always: bool) -> Iterator[bytes]:
    """Yield the stream without what matches. Unless `always`, only pieces with a colour code are searched."""
    held = b""
    for piece in stream:
        if not (always or held or b"\x1b" in piece):
            yield piece
            continue
        text = held + piece
        cut = max(text.rfind(b"\n", -_OVERLAP), text.rfind(b"\x1b", -16))
        text, held = (text[:cut], text[cut:]) if cut >= 0 else (text, b"")
        yield unwanted.sub(b"", _COLOUR.sub(b"", text))
    yield unwanted.sub(b"", _COLOUR.sub(b"", held))


def _from_trace(stream: Iterator[bytes], preamble: bytes, options: DumpOptions) -> Events | Summary:
    """Return a trace's events, or its totals if it is MXNet's. `preamble` is the text before the events."""
    from benchmark.dumps.chrome_trace import TraceCollector

    if options.table not in (None, 1):
        raise UsageError("--table chooses among the tables of a text, and this is a trace")
    trace = TraceCollector(lambda name: options.inputs or recorded_work.has_formula(name))
    events = trace.read(stream, preamble)
    if trace.is_mxnet:
        statistics = mxnet.from_events(events, trace.threads_of("gpu/"))
        return mxnet.summarise(statistics, "MXNet trace", options.by, options.alias)
    return events


def _diagnosed(events: Events, format: str, options: DumpOptions) -> Dump:
    """Attribute a trace's events, add them up, and say where its time went."""
    if graphs.replays_graphs(events):
        graphs.add_captured_operators(events, [*options.captures, *graphs.captures_in(events)])
    if options.captures and not events.replays:
        events.warnings.append("no capture that --capture gave fits a graph that this trace replays")
    attribution = attribute(events, options.alias, open_regions=options.by == "shape")
    peaks = _peaks(events, attribution, options.peaks)
    work = roofline.count_work(events, attribution, peaks)
    summary = totals.summarise(events, attribution, format, options.by, work)
    add_diagnosis(summary, events, attribution, work, peaks)
    return Dump(summary, (events, attribution))


def _peaks(events: Events, attribution: Attribution, users_table: dict[str, GpuPeaks]) -> GpuPeaks | None:
    """Return the peaks of the GPUs that ran the kernels, if they are all of one kind."""
    gpus = {events.gpu_of(process) for process in np.unique(events.process_of(attribution.kernels)).tolist()}
    return peaks_of(gpus.pop(), users_table) if len(gpus) == 1 else None


def _from_text(text: str, options: DumpOptions) -> Summary:
    """Return the totals of the chosen table in a text: one of torch's profiler, or MXNet's statistics."""
    if not text.strip():
        raise UsageError("it is empty")
    tables: list[Any] = []
    if "Name" in text:
        # Cells may have been set apart with the bars of a Markdown table.
        lines = [" ".join(w for w in line[:_MAX_LINE].split() if w != "|") for line in text.split("\n")]
        tables = [*text_table.read_tables(lines), *mxnet.read_text(lines)]
    tables = tables or mxnet.read_json(text)
    if not tables:
        raise UsageError(_what_it_is(text))
    number = options.table or 1
    if not 1 <= number <= len(tables):
        raise UsageError(f"there is no table {number}; it holds {plural(len(tables), 'table')}")
    table = tables[number - 1]
    if isinstance(table, mxnet.Statistics):
        summary = mxnet.summarise(table, "MXNet statistics", options.by, options.alias)
    else:
        summary = flat.summarise(table, options.by, options.alias)
    if options.table is None and any(other != table for other in tables):
        whose = f", that of {table.writer}" if isinstance(table, text_table.ProfilerTable) and table.writer else ""
        summary.warnings.append(
            f"it holds {len(tables)} tables and the first was read{whose}; choose another with --table N"
        )
    return summary


def _what_it_is(text: str) -> str:
    """Return a message for a text that is no dump, which names what it is if we know that."""
    head = text[:4096]
    if '"format"' in head and '"kind"' in head:
        return "a result saved by opperf, not a profiler dump; `opperf report` shows it"
    if re.search(r"^cnt: \d+, ", head, re.MULTILINE):
        return "an operator input log, not a profiler dump; `opperf run --cases` times its calls"
    if '"nodes"' in head and '"schema"' in head:
        return "an execution trace, which has no times; export the profile with export_chrome_trace"
    if head.lstrip().startswith(("{", "[")):
        return "JSON with no list of trace events"
    return "not a profiler dump: it holds no trace, no table of key_averages() and no statistics of MXNet"
