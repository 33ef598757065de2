"""Where a result goes. Files are checked before any work, and rows are on disk as the run goes."""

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
        """Without `paths`, the JSON goes to a new file in the folder `fallback`, if that is given.

        `resume` is None for a command that has no such option.
        """
        self.kind, self.resume = kind, resume
        self.files = {Path(path): format_of(kind, path, output_format) for path in paths}
        if resume and not paths:
            raise UsageError("--resume needs -o with the JSON file to continue")
        if fallback is not None and not paths:
            self.files[_new_name(Path(fallback), kind)] = "json"
        saved = [path for path, name in self.files.items() if name == "json" and _is_regular(path)]
        # A run that is asked only for tables keeps its rows beside the first of them until it is complete.
        beside = [path.with_name(f"{path.name}.partial.json") for path in self.files if _is_regular(path)]
        self.journal = next(iter(saved + beside), None)
        has_journal = self.journal is not None and self.journal.exists()
        if has_journal and not (force or resume) and (not saved or _is_unfinished(saved[0])):
            fix = "--force to replace it" if resume is None else "--resume to continue or --force to restart"
            raise UsageError(f"{self.journal} holds an unfinished run; pass {fix}")
        for path in self.files:
            files.check_writable(path, overwrite=force or bool(resume and has_journal))
        self._next_write = 0.0

    def earlier(self) -> Any:
        """What to continue from."""
        if not (self.resume and self.journal and self.journal.exists()):
            return None
        result = load_result(self.journal)
        if result.kind != self.kind:
            raise UsageError(f"{self.journal} is a result of {result.kind}, which {self.kind} cannot resume")
        return result

    def keep(self, result: Result, now: bool = False) -> bool:
        start = time.monotonic()
        if self.journal is not None and (now or start >= self._next_write):
            try:
                write(result, self.journal, "json")
            except UsageError:  # the run goes on; its end will try again
                return False
            self._next_write = start + min(time.monotonic() - start - 0.05, 1) / _JOURNAL_SHARE
        return True

    @contextlib.contextmanager
    def journaling(self, result: Result) -> Iterator[None]:
        """Whatever ends the run in here, its rows are kept, and the user is told how to go on."""
        try:
            yield
        except BaseException:
            if result.rows and self.journal and self.keep(result, now=True):
                named = f" -o {self.journal}" if self.journal in self.files else ""
                fix = f"to finish, repeat the command with{named} --resume"
                tell(f"{len(result.rows):,} rows are in {self.journal}; {fix}")
            raise

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Another command on this machine cannot write to these files meanwhile. The locks end with the process."""
        with contextlib.ExitStack() as held:
            for path in {path.resolve(): path for path in self.files if _is_regular(path)}.values():
                held.enter_context(claim(path, f"another run is writing {path}; wait for it, or name another file"))
            yield

    def finish(self, result: Result) -> None:
        """One file that fails does not cost the others."""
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
    return not path.is_relative_to("/dev") and (path.is_file() or not path.exists())


def _is_unfinished(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"complete": false' in file.read(1000)


def _new_name(folder: Path, kind: str) -> Path:
    stem = f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (folder / (f"{stem}-{number}.json" if number > 1 else f"{stem}.json") for number in itertools.count(1))
    return next(name for name in names if not name.exists())
