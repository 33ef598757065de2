"""An option is declared once, as a field. Its flag, keyword, help and place in a row's `command` follow from that."""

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
    default: Any
    help: str
    metavar: str | None = None  # None: a switch, unless there are `choices`
    read: Callable[[str, Any], Any] | None = None  # checks and converts a value, given what to call it in a message
    choices: Collection[str] = ()
    show: Callable[[Any], Any] = lambda value: value  # the reverse of `read`; a list repeats the flag
    reproduces: bool = False  # it is part of a row's `command`, unless it has its default
    repeatable: bool = False
    alone: str | None = None  # the value of the flag when it is given none
    positional: str | None = None  # how many words it takes: "1", or argparse's ?, * or +
    flag_name: str | None = None  # without its dashes, where that is not the name of the field
    short: str | None = None
    is_keyword: bool = True  # false: it means nothing to the command's Python function
    name: str = ""

    def field(self) -> Any:
        return field(default=self.default, metadata={Option: self})

    @property
    def word(self) -> str:
        return self.flag_name or self.name.replace("_", "-")

    @property
    def is_switch(self) -> bool:
        return self.metavar is None and not self.choices

    @property
    def flag(self) -> str:
        return f"--no-{self.word}" if self.default is True else f"--{self.word}"

    def value_of(self, given: Any) -> Any:
        if self.read is not None:
            return self.read(self.word, given)
        return choice(self.word, given, self.choices) if self.choices else given

    def words_for(self, value: Any) -> Iterator[str]:
        """What gives it this value on the command line."""
        if value is None or value == self.default:
            return
        shown = self.show(value)
        for item in shown if isinstance(shown, list) else [shown]:
            yield from [self.flag] if self.is_switch else [self.flag, str(item)]


def option(*arguments: Any, **keywords: Any) -> Any:
    return Option(*arguments, **keywords).field()


def changed(owner: type, name: str, **changes: Any) -> Any:
    """Another class's option, with another default or help."""
    return replace(options_of(owner)[name], **changes).field()


def options_of(owner: type) -> dict[str, Any]:
    return {one.name: replace(one.metadata[Option], name=one.name) for one in fields(owner) if Option in one.metadata}


def choice(what: str, value: object, options: Collection[str]) -> str:
    if str(value) not in options:
        raise unknown(what, value, map(str, options))
    return str(value)


def switch(what: str, value: object) -> bool:
    text = str(value).lower()
    if text not in ("on", "true", "1", "off", "false", "0"):
        raise unknown(f"{what} value", value, ("on", "off"))
    return text in ("on", "true", "1")


def whole_number(what: str, value: object, least: int = 1) -> int:
    if not re.fullmatch(r"\d{1,19}", str(value)) or int(str(value)) < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {value!r}")
    return int(str(value))


def seconds(what: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if float(value) > 0:
            return min(float(value), _LONGEST_SECONDS)
    raise UsageError(f"{what} must be a number of seconds above 0, not {value!r}")


def listed(given: Any) -> tuple[str, ...]:
    """One name or path, or several."""
    items = () if given is None else given if isinstance(given, list | tuple | set) else [given]
    return tuple(str(item).strip() for item in items)


def texts(what: str, given: Any) -> tuple[str, ...]:
    return listed(given)


def names(what: str, given: Any) -> tuple[str, ...]:
    """Each may be a comma list."""
    return tuple(part.strip() for item in listed(given) for part in item.split(","))
