import bz2
import codecs
import gzip
import io
import lzma
import sys

import pytest

from benchmark.base.files import decode, read_text
from benchmark.dumps import streams

WIDE = ["utf-16", "utf-32"]
ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", *WIDE]
RULE = "-" * 200 + "\n"
TEXTS = {
    "a short call": "ones([4, 4])",
    "micro": "relu(T([4])) # 3 µs\n",
    "times": "# 2×2\nrelu(T([4]))",
    "a last accent": "relu(T([4])) # café",
    "quotes": "# “big”, 5 €\nrelu(T([4]))\n",
    "starts like a bitmap": "BM_add/8  3.25 µs  3.20 µs  210000\n",
    "a table": f"{RULE}  Name   Self CPU\n{RULE}  aten::mm   3.1µs\n{RULE}",
    "a stale declaration": "# coding: utf-8\n# µs\n",
    "starts with a sign": "±µ\n",
    "thousands in French": "case;forward_wall_us\nf();1\xa0234,5\n",
    "late": "relu(T([4]))\n" * 30_000 + "# µs\n",
}


def streamed(data):
    return b"".join(streams.pieces(io.BytesIO(data), []))


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_is_the_same_in_every_encoding_with_or_without_padding(name, encoding):
    data = TEXTS[name].encode(encoding)
    assert decode(data) == TEXTS[name]
    assert decode(data + bytes(4096)).rstrip("\0") == TEXTS[name]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_colours_and_carriage_returns_are_dropped(encoding):
    line = "\x1b[0;32mBM_add/8  \x1b[m\x1b[0;33m3.25 µs\x1b[m\r\n"
    assert decode((line * 3).encode(encoding)) == "BM_add/8  3.25 µs\n" * 3


def test_valid_utf8_is_never_taken_for_a_code_page():
    text = "flatten(T([8, 64, 28, 28], layout='channels_last'), 1) # 测试注释 🚀\n"
    assert decode(text.encode()) == text


@pytest.mark.parametrize("comment", ["これは、テスト。".encode("cp932"), "“µs”".encode() + b"\xff"])
def test_a_comment_in_no_known_encoding_spares_the_calls(comment):
    for call in ("cos(T([4]))\n# ", "cos(T([16]))\n# "):
        assert decode(call.encode() + comment).startswith(call)


@pytest.mark.parametrize("encoding", WIDE)
def test_a_dump_cut_inside_a_character_loses_only_that(encoding):
    text = TEXTS["a table"]
    assert streamed(text.encode(encoding)[:-1]).decode() == text[:-1] + "\ufffd"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_file_has_no_text_even_with_a_mark(encoding):
    assert decode("".encode(encoding)) == ""


def test_standard_input_is_decoded_like_a_file(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("3 µs\n".encode("cp1252"))))
    assert read_text("-") == "3 µs\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", *WIDE])
def test_a_streams_first_piece_may_end_anywhere(encoding, monkeypatch):
    text = '{"name": "aten::mm", "dur": 1},\n' * 4 + '{"name": "é 测试🚀"}\n'
    data = text.encode(encoding)
    for size in range(len(data) - 40, len(data)):
        monkeypatch.setattr(streams, "PIECE_BYTES", size)
        assert streamed(data).decode() == text


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_a_packed_stream_may_leave_ascii_long_after_its_head(encoding, monkeypatch):
    monkeypatch.setattr(streams, "PIECE_BYTES", 10_001)
    text = "".join(f'{{"ts": {number}}},\n' for number in range(10_000)) + '{"name": "µ🚀"}'
    assert streamed(gzip.compress(text.encode(encoding))).decode() == text


def test_a_stream_is_recognised_without_reading_on():
    file = io.BytesIO(b'{"ph": "X"},\n' * streams.PIECE_BYTES)
    next(streams.pieces(file, []))
    assert file.tell() == streams.PIECE_BYTES


def test_a_bad_byte_in_a_stream_leaves_its_utf8_alone():
    data = '{"name": "µ"}, '.encode() + b'{"name": "\xff"}, '
    assert streamed(data) == data


def test_a_bad_byte_in_utf8_spares_the_ascii_and_the_lines():
    first, second = decode("relu 测试 ".encode() + b"\x81\n3 us").split("\n")
    assert first.startswith("relu ") and second == "3 us"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_mark_gives_the_byte_order(encoding):
    data = ("\ufeff" + TEXTS["micro"]).encode(encoding)
    assert decode(data) == streamed(data).decode() == TEXTS["micro"]


def test_no_error_handler_is_registered_for_the_process():
    with pytest.raises(LookupError):
        codecs.lookup_error("opperf")


@pytest.mark.parametrize(("library", "name"), [(gzip, "gzip"), (bz2, "bzip2"), (lzma, "xz")])
def test_a_cut_stream_gives_all_that_comes_before_the_cut(library, name, monkeypatch):
    monkeypatch.setattr(streams, "PIECE_BYTES", 700)
    data, warnings = b"".join(b'{"ts": %d},\n' % number for number in range(2000)), []
    cut = library.compress(data) + library.compress(data)[:20]
    assert b"".join(streams.pieces(io.BytesIO(cut), warnings)).startswith(data)
    assert warnings == [f"the {name} data is cut short"]
