"""Progress on standard error: a bar with the time left on a terminal, a plain line now and then elsewhere."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

_LINE_SECONDS = 10  # between plain lines, so that a log stays short
_REDRAW_SECONDS = 0.25  # between drawings of the bar, which take the CPU from the measurement
_ROUNDING = 1e-6  # work comes in fractions, whose sum may just miss a whole number


def tell(message: str) -> None:
    """Print a message on standard error. If its reader has left, carry on without it."""
    try:
        print(f"opperf: {message}", file=sys.stderr, flush=True)
    except OSError:
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    """Send a broken stream to the null device. Python would try to flush it on exit, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def progress(label: str | None, total: int, deadline: float = math.inf) -> Iterator[Callable[[float], None]]:
    """Show the progress of `total` units of work, and yield a function that takes the units done since its last call.

    Nothing is drawn between those calls, so nothing is drawn during timing. Without a label, nothing is drawn at all.
    `deadline`, a `time.monotonic()`, caps the time left that plain lines estimate.
    """
    if not label or not total:
        yield lambda done: None
    elif sys.stderr.isatty():
        with _bar(label, total) as advance:
            yield advance
    else:
        yield _lines(label, total, deadline)


@contextlib.contextmanager
def _bar(label: str, total: int) -> Iterator[Callable[[float], None]]:
    """Show a bar on the terminal, and yield the function that advances it."""
    from rich import console, progress

    columns = (label, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), "left")
    screen = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=screen, auto_refresh=False, transient=True, speed_estimate_period=120
    ) as bar:
        task = bar.add_task(label, total=total)
        drawn = 0.0

        def advance(done: float) -> None:
            nonlocal drawn
            bar.advance(task, done)
            if time.monotonic() - drawn > _REDRAW_SECONDS:
                bar.refresh()
                drawn = time.monotonic()

        yield advance


def _lines(label: str, total: int, deadline: float) -> Callable[[float], None]:
    """Return a function that counts work, and prints a line every `_LINE_SECONDS` and at the end."""
    start = told = time.monotonic()
    count = 0.0

    def advance(done: float) -> None:
        nonlocal count, told
        count += done
        now = time.monotonic()
        is_last = count > total - _ROUNDING
        if now - told > _LINE_SECONDS or is_last:
            told = now
            left = min((now - start) * (total / count - 1), max(deadline - now, 0))
            rest = f"in {now - start:.1f} s" if is_last else f"about {left:.0f} s left"
            tell(f"{label} {int(count + _ROUNDING):,}/{total:,}, {rest}")

    return advance
