"""Reads and writes a backend's name with its options, such as `inductor+freezing+cpp.simdlen=256`.

The options are part of a row's key, so each set of them has one canonical text.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from benchmark.base.errors import UsageError

_OPTION = re.compile(r"([A-Za-z_][\w.-]*)(?:=(.+))?")
_WITH_OWN_RUNTIME = ("numpy", "onnxruntime")


def split_backend(name: str) -> tuple[str, dict[str, Any]]:
    """Return a backend's bare name, and its options sorted by key. An option without a value is true."""
    base, *words = (part.strip() for part in name.split("+"))
    options: dict[str, Any] = {}
    for word in words:
        if not (match := _OPTION.fullmatch(word)):
            raise UsageError(f"cannot read the backend {name!r}; write NAME, NAME+OPTION or NAME+OPTION=VALUE")
        key, text = match.groups()
        options[key.replace("-", "_")] = True if text is None else _parse_value(text)
    return base, dict(sorted(options.items()))


def _parse_value(text: str) -> Any:
    """Return the number, bool, None or string that the text is a Python literal of, or else the text itself."""
    try:
        value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
        return text
    return value if value is None or isinstance(value, int | float | str) else text


def backend_name(given: object) -> str:
    """Return a backend's canonical name, in which the order of options makes no difference."""
    base, options = split_backend(str(given))
    words = [key if value is True else f"{key}={_format_value(value)}" for key, value in options.items()]
    return "+".join([base, *words])


def _format_value(value: Any) -> str:
    """Return the text that `_parse_value` reads back as this value."""
    text = str(value).replace("e+", "e") if isinstance(value, float) else str(value)  # a + ends an option
    return text if _parse_value(text) == value else repr(value)


def has_own_runtime(name: str) -> bool:
    """Return whether the backend runs outside torch, on threads and memory of its own."""
    return split_backend(name)[0] in _WITH_OWN_RUNTIME
