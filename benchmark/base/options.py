"""Declares each option once, as a field of a dataclass.

Its flag, its Python keyword, its help and its place in a row's `command` all follow from that declaration:

    timeout: float = option(120.0, "Give up on a case after this many seconds.", "SECONDS", seconds)

This gives `--timeout SECONDS` and `timeout=`. The help gains the default. `seconds` is one of the functions at the end
of this module, which check and convert a value. Each takes what to call the option in a message, and the value.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

from benchmark.base.errors import UsageError, unknown

_LONGEST_SECONDS = 1e8  # sockets refuse a longer time-out


@dataclass(frozen=True)
class Option:
    """The declaration of one option: its default, its help, and how its value is read and written."""

    default: Any
    help: str
    metavar: str | None = None  # stands for the value in the help; without it or `choices`, the option is a switch
    read: Callable[[str, Any], Any] | None = None  # checks and converts a value, given what to call it in a message
    choices: Collection[str] = ()
    show: Callable[[Any], Any] = lambda value: value  # the reverse of `read`; a list repeats the flag
    reproduces: bool = False  # it is part of a row's `command`, unless it has its default
    repeatable: bool = False  # the flag may be given several times
    alone: str | None = None  # the value of the flag when it is given none
    positional: str | None = None  # how many words it takes: "1", or argparse's ?, * or +
    flag_name: str | None = None  # without its dashes, where that is not the name of the field
    short: str | None = None  # a flag of one letter, such as -o
    is_keyword: bool = True  # false: it means nothing to the command's Python function
    name: str = ""  # of the field; `options_of` fills it in

    def field(self) -> Any:
        """Return the dataclass field that carries this option."""
        return field(default=self.default, metadata={Option: self})

    @property
    def word(self) -> str:
        """The option's name as a user types it, without dashes in front."""
        return self.flag_name or self.name.replace("_", "-")

    @property
    def is_switch(self) -> bool:
        """True if the flag takes no value."""
        return self.metavar is None and not self.choices

    @property
    def flag(self) -> str:
        """The long flag. That of a switch which is on by default starts with `--no-`."""
        return f"--no-{self.word}" if self.default is True else f"--{self.word}"

    def value_of(self, given: Any) -> Any:
        """Check and convert a value that a user has given."""
        if self.read is not None:
            return self.read(self.word, given)
        return choice(self.word, given, self.choices) if self.choices else given

    def words_for(self, value: Any) -> Iterator[str]:
        """Yield the words that give the option this value on the command line. Its default needs none."""
        if value is None or value == self.default:
            return
        shown = self.show(value)
        items = shown if isinstance(shown, list) else [shown]
        for item in items:
            yield self.flag
            if not self.is_switch:
                yield str(item)


def option(*arguments: Any, **keywords: Any) -> Any:
    """Return a dataclass field for an `Option` with these arguments."""
    return Option(*arguments, **keywords).field()


def changed(owner: type, name: str, **changes: Any) -> Any:
    """Return a field for another class's option, with changes such as another default or help."""
    return replace(options_of(owner)[name], **changes).field()


def options_of(owner: type) -> dict[str, Any]:
    """Return the options that a dataclass declares or inherits, by name."""
    return {
        member.name: replace(member.metadata[Option], name=member.name)
        for member in fields(owner)
        if Option in member.metadata
    }


def choice(what: str, value: object, options: Collection[str]) -> str:
    """Return the value as text, if it is one of `options`."""
    if str(value) not in options:
        raise unknown(what, value, map(str, options))
    return str(value)


def switch(what: str, value: object) -> bool:
    """Return True for on, true or 1, and False for off, false or 0."""
    text = str(value).lower()
    if text not in ("on", "true", "1", "off", "false", "0"):
        raise unknown(f"{what} value", value, ("on", "off"))
    return text in ("on", "true", "1")


def whole_number(what: str, value: object, least: int = 1) -> int:
    """Return the value as an integer of at least `least`."""
    if not re.fullmatch(r"\d{1,19}", str(value)) or int(str(value)) < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {value!r}")
    return int(str(value))


def seconds(what: str, value: Any) -> float:
    """Return the value as a positive number of seconds, cut to the longest time-out that a socket takes."""
    with contextlib.suppress(TypeError, ValueError):
        if float(value) > 0:
            return min(float(value), _LONGEST_SECONDS)
    raise UsageError(f"{what} must be a number of seconds above 0, not {value!r}")


def listed(given: Any) -> tuple[str, ...]:
    """Return None, one name or path, or a collection of them, as a tuple of strings."""
    if given is None:
        return ()
    items = given if isinstance(given, list | tuple | set) else [given]
    return tuple(str(item).strip() for item in items)


def texts(what: str, given: Any) -> tuple[str, ...]:
    """Return the values of a repeatable option, each as it was given."""
    return listed(given)


def names(what: str, given: Any) -> tuple[str, ...]:
    """Return the values of a repeatable option, each split at its commas."""
    return tuple(part.strip() for item in listed(given) for part in item.split(","))
