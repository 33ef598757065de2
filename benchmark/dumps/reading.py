"""Recognises a dump by its content and hands it to its reader."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from benchmark.base.errors import UsageError
from benchmark.base.files import decode
from benchmark.base.units import format_bytes, plural
from benchmark.dumps import flat, live, mxnet, prefixes, streams, text_table, timeline
from benchmark.dumps.attribution import Attribution, attribute
from benchmark.dumps.events import Events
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
    by: str | None = None
    alias: Mapping[str, str] = field(default_factory=dict)
    table: int | None = None  # which of a text's tables, from 1
    inputs: bool = False  # keep the arguments of the calls
    progress: Progress | None = None


@dataclass
class Dump:
    summary: Summary
    timeline: tuple[Events, Attribution] | None = None


def label_of(source: Any) -> str:
    """How messages name the source."""
    if _is_path(source):
        return "standard input" if source == "-" else os.fspath(source)
    return "the profiler" if live.is_profile(source) else "the dump"


def _is_path(source: object) -> bool:
    if isinstance(source, str):
        is_json = source.lstrip().startswith(("{", "[")) and '"' in source
        return not (is_json or "\n" in source or "\0" in source)
    return isinstance(source, os.PathLike)


def read(source: Any, request: DumpOptions) -> Dump:
    """`source` is a path, `-`, the dump's text or bytes, an open file, a profiler, or what `key_averages()` gives."""
    try:
        if live.is_profile(source):
            return _from_events(live.read_profile(source, request.inputs), "live profile", request)
        if isinstance(source, list) and hasattr(source, "table"):
            source = source.table(row_limit=-1, max_name_column_width=None, max_shapes_column_width=None) + "\n"
        with _opened(source) as (file, size):
            streams.check_size(size or 0)
            return _from_file(file, size, request)
    except OSError as error:
        raise UsageError(f"{label_of(source)}: {error.strerror or error}") from None
    except UsageError as error:
        raise UsageError(f"{label_of(source)}: {error}") from None


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[tuple[IO[Any], int | None]]:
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


def _from_file(file: IO[Any], size: int | None, request: DumpOptions) -> Dump:
    warnings: list[str] = []
    progress = request.progress
    stream = streams.pieces(file, warnings, (lambda done: progress(done, size)) if progress else None)
    head, start = _find_trace(stream)
    try:
        if start is None:
            dump = Dump(_from_text(decode(head.replace(b"\0", b"")), request))
        else:
            if start.re is _FIRST_EVENT:
                warnings.append("the beginning of the trace is missing; it was read from its first whole event")
            dump = _from_trace(_event_stream(head, start, stream), request)
    except UsageError as error:
        raise UsageError("; ".join([str(error), *warnings])) from None
    dump.summary.warnings += warnings
    return dump


def _find_trace(stream: Iterator[bytes]) -> tuple[bytes, re.Match[bytes] | None]:
    """Reads until a list of trace events opens, or else to the end."""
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
    """The bytes from inside the list on, without the colours and line prefixes of a log that it was copied from."""
    stream = itertools.chain([head[start.end() :]], rest)
    before = head[max(head.rfind(b"\n", 0, start.start()) + 1, start.start() - prefixes.MAX_LENGTH) : start.start()]
    prefix = before.strip(b" \t\r{") if b'"' not in before and re.search(rb"[\w>]", before) else b""
    pattern = _COLOUR.pattern
    if prefix:
        pattern += b"|" + prefixes.pattern_of(prefix.decode(errors="replace")).encode().replace(b"^", b"(?<=\n)", 1)
    return _without(re.compile(pattern), stream, always=bool(prefix))


def _without(unwanted: re.Pattern[bytes], stream: Iterator[bytes], always: bool) -> Iterator[bytes]:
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


def _from_trace(stream: Iterator[bytes], request: DumpOptions) -> Dump:
    from benchmark.dumps.chrome_trace import TraceCollector

    if request.table not in (None, 1):
        raise UsageError("--table chooses among the tables of a text, and this is a trace")
    trace = TraceCollector(request.inputs)
    events = trace.read(stream)
    if trace.is_mxnet:
        statistics = mxnet.from_events(events, trace.device_threads())
        return Dump(mxnet.summarise(statistics, "MXNet trace", request.by, request.alias))
    return _from_events(events, "trace", request)


def _from_events(events: Events, format: str, request: DumpOptions) -> Dump:
    found = attribute(events, request.alias, open_regions=request.by == "shape")
    return Dump(timeline.summarise(events, found, format, request.by), (events, found))


def _from_text(text: str, request: DumpOptions) -> Summary:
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
    number = request.table or 1
    if not 1 <= number <= len(tables):
        raise UsageError(f"there is no table {number}; it holds {plural(len(tables), 'table')}")
    table = tables[number - 1]
    if isinstance(table, mxnet.Statistics):
        summary = mxnet.summarise(table, "MXNet statistics", request.by, request.alias)
    else:
        summary = flat.summarise(table, request.by, request.alias)
    if request.table is None and any(other != table for other in tables):
        whose = f", that of {table.writer}" if isinstance(table, text_table.ProfilerTable) and table.writer else ""
        summary.warnings.append(
            f"it holds {len(tables)} tables and the first was read{whose}; choose another with --table N"
        )
    return summary


def _what_it_is(text: str) -> str:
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
