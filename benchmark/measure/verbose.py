"""The log behind `--verbose`: why samples were repeated, dropped, added or withheld.

Its records go to the standard logger `opperf`, at level INFO. Only the process that schedules the rounds logs, and only
between two requests to a worker, so no line is written while a call is being timed.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from benchmark.base.errors import one_line
from benchmark.base.progress import tell
from benchmark.measure.jobs import Job, Side

LOGGER = logging.getLogger("opperf")
_LONGEST_CASE = 100  # characters of a case's text in one line of the log


def explain(subject: Job | Side, direction: str | None, message: str) -> None:
    """Log a decision about a job or one of its sides. `direction` names the pass, if it concerns only one."""
    if not LOGGER.isEnabledFor(logging.INFO):
        return
    sides = subject.sides if isinstance(subject, Job) else [subject]
    name = " vs ".join(dict.fromkeys(map(_name_of_side, sides)))
    LOGGER.info("%s: %s", f"{name}, {direction}" if direction else name, message)


def _name_of_side(side: Side) -> str:
    """Return the side's case with its main settings, such as `relu(T([64])) [cpu, float32]`."""
    settings = [str(side.settings.device), side.settings.dtype]
    if side.settings.backend != "eager":
        settings.append(side.settings.backend)
    return f"{one_line(side.subject.text, _LONGEST_CASE)} [{', '.join(settings)}]"


class _StandardErrorHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the moment, since a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        tell(self.format(record))


@contextlib.contextmanager
def shown_on_standard_error() -> Iterator[None]:
    """Show the log on standard error for the length of the block, and then leave the logger as it was."""
    handler = _StandardErrorHandler()
    level = LOGGER.level
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOGGER.setLevel(level)
        LOGGER.removeHandler(handler)
