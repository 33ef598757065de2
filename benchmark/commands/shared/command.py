"""What every command is: its options, the work that they ask for, and the exit status of the result."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, ClassVar, Self, dataclass_transform

from benchmark.base.errors import unknown
from benchmark.base.options import Option, option, options_of, texts
from benchmark.base.progress import tell
from benchmark.base.publishing import shell_line
from benchmark.base.settings import SETTINGS, Settings, expand_settings
from benchmark.commands.shared.destination import CarriesResult, Destination
from benchmark.process.cores import BusyMachineWarning
from benchmark.results.exports import render_for_screen
from benchmark.results.result import Result


def now() -> str:
    """A result's `created`."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def _callers_level() -> int:
    """Python shows a warning once for each line that causes it, so that must be the user's."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((level for level, name in enumerate(modules) if not name.startswith("benchmark.")), 1)


class Interrupted(CarriesResult, KeyboardInterrupt):
    """Ctrl-C has ended a command. `result` holds what it had found, which is also in its files."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.typed_result = result


@dataclass_transform(kw_only_default=True)
class _Declared:
    options: ClassVar[dict[str, Option]]

    def __init_subclass__(cls) -> None:
        cls.options = options_of(dataclass(cls, kw_only=True))


class Command(_Declared):
    """A subclass's docstring is its `--help`, and its fields are its flags and keywords."""

    heading: ClassVar[str] = "output"  # in the help, over the options that a class declares
    without: ClassVar[tuple[str, ...]] = tuple(SETTINGS)  # the settings that it has no flags for
    setting_help: ClassVar[Mapping[str, str]] = {}  # where a setting means something else to it

    output: tuple[str, ...] = option(
        (), "save as .json, .md, .csv or .html", "FILE", texts, repeatable=True, flag_name="output-file", short="-o"
    )
    output_format: str | None = option(
        None,
        "text, md, csv, json, html, gbench, bencher, pytorch or opperf; printed if there is no -o",
        "FORMAT",
        short="-f",
    )
    force: bool = option(False, "overwrite existing files")
    settings: Mapping[str, Any] = field(default_factory=dict)  # each one value or several
    progress: Any = False
    in_shell: bool = False
    was_interrupted: bool = False  # `execute` has caught Ctrl-C, to return what it had
    _warnings: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, given: Mapping[str, Any], **known: Any) -> Self:
        """`given` holds options and settings as a user gives them, and `known` fields that need no reading."""
        options, settings = cls.options, {}
        for name, value in given.items():
            if name in options and value is not None:
                known[name] = options[name].value_of(value)
            elif name not in options and cls.without == Command.without:
                raise unknown("keyword", name, options)
            elif name not in options:
                settings[name] = value
        return cls(settings=settings, **known)

    def __post_init__(self) -> None:
        """Subclasses check here how their options go together, so that a mistake shows before any work."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @cached_property
    def requested_settings(self) -> list[Settings]:
        return expand_settings(self.settings)

    @cached_property
    def destination(self) -> Destination:
        return self.destination_for(self.name)

    def destination_for(self, kind: str, **more: Any) -> Destination:
        return Destination(kind, self.output, self.output_format, force=self.force, **more)

    def perform(self) -> Result:
        with self.destination.claimed():
            result = self.execute()
            if self._warnings:
                result.notes = list(dict.fromkeys([*result.notes, *self._warnings]))
            self.destination.finish(result)
        if self.was_interrupted:
            raise Interrupted(result)
        for message in () if self.in_shell else self._warnings:
            warnings.warn(message, BusyMachineWarning, stacklevel=_callers_level())
        return result

    def warn(self, message: str) -> None:
        """Of other work on the machine. It reaches the screen at once, and is kept with the result."""
        if message not in self._warnings:
            self._warnings.append(message)
            if self.progress:
                tell(f"warning: {message}")

    def execute(self) -> Result:
        raise NotImplementedError

    def progress_label(self, doing: str) -> str | None:
        """For progress, if that is wanted."""
        return doing if self.progress else None

    def command_line(
        self, words: Iterable[str], settings: Mapping[str, Any], name: str | None = None, **changes: Any
    ) -> str:
        """The command line that reproduces a row, with `changes` in the place of some options."""
        values = vars(self) | changes
        flags = [SETTINGS[key].words_for(value) for key, value in settings.items()]
        flags += [one.words_for(values[key]) for key, one in self.options.items() if one.reproduces]
        return shell_line(["opperf", name or self.name, *words, *(word for flag in flags for word in flag)])

    # On the command line. A subclass annotates `result` with the class that its `execute` returns.

    def on_screen(self, result: Any, output_format: str) -> str:
        return render_for_screen(result, output_format)

    def remarks(self, result: Any, output_format: str) -> Iterable[str]:
        """For standard error, after the result."""
        return ()

    def has_failed(self, result: Any) -> bool:
        """Whether the exit status is 1."""
        return False

    def exit_status(self, result: Any) -> int:
        return int(self.has_failed(result))
