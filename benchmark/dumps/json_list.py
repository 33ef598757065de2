"""Cuts a trace's list of events into batches as it streams past, and steps over the damaged ones.

A trace can be larger than memory, and profilers write invalid JSON now and then. Large batches go to a fast, strict
decoder. When one fails, ever smaller ones close in on the bad event, which is then repaired or skipped.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal

import msgspec

from benchmark.base.errors import UsageError, one_line
from benchmark.base.units import format_bytes, plural
from benchmark.dumps.streams import PIECE_BYTES

MAX_EVENT_BYTES = 64 * 10**6
MAX_DEPTH = 500
MAX_LOST_IN_A_ROW = 5000

_SMALLEST_BATCH = 4096
# Quotes inside a string are escaped, so this cannot match in a name. A list of objects in `args` can match; the
# batch then fails to decode, and a smaller one is tried.
_EVENT_START = re.compile(rb'\{\s*+"(?:ph|name|cat|pid|tid|ts|dur|args|id|bp|s)"\s*+:')
_BOUNDARY = re.compile(rb"\}\s*+,\s*+(?=" + _EVENT_START.pattern + rb")")
_NEXT_EVENT = re.compile(rb'(?<![:\s])\s*+(?=\{\s*+"(?:ph|name|cat|pid|tid|ts|dur|args)"\s*+:)')
_GAP = re.compile(rb"[\s,]*+")
# Kineto prints a division by zero, as in a kernel's occupancy, the way C does.
_NOT_A_NUMBER = re.compile(rb'(?<=":)\s*+-?(?:inf|nan|NaN|Infinity)\b')
_NAME = re.compile(r'("name"\s*:\s*")(.*?)(?="\s*(?:,\s*"\w+"\s*:|\}\s*$))', re.DOTALL)
_STRAY_BACKSLASH = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')
_LENIENT = json.JSONDecoder(strict=False, parse_float=Decimal, parse_constant=lambda _: None)
_BAD = (msgspec.MsgspecError, ValueError, ArithmeticError)


class ListReader:
    """Reads a stream of events, and hands them to `take` as JSON lists.

    `take` must raise, and keep nothing, if it cannot decode a list.
    """

    def __init__(self, stream: Iterator[bytes], take: Callable[[bytes], None]) -> None:
        self.stream, self.take = stream, take
        self.buffer = b""
        self.at = 0  # the first unread byte of the buffer
        self.passed = 0  # bytes of the stream before the buffer
        self.exhausted = False
        self.lost = self.lost_bytes = self.lost_in_a_row = self.repaired = 0
        self.first_loss = ""
        self.trailer = b""  # the first piece of what follows the list

    def read(self) -> list[str]:
        """Read the stream, which starts just inside the list, to its end. Return the warnings."""
        try:
            closed = self._read_events()
        except RecursionError:
            raise UsageError(f"its JSON is nested deeper than the limit of {MAX_DEPTH} levels") from None
        warnings = []
        if self.lost:
            warnings.append(
                f"{plural(self.lost, 'event')} could not be read ({format_bytes(self.lost_bytes)} skipped), "
                f"starting with {self.first_loss!r}"
            )
        if self.repaired:
            warnings.append(f"{plural(self.repaired, 'event')} had an unescaped quote or backslash; none was lost")
        if self.lost_in_a_row >= MAX_LOST_IN_A_ROW:
            warnings.append(f"reading stopped after {MAX_LOST_IN_A_ROW:,} such events in a row")
        elif not closed:
            read = format_bytes(self.passed + len(self.buffer))
            warnings.append(f"the trace is cut short after {read}; the events after that are lost")
        elif self._more_events():
            warnings.append("more events follow the end of the trace and were not read; parse each trace by itself")
        return warnings

    def _fill(self, size: int) -> None:
        """Read on until the buffer has at least `size` unread bytes, or the stream ends."""
        have = len(self.buffer) - self.at
        if have >= size or self.exhausted:
            return
        parts = [self.buffer[self.at :]]
        while have < size and not self.exhausted:
            piece = next(self.stream, None)
            self.exhausted = piece is None
            parts.append(piece or b"")
            have += len(parts[-1])
        self.buffer = b"".join(parts)
        self.passed += self.at
        self.at = 0

    def _read_events(self) -> bool:
        """Read all events, and return whether the list was closed.

        It takes large batches while they decode, and closes in on a bad event with smaller ones.
        """
        size = PIECE_BYTES
        while self.lost_in_a_row < MAX_LOST_IN_A_ROW and self._skip_gap():
            if self.buffer[self.at] == ord("]"):
                return True
            if self._take_batch(size):
                size = min(size * 2, PIECE_BYTES)
            elif size > _SMALLEST_BATCH:
                size //= 4
            else:
                self._take_one()
        return False

    def _skip_gap(self) -> bool:
        """Skip white space and commas, and return whether anything follows them."""
        begin = self.passed + self.at
        while True:
            self._fill(1)
            if self.at == len(self.buffer):
                return False
            self.at = _GAP.match(self.buffer, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.buffer):
                return True
            _check_event_size(self.passed + self.at - begin)

    def _take_batch(self, size: int) -> bool:
        """Hand over about `size` bytes of whole events, and return whether they could be decoded."""
        self._fill(2 * size)
        middle = self.at + min(size, (len(self.buffer) - self.at) // 2)
        boundary = _BOUNDARY.search(self.buffer, middle, middle + size)
        if boundary is None:
            return False
        batch = b"".join((b"[", memoryview(self.buffer)[self.at : boundary.start() + 1], b"]"))
        if not (self._offer(batch) or self._offer(_NOT_A_NUMBER.sub(b"null", batch))):
            return False
        self.at = boundary.end()
        return True

    def _offer(self, batch: bytes) -> bool:
        """Hand a JSON list to `take`, and return whether it could be decoded."""
        try:
            self.take(batch)
        except _BAD:
            return False
        self.lost_in_a_row = 0
        return True

    def _take_one(self) -> None:
        """Read one event with the standard library's decoder, which forgives more and says where the event ends."""
        size = _SMALLEST_BATCH
        while True:
            self._fill(size)
            window = self.buffer[self.at : self.at + size]
            whole = self.exhausted and self.at + size >= len(self.buffer)
            text = _NOT_A_NUMBER.sub(lambda match: b"0".rjust(len(match[0])), window).decode(errors="surrogateescape")
            try:
                event, end = _LENIENT.raw_decode(text)
            except _BAD as error:
                # An error at the window's edge, or a string that never ends, may only mean that the window is short.
                position = len(text[: getattr(error, "pos", 0)].encode(errors="surrogateescape"))
                short = "Unterminated" in str(error) or position > len(window) - 16
                following = _NEXT_EVENT.search(window, 1)
                if whole or (following and not short):
                    self._step_over(window[: following.end()] if following else window, last=following is None)
                    return
                _check_event_size(size)
                size = min(size * 4, MAX_EVENT_BYTES + 1)
            else:
                length = len(text[:end].encode(errors="surrogateescape"))
                if not self._offer_decoded(event):
                    self._lose(window[:length])
                self.at += length
                return

    def _offer_decoded(self, event: object) -> bool:
        """Encode one event as a JSON list and offer that."""
        # It may hold bytes that are not UTF-8, as a Windows path does. Exact times become strings, which decode too.
        return self._offer(json.dumps([event], ensure_ascii=False, default=str).encode(errors="replace"))

    def _step_over(self, damaged: bytes, last: bool) -> None:
        """Repair an event's stray backslashes or quotes, or else count it as lost, and move past it.

        `last` says that no event follows, so the bytes may hold the end of the list, or be cut short.
        """
        text = damaged.decode(errors="replace")
        for mended in (_mend_backslashes(text), _mend_backslashes(_NAME.sub(_mend_name, text, count=1))):
            try:
                event, end = _LENIENT.raw_decode(mended)
            except _BAD:
                continue
            if self._offer_decoded(event):
                self.repaired += 1
                self.at += max(len(damaged) - len(mended[end:].encode()), 1)
                return
        closing = re.search(rb"\}\s*+\](?!\s*+\})|\}\s*+\]\s*+\}\s*+$", damaged) if last else None
        if closing or not last:
            self._lose(damaged)
        self.at += closing.start() + 1 if closing else len(damaged)

    def _lose(self, damaged: bytes) -> None:
        """Count a damaged event as lost, and keep the start of the first one for the warning."""
        if not self.lost:
            self.first_loss = one_line(damaged[:400].decode(errors="replace"), 90)
        self.lost += 1
        self.lost_in_a_row += 1
        self.lost_bytes += len(damaged)

    def _more_events(self) -> bool:
        """Read the rest of the stream, and return whether it holds further events after the list's end."""
        self._fill(PIECE_BYTES)
        self.trailer = self.buffer[self.at :]
        has_events = b'"ph"' in self.trailer
        tail = self.buffer[-3:]  # the key may lie across two pieces
        for piece in self.stream:
            has_events = has_events or b'"ph"' in tail + piece
            tail = piece[-3:]
        return has_events


def _mend_backslashes(text: str) -> str:
    """Escape each backslash that starts no valid escape, as in a Windows path."""
    return _STRAY_BACKSLASH.sub(lambda match: match[1] or "\\\\", text)


def _mend_name(match: re.Match[str]) -> str:
    """Return a match of an event's name, with the quotes inside it escaped."""
    return match[1] + json.dumps(match[2])[1:-1]


def _check_event_size(size: int) -> None:
    """Refuse an event that is too large to be real, before it fills the memory."""
    if size > MAX_EVENT_BYTES:
        raise UsageError(f"an event is larger than the limit of {format_bytes(MAX_EVENT_BYTES)}")
