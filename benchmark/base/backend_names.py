"""A backend's name with its options: `inductor+freezing+cpp.simdlen=256`. Options are part of a row's key."""

from __future__ import annotations

import ast
import re
from typing import Any

from benchmark.base.errors import UsageError

_OPTION = re.compile(r"([A-Za-z_][\w.-]*)(?:=(.+))?")
_WITH_OWN_RUNTIME = ("numpy", "onnxruntime")


def split_backend(name: str) -> tuple[str, dict[str, Any]]:
    """An option without a value is true. A value is a Python literal, or else text."""
    base, *words = (part.strip() for part in name.split("+"))
    options: dict[str, Any] = {}
    for word in words:
        if not (match := _OPTION.fullmatch(word)):
            raise UsageError(f"cannot read the backend {name!r}; write NAME, NAME+OPTION or NAME+OPTION=VALUE")
        options[match[1].replace("-", "_")] = True if match[2] is None else _value(match[2])
    return base, dict(sorted(options.items()))


def _value(text: str) -> Any:
    try:
        value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
        return text
    return value if value is None or isinstance(value, int | float | str) else text


def backend_name(given: object) -> str:
    """The canonical spelling, in which the order of options makes no difference."""
    base, options = split_backend(str(given))
    return "+".join([base, *(key if value is True else f"{key}={_text(value)}" for key, value in options.items())])


def _text(value: Any) -> str:
    text = str(value).replace("e+", "e") if isinstance(value, float) else str(value)
    return text if _value(text) == value else repr(value)


def has_own_runtime(name: str) -> bool:
    """Whether the backend runs outside torch, on threads and memory of its own."""
    return split_backend(name)[0] in _WITH_OWN_RUNTIME
