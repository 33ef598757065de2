"""Reads a dump as a stream of pieces, decompressed and in UTF-8, so that a file of gigabytes is never in memory whole.

    file -> pieces of 1 MB -> gzip, bz2 or lzma, if it is compressed -> UTF-8, if it is UTF-16 or UTF-32

Compressed data that is cut short or damaged gives what comes before the damage, and a warning.
"""

from __future__ import annotations

import codecs
import importlib
import io
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from benchmark.base.errors import UsageError
from benchmark.base.files import encoding_of
from benchmark.base.units import format_bytes

# Large enough that Python's work a piece is nothing, small enough that a piece's events stay in the cache.
PIECE_BYTES = 1 << 20
MAX_UNPACKED_BYTES = 32 * 10**9
# Real traces compress between 10 and 50 to 1.
MAX_PACKING_RATIO = 500
# The ratio is judged only past this size, so that padding does no harm.
_RATIO_JUDGED_FROM = 64 * 10**6
# A byte order mark and at least one whole character, in UTF-16 and in UTF-32.
_MARK_BYTES = 8

# By a file's first bytes: the format, and the module that reads it. Python can be built without the last two modules.
_COMPRESSIONS = {b"\x1f\x8b": ("gzip", "gzip"), b"BZh": ("bzip2", "bz2"), b"\xfd7zXZ": ("xz", "lzma")}
_OTHER_FILES = {
    b"PK\x03\x04": "it is a zip archive; unpack it first",
    b"\x28\xb5\x2f\xfd": "it is packed with zstd; unpack it first, or pipe it in as -",
    b"SQLite format 3": "it is an SQLite database, not a profiler dump that opperf reads",
    **dict.fromkeys(_COMPRESSIONS, "it is packed twice; unpack it once first"),
}


def pieces(file: IO[Any], warnings: list[str], advance: Callable[[int], None] | None = None) -> Iterator[bytes]:
    """Return the file's content in pieces of about `PIECE_BYTES`, decompressed and in UTF-8.

    Damage is added to `warnings` when the reading reaches it. `advance` is told how many of the file's own bytes have
    been read.
    """
    stream = _read(file, advance)
    first = next(stream, b"")
    stream = itertools.chain([first], stream)
    for magic, (name, module) in _COMPRESSIONS.items():
        if first.startswith(magic):
            stream = _decompress(_PieceFile(stream), name, module, warnings)
    return _as_utf8(stream)


def check_size(size: int) -> None:
    """Refuse a dump of more than `MAX_UNPACKED_BYTES`."""
    if size > MAX_UNPACKED_BYTES:
        raise UsageError(f"it is larger than the limit of {format_bytes(MAX_UNPACKED_BYTES)} unpacked")


def _read(file: IO[Any], advance: Callable[[int], None] | None) -> Iterator[bytes]:
    """Yield the file's own bytes. A file that was opened as text gives UTF-8."""
    done = 0
    while piece := file.read(PIECE_BYTES):
        done += len(piece)
        check_size(done)
        if advance:
            advance(done)
        yield piece.encode(errors="replace") if isinstance(piece, str) else piece


class _PieceFile(io.RawIOBase):
    """Pieces as a file again, for a decompressor to read. A pipe cannot be rewound once its first bytes are seen."""

    def __init__(self, stream: Iterator[bytes]) -> None:
        self._stream = stream
        self._piece = io.BytesIO()
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._piece.readinto(buffer)
        if not size:
            self._piece = io.BytesIO(next(self._stream, b""))
            size = self._piece.readinto(buffer)
        self.bytes_read += size
        return size


def _decompress(source: _PieceFile, name: str, module: str, warnings: list[str]) -> Iterator[bytes]:
    """Yield the decompressed pieces, up to the end or to the first damage."""
    library = importlib.import_module(module)
    parts: list[bytes] = []
    size = yielded = 0
    try:
        with library.open(io.BufferedReader(source)) as file:
            while data := file.read1(PIECE_BYTES):  # at an error, `read` would drop what it had so far
                size += len(data)
                _check_growth(source.bytes_read, size)
                parts.append(data)
                if size - yielded >= PIECE_BYTES:
                    yield b"".join(parts)
                    parts.clear()
                    yielded = size
    except EOFError:
        warnings.append(f"the {name} data is cut short")
    except (OSError, zlib.error, getattr(library, "LZMAError", OSError)) as error:
        cause = str(error).rpartition(": ")[2]
        warnings.append(f"the {name} data is damaged ({cause}), so what was read may be wrong or incomplete")
    yield b"".join(parts)


def _check_growth(compressed_bytes: int, decompressed_bytes: int) -> None:
    """Refuse data that decompresses to far more than any real dump does."""
    check_size(decompressed_bytes)
    if decompressed_bytes > max(_RATIO_JUDGED_FROM, compressed_bytes * MAX_PACKING_RATIO):
        raise UsageError(f"it unpacks to more than the limit of {MAX_PACKING_RATIO} times its size")


def _as_utf8(stream: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the pieces with UTF-16 and UTF-32 converted. Other encodings already have plain ASCII, so they stay."""
    first = next(stream, b"")
    _refuse_other_files(first)
    encoding = encoding_of(first[:_MARK_BYTES])
    stream = itertools.chain([first.removeprefix(codecs.BOM_UTF8)], stream)
    if encoding in ("utf_16", "utf_32"):
        stream = (text.encode() for text in codecs.iterdecode(stream, encoding, errors="replace"))
    yield from stream


def _refuse_other_files(head: bytes) -> None:
    """Say what to do with an archive or a database, which people mistake for a dump."""
    for magic, message in _OTHER_FILES.items():
        if head.startswith(magic):
            raise UsageError(message)
    if head[257:262] == b"ustar":
        raise UsageError("it is a tar archive; unpack it first")
