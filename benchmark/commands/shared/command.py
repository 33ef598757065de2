"""The base class of every command: its options, the work that they request, and the exit status of its result."""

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
    """Return the present time in the form of a result's `created`."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def _stack_level_of_user() -> int:
    """Return the `stacklevel` that puts a warning on the user's line which called this package.

    Python shows a warning once for each line that causes it, so that must not be one of ours.
    """
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((level for level, name in enumerate(modules) if not name.startswith("benchmark.")), 1)


class Interrupted(CarriesResult, KeyboardInterrupt):
    """Ctrl-C has ended a command. `result` holds what it had found, which is also in its files."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.typed_result = result


@dataclass_transform(kw_only_default=True)
class _DataclassWithOptions:
    """Makes every subclass a dataclass, and collects the options among its fields in `options`."""

    options: ClassVar[dict[str, Option]]

    def __init_subclass__(cls) -> None:
        cls.options = options_of(dataclass(cls, kw_only=True))


class Command(_DataclassWithOptions):
    """A command, with the options that the user gave it. `perform` runs it.

    A subclass's docstring is its `--help`, and its fields are its flags and keywords. It implements `execute`.
    """

    heading: ClassVar[str] = "output"  # in the help, over the options that a class declares
    without: ClassVar[tuple[str, ...]] = tuple(SETTINGS)  # the settings that it has no flags for
    setting_help: ClassVar[Mapping[str, str]] = {}  # where a setting means something else to it

    output: tuple[str, ...] = option(
        (),
        "Save the result in this file, in the format of its extension: .json, .md, .csv, .html or .txt.",
        "FILE",
        texts,
        repeatable=True,
        flag_name="output-file",
        short="-o",
    )
    output_format: str | None = option(
        None,
        "Use this format for the file of -o, or else for what is printed: text, md, csv, json, html, gbench, bencher,"
        " pytorch or opperf (default: by the file's extension, else text).",
        "FORMAT",
        short="-f",
    )
    force: bool = option(False, "Overwrite files that exist.")
    settings: Mapping[str, Any] = field(default_factory=dict)  # each one value or several
    progress: Any = False  # whether to show it; `parse` also takes a function that is told of it
    in_shell: bool = False  # it was started from the command line, and not from Python
    was_interrupted: bool = False  # `execute` has caught Ctrl-C, to return what it had
    _warnings: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, given: Mapping[str, Any], **known: Any) -> Self:
        """Create the command from options and settings as a user gives them. `known` fields need no reading."""
        takes_settings = cls.without != Command.without
        settings = {}
        for name, value in given.items():
            if name in cls.options:
                if value is not None:
                    known[name] = cls.options[name].value_of(value)
            elif takes_settings:
                settings[name] = value
            else:
                raise unknown("keyword", name, cls.options)
        return cls(settings=settings, **known)

    def __post_init__(self) -> None:
        """Check, in a subclass, how the options go together, so that a mistake shows before any work."""

    @property
    def name(self) -> str:
        """The command's name on the command line."""
        return type(self).__name__.lower()

    @cached_property
    def requested_settings(self) -> list[Settings]:
        """Every combination of the values that the user gave the settings, before a worker fills in the rest."""
        return expand_settings(self.settings)

    @cached_property
    def destination(self) -> Destination:
        """The files that the result goes to. A command whose result is of another kind than its name overrides it."""
        return self.destination_for(self.name)

    def destination_for(self, kind: str, **more: Any) -> Destination:
        """Return the destination that -o, -f and --force describe, for a result of this kind."""
        return Destination(kind, self.output, self.output_format, force=self.force, **more)

    def perform(self) -> Result:
        """Run the command, save its result, and return it.

        After Ctrl-C it raises `Interrupted`, and if a file cannot be written `Unsaved`. Both carry the result.
        """
        with self.destination.claimed():
            result = self.execute()
            if self._warnings:
                result.notes = list(dict.fromkeys([*result.notes, *self._warnings]))
            self.destination.finish(result)
        if self.was_interrupted:
            raise Interrupted(result)
        if not self.in_shell:
            for message in self._warnings:
                warnings.warn(message, BusyMachineWarning, stacklevel=_stack_level_of_user())
        return result

    def warn(self, message: str) -> None:
        """Warn of other work on the machine. The message reaches the screen at once, and is kept with the result."""
        if message not in self._warnings:
            self._warnings.append(message)
            if self.progress:
                tell(f"warning: {message}")

    def execute(self) -> Result:
        """Do the command's own work, and return its result unsaved."""
        raise NotImplementedError

    def progress_label(self, doing: str) -> str | None:
        """Return `doing` as the label of a progress bar, or None if no progress is to be shown."""
        return doing if self.progress else None

    def command_line(
        self, words: Iterable[str], settings: Mapping[str, Any], name: str | None = None, **changes: Any
    ) -> str:
        """Return the shell command that reproduces a row.

        `name` is that of another command than this one, and `changes` replace the values of some options.
        """
        values = vars(self) | changes
        flags = [SETTINGS[key].words_for(value) for key, value in settings.items()]
        flags += [declared.words_for(values[key]) for key, declared in self.options.items() if declared.reproduces]
        return shell_line(["opperf", name or self.name, *words, *(word for flag in flags for word in flag)])

    # On the command line. A subclass annotates `result` with the class that its `execute` returns.

    def on_screen(self, result: Any, output_format: str) -> str:
        """Return the text for standard output."""
        return render_for_screen(result, output_format)

    def remarks(self, result: Any, output_format: str) -> Iterable[str]:
        """Return lines for standard error, which follow the result."""
        return ()

    def has_failed(self, result: Any) -> bool:
        """Return whether the result calls for exit status 1."""
        return False

    def exit_status(self, result: Any) -> int:
        """Return the process's exit status."""
        return int(self.has_failed(result))
