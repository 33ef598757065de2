"""Reads torch's global switches, which `--torch KEY=VALUE` sets. Several are written `mkldnn=off+tf32=on`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.base.options import choice, listed, switch

_ON_OFF = ("on", "off")
SWITCHES = {
    "mkldnn": _ON_OFF,
    "cudnn": _ON_OFF,
    "cudnn_benchmark": _ON_OFF,
    "tf32": _ON_OFF,
    "deterministic": _ON_OFF,
    "attention": ("math", "flash", "efficient", "cudnn"),
    "mha_fastpath": _ON_OFF,
    "opt_einsum": _ON_OFF,
}
_OTHER_NAMES = {
    "onednn": "mkldnn",
    "sdpa": "attention",
    "allow_tf32": "tf32",
    "deterministic_algorithms": "deterministic",
}


def switch_name(key: str) -> str:
    """Return our name for a switch that may be given by one of torch's, such as `mkldnn.enabled` or `allow_tf32`."""
    name = key.strip().lower().replace("-", "_").replace(".", "_").removesuffix("_enabled")
    return _OTHER_NAMES.get(name, name)


def switches_in(text: str | None) -> dict[str, str]:
    """Return the checked value of each switch in a text such as `mkldnn=off+tf32=on`."""
    if not text:
        return {}
    switches = {}
    for item in text.split("+"):
        key, has_value, value = item.partition("=")
        name = choice("switch of torch", switch_name(key), SWITCHES)
        if not has_value:
            raise UsageError(f"cannot read the switch {item!r}; write {name}={SWITCHES[name][-1]}")
        value = value.strip().lower()
        if SWITCHES[name] == _ON_OFF:
            switches[name] = "on" if switch(name, value) else "off"
        else:
            switches[name] = choice(name, value, SWITCHES[name])
    return switches


def joined(*texts: str | None) -> str | None:
    """Return the switches of all the texts as one canonical text, or None. Of two values for one, the later counts."""
    switches = {name: value for text in texts for name, value in switches_in(text).items()}
    return "+".join(f"{name}={value}" for name, value in sorted(switches.items())) or None


def alternatives(given: Any) -> list[str | None]:
    """Return every combination of switches that the values of `--torch` stand for.

    All the flags hold together, and the values of a comma list multiply. So `mkldnn=on,off` and `tf32=on` give
    `mkldnn=on+tf32=on` and `mkldnn=off+tf32=on`.
    """
    if isinstance(given, Mapping):
        given = [f"{key}={','.join(listed(value))}" for key, value in given.items()]
    values: dict[str, list[str]] = {}
    for text in listed(given):
        key = None
        for item in text.replace("+", ",").split(","):
            value = item  # without a key of its own, it is one more value of the last key
            if "=" in item:
                key, value = item.split("=", 1)
            values.setdefault(switch_name(key or ""), []).append(f"{key}={value}" if key else item)
    return [joined(*combination) for combination in itertools.product(*values.values())]
