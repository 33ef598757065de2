"""torch's global switches, which `--torch KEY=VALUE` sets. Several are written `mkldnn=off+tf32=on`."""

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
    name = key.strip().lower().replace("-", "_").replace(".", "_").removesuffix("_enabled")
    return _OTHER_NAMES.get(name, name)


def switches_in(text: str | None) -> dict[str, str]:
    found = {}
    for item in text.split("+") if text else ():
        key, has_value, value = item.partition("=")
        name = choice("switch of torch", switch_name(key), SWITCHES)
        if not has_value:
            raise UsageError(f"cannot read the switch {item!r}; write {name}={SWITCHES[name][-1]}")
        value = value.strip().lower()
        found[name] = (
            _ON_OFF[not switch(name, value)] if SWITCHES[name] == _ON_OFF else choice(name, value, SWITCHES[name])
        )
    return found


def joined(*texts: str | None) -> str | None:
    """In canonical form. Of two values for one switch, the later counts."""
    found = {name: value for text in texts for name, value in switches_in(text).items()}
    return "+".join(f"{name}={value}" for name, value in sorted(found.items())) or None


def alternatives(given: Any) -> list[str | None]:
    """Each of the flags holds, and the values of a comma list multiply: `mkldnn=on,off`."""
    if isinstance(given, Mapping):
        given = [f"{key}={','.join(listed(value))}" for key, value in given.items()]
    values: dict[str, list[str]] = {}
    for text in listed(given):
        key = None
        for item in text.replace("+", ",").split(","):
            key, value = item.split("=", 1) if "=" in item else (key, item)
            values.setdefault(switch_name(key or ""), []).append(f"{key}={value}" if key else item)
    return [joined(*one) for one in itertools.product(*values.values())]
