"""A dump's bytes in pieces: unpacked and in UTF-8, whatever it was saved as."""

from __future__ import annotations

import codecs
import itertools
import json
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from benchmark.base.errors import UsageError
from benchmark.base.units import format_bytes

# Large enough that Python's work a piece is nothing, small enough that a piece's events stay in the cache.
PIECE_BYTES = 1 << 20
MAX_UNPACKED_BYTES = 32 * 10**9
# Real traces pack between 10 and 50 to 1. The ratio is judged only past some size, so that padding does no harm.
MAX_PACKING_RATIO = 500
_RATIO_JUDGED_FROM = 64 * 10**6

_GZIP = b"\x1f\x8b"
_PACKINGS = {_GZIP: "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it first, or pipe it in as -",
    b"SQLite format 3": "an SQLite database, not a profiler dump that opperf reads",
    **dict.fromkeys(_PACKINGS, "packed twice; unpack it once first"),
}

_Steps = Iterator[tuple[int, bytes]]  # how many packed bytes were taken, and what came out


def pieces(file: IO[Any], warnings: list[str], advance: Callable[[int], None] | None = None) -> Iterator[bytes]:
    """`advance` hears how many of the file's own bytes have been read."""
    stream = _read(file, advance)
    first = next(stream, b"")
    stream = itertools.chain([first], stream)
    for magic in _PACKINGS:
        if first.startswith(magic):
            stream = _within_limits(
                _gunzipped(stream, warnings) if magic == _GZIP else _unpacked(stream, magic, warnings)
            )
    return _as_utf8(stream)


def check_size(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise UsageError(f"larger than the limit of {format_bytes(MAX_UNPACKED_BYTES)} unpacked")


def _read(file: IO[Any], advance: Callable[[int], None] | None) -> Iterator[bytes]:
    done = 0
    while piece := file.read(PIECE_BYTES):
        done += len(piece)
        check_size(done)
        if advance:
            advance(done)
        yield piece.encode(errors="replace") if isinstance(piece, str) else piece


def _within_limits(steps: _Steps) -> Iterator[bytes]:
    packed = unpacked = 0
    for used, data in steps:
        packed, unpacked = packed + used, unpacked + len(data)
        check_size(unpacked)
        if unpacked > max(_RATIO_JUDGED_FROM, packed * MAX_PACKING_RATIO):
            raise UsageError(f"unpacks to more than the limit of {MAX_PACKING_RATIO} times its size")
        yield data


def _damaged(packing: str, error: Exception) -> str:
    cause = str(error).rpartition(": ")[2]
    return f"the {packing} data is damaged ({cause}), so what was read may be wrong or incomplete"


def _unpacked(stream: Iterator[bytes], magic: bytes, warnings: list[str]) -> _Steps:
    """bzip2 or xz, in one stream or in several, as parallel packers write them."""
    import bz2  # not above: Python can be built without these two
    import lzma

    packing = _PACKINGS[magic]
    start = bz2.BZ2Decompressor if packing == "bzip2" else lzma.LZMADecompressor
    unpacker = start()
    for piece in stream:
        used = len(piece)
        while piece or not (unpacker.eof or unpacker.needs_input):
            if unpacker.eof:
                if not magic.startswith(piece[: len(magic)]):
                    return
                unpacker = start()
            try:
                data = unpacker.decompress(piece, PIECE_BYTES)
            except (OSError, lzma.LZMAError) as error:
                warnings.append(_damaged(packing, error))
                return
            yield used, data
            used, piece = 0, unpacker.unused_data if unpacker.eof else b""
    if not unpacker.eof:
        warnings.append(f"the {packing} data is cut short")


def _gunzipped(stream: Iterator[bytes], warnings: list[str]) -> _Steps:
    unpacker = zlib.decompressobj(wbits=31)
    for piece in stream:
        while piece:
            if unpacker.eof:
                if not piece.startswith(_GZIP[: len(piece)]):
                    return
                unpacker = zlib.decompressobj(wbits=31)
            before = unpacker.copy()
            try:
                data = unpacker.decompress(piece, PIECE_BYTES)
            except zlib.error as error:
                yield len(piece), _until_damage(before, piece)
                warnings.append(_damaged("gzip", error))
                return
            rest = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
            yield len(piece) - len(rest), data
            piece = rest
    yield 0, unpacker.flush()
    if not unpacker.eof:
        warnings.append("the gzip data is cut short")


def _until_damage(unpacker: Any, piece: bytes) -> bytes:
    """zlib drops all of a call's output at an error, so this feeds it the piece again in small steps."""
    parts = []
    for at in range(0, len(piece), 8):
        try:
            parts.append(unpacker.decompress(piece[at : at + 8]))
        except zlib.error:
            break
    return b"".join(parts)


def _as_utf8(stream: Iterator[bytes]) -> Iterator[bytes]:
    first = next((piece for piece in stream if piece), b"")
    for magic, what in _OTHER_FILES.items():
        if first.startswith(magic):
            raise UsageError(what)
    if first[257:262] == b"ustar":
        raise UsageError("a tar archive; unpack it first")
    encoding = json.detect_encoding(first)
    stream = itertools.chain([first.removeprefix(codecs.BOM_UTF8)], stream)
    if encoding.startswith(("utf-16", "utf-32")):  # the others' ASCII is as it should be, and the readers do the rest
        stream = (text.encode(errors="replace") for text in codecs.iterdecode(stream, encoding, errors="replace"))
    yield from stream
