"""The signatures of aten's operators, read from the declarations that ship with torch, without importing it."""

from __future__ import annotations

import functools
import importlib.util
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

_DECLARATION = re.compile(r"(\w+)(?:\.(\w+))?\((.*?)\) -> (.*)")
_POINTWISE_TAG = re.compile(r"^  tags:.*\bpointwise\b", re.MULTILINE)
_RETURNS_A_VIEW = re.compile(r"Tensor\(a\)")
_ALIASING = re.compile(r"\([^()]*\)")
_PARAMETER = re.compile(r"\*|([\w\[\]?]+) (\w+)(?:=(\[[^]]*\]|[^,]+))?")


class Parameter(NamedTuple):
    type: str  # without a list's length or the mark of an optional: Tensor, int[], Tensor?[]
    name: str
    default: str | None
    optional: bool
    keyword: bool


class Schema(NamedTuple):
    """One overload of an operator."""

    overload: str
    parameters: list[Parameter]
    is_pointwise: bool
    is_view: bool


@functools.cache
def declarations() -> dict[str, list[str]]:
    """Return the declarations of each operator's overloads. There are none if torch came without `torchgen`."""
    spec = importlib.util.find_spec("torchgen")
    path = Path(spec.origin).parent / "packaged/ATen/native/native_functions.yaml" if spec and spec.origin else None
    by_name: dict[str, list[str]] = {}
    if path and path.is_file():
        for entry in path.read_text(encoding="utf-8").split("\n- func: ")[1:]:
            by_name.setdefault(entry[: entry.index("(")].partition(".")[0], []).append(entry)
    return by_name


@functools.cache
def schemas_of(name: str) -> list[Schema]:
    """Return the overloads of `aten::name`, in the order of their declaration."""
    schemas = []
    for entry in declarations().get(name, []):
        if declared := _DECLARATION.match(entry):
            _, overload, parameters, returns = declared.groups()
            is_pointwise, is_view = bool(_POINTWISE_TAG.search(entry)), bool(_RETURNS_A_VIEW.match(returns))
            schemas.append(Schema(overload or "default", _parameters(parameters), is_pointwise, is_view))
    return schemas


def _parameters(text: str) -> list[Parameter]:
    """Return the parameters in the text between a declaration's parentheses."""
    parameters, keyword = [], False
    for match in _PARAMETER.finditer(_ALIASING.sub("", text)):
        if match[0] == "*":
            keyword = True
            continue
        kind = re.sub(r"\[\d+\]", "[]", match[1]).replace("SymInt", "int").replace("SymBool", "bool")
        parameters.append(Parameter(kind.removesuffix("?"), match[2], match[3], kind.endswith("?"), keyword))
    return parameters


def literal(text: str | None) -> Any:
    """Return the number or list of numbers that C++ or Python printed as this text, or None for anything else."""
    if not isinstance(text, str):
        return None
    text = re.sub(r"(?<=\d)\.(?!\d)", ".0", text.lower()).replace("inf", "Infinity").replace("nan", "NaN")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
