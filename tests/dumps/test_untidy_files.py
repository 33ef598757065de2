import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys

import pytest

from benchmark import parse
from benchmark.base.errors import UsageError
from benchmark.dumps import json_list, reading, streams

from .traces import cells, cells_of, event, op, text_of

EVENTS = [op("relu" if number % 2 else "mm", 10 * number, 2) for number in range(200)]
TRACE = text_of(EVENTS)
CLEAN = {("mm", "forward"): (100, 200), ("relu", "forward"): (100, 200)}

SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip in two members": lambda text: gzip.compress(text[:999].encode()) + gzip.compress(text[999:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "bzip2 in two streams": lambda text: bz2.compress(text[:999].encode()) + bz2.compress(text[999:].encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "xz in two streams": lambda text: lzma.compress(text[:999].encode()) + lzma.compress(text[999:].encode()),
    "fenced": lambda text: f"My trace [attached]:\n```json\n{text}```\nThanks {{all}}\n".encode(),
    "coloured": lambda text: re.sub(r'"\w+"', "\x1b[34;1m\\g<0>\x1b[0m", text).encode(),
    "logged": lambda text: "".join(f"[rank0] 12:00:{n} INFO {s}\n" for n, s in enumerate(text.split("\n"))).encode(),
    "a list at the root": lambda _: json.dumps(EVENTS).encode(),
    "sorted keys": lambda _: json.dumps({"traceEvents": EVENTS}, sort_keys=True, separators=(",", ":")).encode(),
    "quoted times": lambda text: re.sub(r'("ts"|"dur"): (\d+)', r'\1: "\2"', text).encode(),
    "infinite occupancy": lambda text: text.replace('"args": {}', '"args": {"blocks per SM": inf}').encode(),
    "objects in args": lambda text: text.replace("{}", '{"inputs": [{"name": "a"}, {"name": "b"}]}').encode(),
    "a trailing comma": lambda text: text.replace("}\n ]", "},\n ]").encode(),
}


@pytest.fixture(params=[1 << 20, 700], ids=["one piece", "many pieces"])
def pieces(request, monkeypatch):
    monkeypatch.setattr(streams, "PIECE_BYTES", request.param)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_trace_reads_the_same_however_it_was_saved(form, pieces):
    result = parse(SAVED_AS[form](TRACE))
    assert (cells_of(result), result.header["warnings"]) == (CLEAN, [])


def test_paths_open_files_and_standard_input_are_read(tmp_path, monkeypatch):
    path = tmp_path / "no_extension"
    path.write_bytes(gzip.compress(TRACE.encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    assert cells(path) == cells(str(path)) == cells("-") == cells(io.StringIO(TRACE)) == CLEAN


def test_progress_counts_up_to_the_files_size(tmp_path, pieces):
    (tmp_path / "trace").write_text(TRACE)
    seen = []
    parse(tmp_path / "trace", progress=lambda done, size: seen.append((done, size)))
    assert seen == sorted(seen)
    assert seen[-1] == (len(TRACE), len(TRACE))


@pytest.mark.parametrize("name", [r"C:\Users\x\model.py(12): forward", 'say "hello" twice', "ends with \\"])
@pytest.mark.parametrize("place", [0, 77, 200])
def test_an_unescaped_name_costs_nothing_but_a_warning(name, place, pieces):
    events = [*EVENTS[:place], event("@", 0, 1, "user_annotation"), *EVENTS[place:]]
    result = parse(text_of(events).replace("@", name))
    assert cells_of(result) == CLEAN
    assert result.header["warnings"] == ["1 event had an unescaped quote or backslash; none was lost"]


@pytest.mark.parametrize("damage", ['"ts": 7 70', '"ts": [770]', '"ts": 770, "x": {', '"ts": 770, "x": "'])
def test_a_broken_event_is_lost_alone_and_named(damage, pieces):
    result = parse(TRACE.replace('"ts": 770', damage))
    assert cells_of(result) == CLEAN | {("relu", "forward"): (99, 198)}
    assert re.match("1 event could not be read .*aten::relu", *result.header["warnings"])


def test_events_with_impossible_times_are_left_out_with_a_warning():
    result = parse(
        text_of([*EVENTS, op("mm", 5, -1), op("mm", 1e30, 1), op("mm", None, 1), op("mm", 9, 0) | {"ph": "B"}])
    )
    assert cells_of(result) == CLEAN
    assert [warning[:9] for warning in result.header["warnings"]] == ["3 events ", "1 begin o"]


def test_a_cut_trace_gives_every_whole_event_before_the_cut(pieces):
    result = parse(TRACE[: TRACE.index('"ts": 1000')])
    assert cells_of(result) == {("mm", "forward"): (50, 100), ("relu", "forward"): (50, 100)}
    assert "cut short" in result.header["warnings"][0]


def test_a_trace_without_its_beginning_is_read_from_the_next_event():
    result = parse(TRACE[TRACE.index('"ts": 990') :])
    assert cells_of(result) == {("mm", "forward"): (50, 100), ("relu", "forward"): (50, 100)}
    assert "beginning of the trace is missing" in result.header["warnings"][0]


def test_cut_or_damaged_gzip_gives_what_can_be_unpacked():
    packed = gzip.compress(TRACE.encode())
    cut = parse(packed[: len(packed) // 2])
    assert 0 < cut.header["totals"]["cpu_us"] < 400
    assert "the gzip data is cut short" in cut.header["warnings"]
    wrong_sum = parse(packed[:-8] + bytes(8))
    assert "the gzip data is damaged" in wrong_sum.header["warnings"][-1]


def test_cut_xz_gives_what_can_be_unpacked():
    packed = lzma.compress(TRACE.encode())
    cut = parse(packed[: len(packed) // 2])
    assert 0 < cut.header["totals"]["cpu_us"] < 400
    assert "the xz data is cut short" in cut.header["warnings"]


@pytest.mark.parametrize("packing", [bz2, lzma])
def test_every_packing_has_the_limit_on_its_ratio(packing, monkeypatch):
    monkeypatch.setattr(streams, "_RATIO_JUDGED_FROM", 100_000)
    with pytest.raises(UsageError, match="times its size"):
        parse(packing.compress(b'{"traceEvents": [' + b" " * 2_000_000))


def test_a_second_trace_in_the_file_is_mentioned(pieces):
    result = parse(TRACE * 2)
    assert cells_of(result) == CLEAN
    assert "more events follow" in result.header["warnings"][0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"hello\nworld\n", "not a profiler dump"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "binary"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b'{"a": [1, 2]}', "no list of trace events"),
        (b'{"format": 1, "kind": "run"}', "opperf report"),
        (b'{"traceEvents": []}', "no operators and no kernels"),
        (b'{"traceEvents": [{"ph": "X", "na', "cut short"),
        (b"BZh9 not bzip2", "bzip2 data is damaged"),
        (b"\xfd7zXZ is not xz at all", "xz data is damaged"),
        (gzip.compress(bz2.compress(b"text")), "packed twice"),
        (b"\x1f\x8b not gzip", "gzip data is damaged"),
        (b'{"traceEvents": [' + b"1," * 10**6, "5,000 such events in a row"),
        (b"[" * 200_000, "no list of trace events"),
        (b'{"traceEvents": [{"ph": "X", "args": ' + b'{"a": ' * 200_000, "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_gets_one_line_with_the_file_and_the_cause(data, cause, tmp_path):
    (tmp_path / "input").write_bytes(data)
    with pytest.raises(UsageError, match=f"^[^\n]*input: [^\n]*{cause}[^\n]*$"):
        parse(tmp_path / "input")


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path in (tmp_path / "absent.json", tmp_path):
        with pytest.raises(UsageError, match=re.escape(str(path))):
            parse(path)


def test_json_as_deep_as_the_stated_limit_is_read():
    deep = "[" * json_list.MAX_DEPTH + "]" * json_list.MAX_DEPTH
    assert cells(TRACE.replace('"args": {}', f'"args": {{"a": {deep}}}')) == CLEAN


@pytest.mark.parametrize(
    ("module", "limit", "data", "cause"),
    [
        (streams, "MAX_UNPACKED_BYTES", b'{"traceEvents": [' + b'{"ph": "i"},' * 400_000, "unpacked"),
        (streams, "_RATIO_JUDGED_FROM", b'{"traceEvents": [' + b" " * 5_000_000, "times its size"),
        (json_list, "MAX_EVENT_BYTES", b'{"traceEvents": [{"name": "' + b"a" * 5_000_000, "an event is larger"),
        (reading, "MAX_TEXT_BYTES", b"text\n" * 1_000_000, "the limit for a text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reading_stops_at_each_limit(module, limit, data, cause, monkeypatch):
    monkeypatch.setattr(module, limit, 100_000)
    with pytest.raises(UsageError, match=cause):
        parse(gzip.compress(data))
