"""Reads --a and --b, which say how each side of a comparison departs from what both have in common."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from benchmark.base.errors import UsageError, unknown
from benchmark.base.options import listed, option, switch
from benchmark.base.publishing import Expanded, public_text, public_word, runnable_path
from benchmark.base.secrets import may_be_secret
from benchmark.base.settings import SETTING_KEYS, Launch, Settings, expand_settings, setting_name
from benchmark.base.switches import SWITCHES, joined, switch_name
from benchmark.process.processes import interpreter

Changes = Mapping[str, Any] | Iterable[str] | None
_KEYS = (*SETTING_KEYS, *SWITCHES, "no_repeat", "python", "load", "preload", "env.NAME")


def side_option(side: str) -> Any:
    """Declare --a or --b. `side` is what the help calls that side."""
    help = (
        f"Change something for {side} only, as in dtype=bfloat16."
        " KEY is a setting, a switch of torch, no-repeat, python, load, preload or env.NAME."
    )
    return option(None, help, "KEY=VALUE", repeatable=True, reproduces=True)


@dataclass
class Variant:
    """How one side departs from what both have in common."""

    settings: dict[str, Any] = field(default_factory=dict)
    launch: Launch = field(default_factory=Launch)
    words: list[str] = field(default_factory=list)  # as KEY=VALUE, fit to publish
    repeat: bool | None = None
    is_remote: bool = False  # its Python is on a cluster's machines, and need not be here

    @classmethod
    def read(cls, changes: Changes, common: Launch, is_remote: bool = False) -> Self:
        """Create a side from the user's KEY=VALUE words or mapping, on top of the launch that both sides share."""
        variant = cls(launch=common, is_remote=is_remote)
        for key, value in _items(changes):
            variant._change(key, value)
        return variant

    @property
    def shown(self) -> list[str]:
        """Its words as plain text."""
        return [word[:] for word in self.words]

    def applied_to(self, common: Settings) -> Settings:
        """Return the common settings with this side's changes. The switches of both are merged."""
        own = replace(common, **self.settings)
        return replace(own, switches=joined(common.switches, own.switches))

    def _change(self, key: str, value: Any) -> None:
        """Apply one KEY=VALUE to this side, and record it in `words`."""
        if switch_name(key.removeprefix("torch.")) in SWITCHES:
            key, value = "torch", f"{key.removeprefix('torch.')}={value}"
        text, word = str(value), f"{key}={value}"
        if key == "python":
            self.launch = replace(self.launch, python=text if self.is_remote else interpreter(text))
            word = runnable_path(text, "python=")
        elif key == "load":
            self.launch, word = replace(self.launch, load=(*self.launch.load, text)), runnable_path(text, "load=")
        elif key == "preload":
            self.launch, word = replace(self.launch, preload=text), _word_for_libraries(text)
        elif key.startswith("env.") and key[4:] and "\0" not in word:
            self.launch = replace(self.launch, env=(*self.launch.env, (key[4:], text)))
            word = _word_for_variable(key[4:], text)
        elif key.replace("-", "_") in ("no_repeat", "repeat"):
            self.repeat = switch(key, value) == (key == "repeat")
        elif key.replace("-", "_") not in _KEYS:
            raise unknown("key", key, _KEYS)
        elif len(expanded := expand_settings({key: value})) != 1:
            raise UsageError(f"a side takes one value for {key}, not {value!r}")
        elif setting_name(key) == "switches":
            word = f"{key}={expanded[0].switches}"
            self.settings["switches"] = joined(self.settings.get("switches"), expanded[0].switches)
        else:
            self.settings[setting_name(key)] = getattr(expanded[0], setting_name(key))
        self.words.append(word)

    def tell_secrets_from(self, other: Variant) -> None:
        """Where both sides hide a value of one variable, make this side's command take it from another."""
        for name, value in self.launch.env:
            word = _word_for_variable(name, value)
            if word in other.words and word in self.words and dict(other.launch.env)[name] != value:
                self.words[self.words.index(word)] = _word_for_variable(name, value, suffix="_B")


def _word_for_libraries(preload: str) -> str:
    """Return `preload=...` for one library or several, in a form that is fit to publish."""
    return public_word(f"preload={preload}") if os.pathsep in preload else runnable_path(preload, "preload=")


def _word_for_variable(name: str, value: str, suffix: str = "") -> str:
    """Return `env.NAME=VALUE`, where a value that may be secret is left for the shell to put in."""
    if may_be_secret(name, public_text(value)):
        return Expanded.of([f"env.{name}=", ""], re.sub(r"\W", "_", name) + suffix)
    return public_word(f"env.{name}={value}")


def _items(changes: Changes) -> list[tuple[str, Any]]:
    """Return a side's changes as (key, value) pairs, whether they came as a mapping or as KEY=VALUE words."""
    if isinstance(changes, Mapping):
        items = [(f"env.{name}", value) for name, value in changes.get("env", {}).items()]
        items += [("load", source) for source in listed(changes.get("load"))]
        return items + [(key, value) for key, value in changes.items() if key not in ("env", "load")]
    items = []
    for text in listed(changes):
        key, has_value, value = (f"{text}=on" if text in ("no-repeat", "no_repeat") else text).partition("=")
        if not has_value:
            raise UsageError(f"cannot read {text!r}; write KEY=VALUE, such as dtype=bfloat16")
        items.append((key.strip(), value))
    return items
