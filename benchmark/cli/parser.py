"""Builds a command's flags and its `--help` from the declarations of its options."""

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
from benchmark.commands import COMMANDS
from benchmark.commands.shared.command import Command
from benchmark.models.cases import is_script

_SETTINGS = "settings (a comma list, such as --threads 1,4, runs every combination)"
_HEADINGS = ("what to measure", _SETTINGS, "sampling", "verdicts", "output")
# A call that starts with a minus, such as -x.abs(), which argparse would take for a flag.
_NEGATION = re.compile(r"-(?:[a-z]$|\(|[^\W\d]\w*[.(\[*@+/])")
# How the usage line shows a positional option, by the number of words that it takes.
_USAGE = {"1": "{}", "?": "[{}]", "*": "[{} ...]", "+": "{} ..."}
_OVERVIEW = """\
usage: opperf COMMAND [options]

Measure what each PyTorch operator costs, and whether a change made it slower.

commands:
{commands}

examples:
  Time one call, forward and backward. T([512, 512]) is a random tensor:
    opperf run 'mm(T([512, 512]), T([512, 512]))'
  Find which of two calls is faster:
    opperf ab 'square(T([4096]))' 'pow(T([4096]), 2)'
  Check your kernel against a reference:
    opperf verify 'mine.plain(x)' 'mine.fused(x)' --let 'x=T([64, 1024])' --load mine.py
  Fail if your changes made a benchmark slower than it is on main:
    opperf ab --pytest tests/benchmarks --base main --fail-on-slower
  Turn a trace of torch.profiler into a table of operators:
    opperf parse trace.json

`opperf COMMAND --help` lists a command's options. `opperf --version` prints the version.
"""


class Parser(argparse.ArgumentParser):
    """The parser of one command, whose class is `kind`. It reports a mistake as a UsageError of one line."""

    def __init__(self, name: str) -> None:
        self.kind: type[Command] = getattr(importlib.import_module(f"benchmark.commands.{name}.command"), name.title())
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            f"opperf {name}", None, inspect.getdoc(self.kind), formatter_class=formatter, allow_abbrev=False
        )
        self.add_argument("--version", action="version", version=f"opperf {VERSION}")
        self._add_options()
        options = self.kind.options.values()
        subjects = [_USAGE[option.positional].format(option.metavar) for option in options if option.positional]
        self.usage = f"%(prog)s {' '.join(subjects)} [options]"

    def _add_options(self) -> None:
        """Add the command's options, each under the heading of the class that first declares it, and its settings."""
        groups = {heading: self.add_argument_group(heading) for heading in _HEADINGS}
        for option in self.kind.options.values():
            bases = reversed(self.kind.__mro__)
            owner: Any = next(base for base in bases if option.name in inspect.get_annotations(base))
            _add_option(self if option.positional else groups[owner.heading], option)
        for name, setting in SETTINGS.items():
            if name not in self.kind.without:
                _add_option(groups[_SETTINGS], replace(setting, help=self.kind.setting_help.get(name, setting.help)))

    def error(self, message: str) -> NoReturn:
        """Raise UsageError where argparse would print the usage and exit. A flag that lacks its value gets its help."""
        flag = re.fullmatch(r"argument (?:\S+/)?(\S+): expected one argument", message)
        if flag is None:
            raise UsageError(message)
        action = self._option_string_actions[flag[1]]
        raise UsageError(f"{action.option_strings[-1]} needs a value. {str(action.help).replace('%%', '%')}")

    def read(self, words: list[str]) -> dict[str, Any]:
        """Return the value of each option, as the words give it, or None if they do not."""
        passed_on = None
        if "--" in words and "script_args" in self.kind.options:
            split = words.index("--")
            if any(map(is_script, words[:split])):
                words, passed_on = words[:split], words[split + 1 :]
        words = [  # a space in front keeps a negation from being a flag
            f" {word}" if _NEGATION.match(word) and word[:2] not in self._option_string_actions else word
            for word in words
        ]
        arguments, rest = self.parse_known_intermixed_args(words)
        for word in rest:
            if word.startswith("-"):
                raise unknown("flag", word.partition("=")[0], self._option_string_actions)
        if rest:
            raise UsageError(f"unexpected argument {rest[0]!r}; a call with spaces in it needs quotes around it")
        return vars(arguments) | ({"script_args": passed_on} if passed_on else {})


class DefaultParser(Parser):
    """The parser for words that name no command. It reads them as `run` does, but its help is that of all of opperf."""

    def __init__(self) -> None:
        super().__init__("run")

    def format_help(self) -> str:
        return _OVERVIEW.format(commands="\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()))


def _add_option(group: Any, option: Option) -> None:
    """Add an option to a parser, or to one of its groups."""
    details: dict[str, Any] = {"help": _help_of(option).replace("%", "%%")}
    if option.is_switch:
        details |= {"action": "store_const", "const": not option.default}
    else:
        details["action"] = "append" if option.repeatable else "store"
        details["metavar"] = option.metavar or "|".join(option.choices)
    if option.alone:
        details |= {"nargs": "?", "const": option.alone}
    if option.positional:
        group.add_argument(option.name, nargs=None if option.positional == "1" else option.positional, **details)
    elif option.short:
        group.add_argument(option.short, option.flag, dest=option.name, **details)
    else:
        group.add_argument(option.flag, dest=option.name, **details)


def _help_of(option: Option) -> str:
    """Return the option's help with its default, unless the help names one, and with whether it may be repeated."""
    text = option.help.removesuffix(".")
    has_default = option.default not in (None, (), "") and not isinstance(option.default, bool)
    if has_default and "default:" not in text.lower():
        shown = option.show(option.default)
        text += f" (default: {shown:g})" if isinstance(shown, float) else f" (default: {shown})"
    return f"{text}. May be repeated." if option.repeatable else f"{text}."
