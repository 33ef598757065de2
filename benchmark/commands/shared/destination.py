"""The files that a result goes to.

They are checked before any work. While a run goes on, its rows so far are kept in a JSON file, the *journal*, from
which `--resume` continues.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmark.base import files
from benchmark.base.errors import UsageError
from benchmark.base.files import StrPath
from benchmark.base.progress import tell
from benchmark.results.exports import format_of, write
from benchmark.results.loading import load_result
from benchmark.results.public import Results
from benchmark.results.result import Result

# Rewriting the journal may take this share of a run's time, however large it grows.
_JOURNAL_SHARE = 0.02
_QUICK_WRITE_SECONDS = 0.05  # a write that takes less is repeated whenever there are new rows
_LONGEST_PAUSE_SECONDS = 50  # between writes, which limits what a crash can lose
_HEADER_BYTES = 1000  # `complete` stands within these


class CarriesResult(BaseException):
    """An exception that ends a command without losing what the command had found."""

    typed_result: Result

    @cached_property
    def result(self) -> Results:
        """What had been found, in the form that the Python API returns."""
        return Results._from_result(self.typed_result)


class Unsaved(CarriesResult, UsageError):
    """A file could not be written when the command had done its work."""


class Destination:
    """The output files of one command, each with its format, and the command's journal."""

    def __init__(
        self,
        kind: str,
        paths: Sequence[StrPath] = (),
        output_format: str | None = None,
        *,
        force: bool = False,
        resume: bool | None = None,
        fallback: StrPath | None = None,
    ) -> None:
        """Choose each file's format, and check that it may be written.

        Without `paths`, the JSON goes to a new file in the folder `fallback`, if that is given. `resume` is None for a
        command that has no such option.
        """
        self.kind = kind
        self.resume = resume
        self.files = {Path(path): format_of(kind, path, output_format) for path in paths}
        if resume and not paths:
            raise UsageError("--resume needs -o with the JSON file to continue")
        if fallback is not None and not paths:
            self.files[_unused_path(Path(fallback), kind)] = "json"
        self.journal = self._choose_journal()
        self._check_files(force)
        self._next_write = 0.0

    def _choose_journal(self) -> Path | None:
        """Return the first JSON file. A run that is saved only as tables keeps its rows beside the first of those."""
        regular = [path for path in self.files if _is_regular(path)]
        for path in regular:
            if self.files[path] == "json":
                return path
        return regular[0].with_name(f"{regular[0].name}.partial.json") if regular else None

    def _check_files(self, force: bool) -> None:
        """Raise UsageError if a file cannot be written, or if writing would destroy a result unasked."""
        journal = self.journal if self.journal and self.journal.exists() else None
        if journal and not (force or self.resume) and (journal not in self.files or _is_unfinished(journal)):
            fix = "--force to replace it" if self.resume is None else "--resume to continue or --force to restart"
            raise UsageError(f"{journal} holds an unfinished run; pass {fix}")
        for path in self.files:
            files.check_writable(path, overwrite=force or bool(self.resume and journal))

    def load_earlier(self) -> Any:
        """Return the result that `--resume` continues, or None if there is none."""
        if not (self.resume and self.journal and self.journal.exists()):
            return None
        result = load_result(self.journal)
        if result.kind != self.kind:
            raise UsageError(f"{self.journal} is a result of {result.kind}, which {self.kind} cannot resume")
        return result

    def write_journal(self, result: Result, now: bool = False) -> bool:
        """Save the rows so far, unless the last write was too recent. Return False if writing failed.

        With `now`, it writes in any case.
        """
        start = time.monotonic()
        if self.journal is not None and (now or start >= self._next_write):
            try:
                write(result, self.journal, "json")
            except UsageError:  # the run goes on; its end will try again
                return False
            pause = (time.monotonic() - start - _QUICK_WRITE_SECONDS) / _JOURNAL_SHARE
            self._next_write = start + min(pause, _LONGEST_PAUSE_SECONDS)
        return True

    @contextlib.contextmanager
    def journaling(self, result: Result) -> Iterator[None]:
        """Save the rows so far if any exception ends the block, and tell the user how to go on."""
        try:
            yield
        except BaseException:
            if result.rows and self.journal and self.write_journal(result, now=True):
                named = f" -o {self.journal}" if self.journal in self.files else ""
                fix = f"to finish, repeat the command with{named} --resume"
                tell(f"{len(result.rows):,} rows are in {self.journal}; {fix}")
            raise

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other commands on this machine from writing to these files. The locks end with the process."""
        with contextlib.ExitStack() as held:
            for path in {path.resolve(): path for path in self.files if _is_regular(path)}.values():
                held.enter_context(claim(path, f"another run is writing {path}; wait for it, or name another file"))
            yield

    def finish(self, result: Result) -> None:
        """Write every file, the JSON first. One that fails does not cost the others, and then raises `Unsaved`."""
        failures = []
        for path, name in sorted(self.files.items(), key=lambda item: item[1] != "json"):
            try:
                write(result, path, name)
            except UsageError as error:
                failures.append(error)
        if failures:
            unsaved = Unsaved(failures[0])
            unsaved.typed_result = result
            raise unsaved
        if self.journal is not None and self.journal not in self.files:
            self.journal.unlink(missing_ok=True)


@contextlib.contextmanager
def claim(path: Path, refusal: str) -> Iterator[None]:
    """Hold a lock for a path during the block. If another process has it, raise UsageError with `refusal`."""
    name = f"opperf-{os.getuid()}-{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:20]}.lock"
    with open(Path(tempfile.gettempdir(), name), "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(refusal) from None
        try:
            yield
        finally:
            Path(lock.name).unlink(missing_ok=True)


def _is_regular(path: Path) -> bool:
    """Return whether the path is, or will be, an ordinary file, and no device or pipe."""
    return not path.is_relative_to("/dev") and (path.is_file() or not path.exists())


def _is_unfinished(path: Path) -> bool:
    """Return whether a saved result says that it is not complete, without reading all of it."""
    with path.open("rb") as file:
        return b'"complete": false' in file.read(_HEADER_BYTES)


def _unused_path(folder: Path, kind: str) -> Path:
    """Return a path such as `run-20260101-120000.json` in the folder, numbered if that exists."""
    stem = f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}"
    numbered = (folder / f"{stem}-{number}.json" for number in itertools.count(2))
    return next(path for path in itertools.chain([folder / f"{stem}.json"], numbered) if not path.exists())
