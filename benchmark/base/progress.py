"""Progress on standard error: a bar with the time left on a terminal, a plain line now and then elsewhere."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

_LINE_SECONDS = 10


def tell(message: str) -> None:
    """A reader who has left is no reason to stop."""
    try:
        print(f"opperf: {message}", file=sys.stderr, flush=True)
    except OSError:
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    """Python would try again to flush it on exit, and then change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def progress(label: str | None, total: int, deadline: float = math.inf) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the work done since its last call. Nothing is drawn in between, during timing,
    or at all without a label."""
    if not label or not total:
        yield lambda done: None
    elif sys.stderr.isatty():
        with _bar(label, total) as advance:
            yield advance
    else:
        yield _lines(label, total, deadline)


@contextlib.contextmanager
def _bar(label: str, total: int) -> Iterator[Callable[[float], None]]:
    from rich import console, progress

    columns = (label, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), "left")
    screen = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=screen, auto_refresh=False, transient=True, speed_estimate_period=120
    ) as bar:
        task, drawn = bar.add_task(label, total=total), 0.0

        def advance(done: float) -> None:
            nonlocal drawn
            bar.advance(task, done)
            if time.monotonic() - drawn > 0.25:
                bar.refresh()
                drawn = time.monotonic()

        yield advance


def _lines(label: str, total: int, deadline: float) -> Callable[[float], None]:
    start = told = time.monotonic()
    count = 0.0

    def advance(done: float) -> None:
        nonlocal count, told
        count, now = count + done, time.monotonic()
        is_last = count > total - 1e-6
        if now - told > _LINE_SECONDS or is_last:
            told = now
            left = min((now - start) * (total / count - 1), max(deadline - now, 0))
            rest = f"in {now - start:.1f} s" if is_last else f"about {left:.0f} s left"
            tell(f"{label} {int(count + 1e-6):,}/{total:,}, {rest}")

    return advance
