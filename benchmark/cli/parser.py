"""A command's flags, from the declarations of its options."""

from __future__ import annotations

import argparse
import importlib
import inspect
import re
from dataclasses import replace
from typing import Any, NoReturn

from benchmark.base.errors import UsageError, unknown
from benchmark.base.options import Option
from benchmark.base.settings import SETTINGS
from benchmark.base.version import VERSION
from benchmark.commands.shared.command import Command

_SETTINGS = "settings (comma lists multiply)"
_NEGATION = re.compile(
    r"-(?:[a-z]$|\(|[^\W\d]\w*[.(\[*@+/])"
)  # a call such as -x.abs(), and no flag; it gets a space in front
_HEADINGS = ("what to measure", _SETTINGS, "sampling", "verdicts", "output")


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def __init__(self, name: str) -> None:
        self.kind: type[Command] = getattr(importlib.import_module(f"benchmark.commands.{name}.command"), name.title())
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            f"opperf {name}", None, inspect.getdoc(self.kind), formatter_class=formatter, allow_abbrev=False
        )
        self.add_argument("--version", action="version", version=f"opperf {VERSION}")
        groups = {heading: self.add_argument_group(heading) for heading in _HEADINGS}
        options = self.kind.options
        for one in options.values():
            first: Any = next(base for base in reversed(self.kind.__mro__) if one.name in inspect.get_annotations(base))
            _add(self if one.positional else groups[first.heading], one)
        for key, one in SETTINGS.items():
            if key not in self.kind.without:
                _add(groups[_SETTINGS], replace(one, help=self.kind.setting_help.get(key, one.help)))
        subjects = [_USAGE[one.positional].format(one.metavar) for one in options.values() if one.positional]
        self.usage = f"%(prog)s {' '.join(subjects)} [options]"

    def error(self, message: str) -> NoReturn:
        flag = re.fullmatch(r"argument (?:\S+/)?(\S+): expected one argument", message)
        action = self._option_string_actions[flag[1]] if flag else None
        raise UsageError(f"{action.option_strings[-1]} needs a value: {action.help}" if action else message)

    def read(self, words: list[str]) -> dict[str, Any]:
        """None for each option that is not given."""
        words = [
            f" {word}" if _NEGATION.match(word) and word[:2] not in self._option_string_actions else word
            for word in words
        ]
        arguments, rest = self.parse_known_intermixed_args(words)
        for word in rest:
            if word.startswith("-"):
                raise unknown("flag", word.partition("=")[0], self._option_string_actions)
        if rest:
            raise UsageError(f"unexpected argument {rest[0]!r}")
        return vars(arguments)


_USAGE = {"1": "{}", "?": "[{}]", "*": "[{} ...]", "+": "{} ..."}


def _add(group: Any, one: Option) -> None:
    notes = [one.help]
    if one.default not in (None, (), "") and not isinstance(one.default, bool):
        shown = one.show(one.default)
        notes.append(f"default: {shown:g}" if isinstance(shown, float) else f"default: {shown}")
    if one.repeatable:
        notes.append("repeatable")
    details: dict[str, Any] = {"help": "; ".join(notes).replace("%", "%%")}
    if one.is_switch:
        details |= {"action": "store_const", "const": not one.default}
    else:
        details |= {"action": "append" if one.repeatable else "store", "metavar": one.metavar or "|".join(one.choices)}
    if one.alone:
        details |= {"nargs": "?", "const": one.alone}
    if one.positional:
        group.add_argument(one.name, nargs=None if one.positional == "1" else one.positional, **details)
    else:
        group.add_argument(*filter(None, [one.short, one.flag]), dest=one.name, **details)
