"""Finds what the catalogue lacks, by comparing it with the functions that the installed torch exports.

Each of those must have a rule, be another form of an operator that has one, or be excluded for a stated reason. OpInfo,
the database that torch tests its operators with, adds which of them are differentiable.
"""

from __future__ import annotations

import importlib.util
import inspect
import pkgutil
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from benchmark.base.errors import UsageError, describe, needs_extra
from benchmark.base.worker import torch_private
from benchmark.calls.worker import operators
from benchmark.rules.aliases import operator_of
from benchmark.rules.exclusions import MEASURED_AS, exclusion_of
from benchmark.rules.rule import RULES

_FUNCTIONAL = "nn.functional."
# The modules below `torch` that export operators, beside `nn.attention` and its submodules.
_MODULES = ("nn.functional", *operators.NAMESPACES)
# Exported names with these prefixes go by their last part, unless a rule has the whole name.
_SHORTENED = re.compile(r"^(Tensor|nn\.functional|nn\.attention(\.\w+)*)\.")
_NO_RULE = "it has no default cases; a call of it can still be timed"
# Entries of the database that are not public operators.
_EXCLUSIONS = {
    r"__getitem__": "Python's indexing, measured as getitem",
    r"__r\w+__": "Python's reflected form of a binary operator",
    r"jiterator_\w+": "a test of the CUDA kernel generator, not an operator",
    r"(.*\.)?_\w+(\.\w+)?": "private to torch",
}
# Why these have no backward in the catalogue, although the database calls them differentiable.
_FORWARD_ONLY = {
    "positive": "it returns its input, so autograd records nothing",
    "linalg.eig": "eigenvectors have no fixed phase, so an arbitrary gradient is ill-defined",
}


def exported_functions() -> list[str]:
    """Return the names of torch's public functions and of `Tensor`'s methods, without `torch.`."""
    names = [name for name in dir(torch.Tensor) if not name.startswith("_") and callable(getattr(torch.Tensor, name))]
    names = [f"Tensor.{name}" for name in (*names, *operators.PROPERTIES)]
    names += _functions_in(torch, dir(torch))
    for path in _MODULES:
        module = importlib.import_module(f"torch.{path}")
        names += [f"{path}.{name}" for name in _functions_in(module, dir(module))]
    attention = importlib.import_module("torch.nn.attention")
    submodules = [submodule.name for submodule in pkgutil.walk_packages(attention.__path__, f"{attention.__name__}.")]
    for path in (attention.__name__, *submodules):
        if "._" not in path:
            module = importlib.import_module(path)
            public = getattr(module, "__all__", dir(module))
            names += [f"{path.removeprefix('torch.')}.{name}" for name in _functions_in(module, public)]
    return names


def _functions_in(module: Any, names: Iterable[str]) -> list[str]:
    """Return those of the names that are public functions of torch's, unlike the module's classes and imports."""
    members = {name: getattr(module, name) for name in names if not name.startswith("_")}
    return [
        name
        for name, member in members.items()
        if inspect.isroutine(member) and (getattr(member, "__module__", None) or "torch").startswith("torch")
    ]


def _operator_behind(exported: str) -> str:
    """Return the name of the rule that measures an exported function, or its short name if there is no such rule.

    A method, an in-place form and a synonym are measured by the operator's one rule.
    """
    if exported in ("Tensor.T", "Tensor.unfold"):  # their short names mean something else
        return exported
    name = _SHORTENED.sub("", exported)
    if name in MEASURED_AS:
        return MEASURED_AS[name]
    if _is_rule_for_torch(name) or exclusion_of(name):
        return name
    other = operator_of(f"aten::{name.replace('.', '_')}")
    forms = (name.removesuffix("_"), other, other.removesuffix("_"))
    return next(filter(_is_rule_for_torch, forms), name)


def _is_rule_for_torch(name: str) -> bool:
    """Return whether the catalogue's rule of this name times torch's function, and not a namesake of our own."""
    rule = RULES.get(name)
    return rule is not None and (rule.setup or not callable(rule.function) or name in MEASURED_AS.values())


def check_installed() -> tuple[list[dict[str, str]], dict[str, Any]]:
    """Return what `compare` does for the installed torch. Without OpInfo, the counts of gradients are None."""
    exported = exported_functions()
    if importlib.util.find_spec("expecttest"):
        return compare(installed_operators(), exported)
    rows, counts = compare({}, exported)
    return rows, counts | {"differentiable": None, "backward": None}


def installed_operators() -> dict[str, bool]:
    """Return each name in the database, and whether it is differentiable for real inputs.

    The import takes seconds and freezes the flags of `torch.backends`, so it suits no process that measures.
    """
    if importlib.util.find_spec("expecttest") is None:  # the database imports it, and torch does not install it
        raise needs_extra("list --uncovered", "expecttest", "opinfo")
    try:
        op_db = torch_private.opinfo.op_db
    except Exception as error:
        raise UsageError(f"cannot load the OpInfo database of torch {torch.__version__}: {describe(error)}") from None
    is_differentiable: dict[str, bool] = {}
    for info in op_db:
        takes_reals = any(dtype.is_floating_point for dtype in info.supported_dtypes("cpu"))
        is_differentiable[info.name] = is_differentiable.get(info.name, False) or (
            info.supports_autograd and takes_reals
        )
    return is_differentiable


def _rule_name(name: str, names: Mapping[str, bool]) -> str:
    """Return the catalogue's name for an entry of the database.

    In the catalogue a bare name means `nn.functional`'s function first, and `T` describes a tensor. An entry that would
    be mistaken for either gets the prefix `Tensor.`.
    """
    if name == "T" or _FUNCTIONAL + name in names:
        return f"Tensor.{name}"
    return name.removeprefix(_FUNCTIONAL)


def compare(names: Mapping[str, bool], exported: Iterable[str] = ()) -> tuple[list[dict[str, str]], dict[str, Any]]:
    """Return a row for each gap, the gravest first, and the counts.

    `names` is what `installed_operators` gave, and `exported` what `exported_functions` gave.
    """
    gaps: dict[str, dict[str, str]] = {"no rule": {}, "removed": {}, "no backward": {}, "excluded": {}}
    counts = dict.fromkeys(("public", "covered", "differentiable", "backward"), 0)
    counted = set()
    for name, is_differentiable in names.items():
        if reason := next((why for pattern, why in _EXCLUSIONS.items() if re.fullmatch(pattern, name)), None):
            gaps["excluded"][name] = reason
            continue
        counted.add(_rule_name(name, names))
        rule = operators.rule_of(_rule_name(name, names))
        counts["public"] += 1
        counts["differentiable"] += is_differentiable
        if rule is None:
            gaps["no rule"][name] = _NO_RULE
        elif operators.find(rule.name) is not None:
            counts["covered"] += 1
            counts["backward"] += is_differentiable and rule.backward
            if is_differentiable and not rule.backward:
                gaps["no backward"][name] = _FORWARD_ONLY.get(name, "its rule measures only forward")
    for name in set(map(_operator_behind, exported)) - counted:
        if _is_rule_for_torch(name):
            counts["public"] += 1
            counts["covered"] += 1
        elif reason := exclusion_of(name):
            gaps["excluded"][name] = reason
        else:
            counts["public"] += 1
            gaps["no rule"][name] = _NO_RULE
    for name in operators.all_rules():
        if operators.find(name) is None:
            gaps["removed"][name] = f"torch {torch.__version__} does not have it, so its cases are skipped"
    rows = [{"op": op, "status": status, "reason": ops[op]} for status, ops in gaps.items() for op in sorted(ops)]
    return rows, {"torch": str(torch.__version__), **counts}
