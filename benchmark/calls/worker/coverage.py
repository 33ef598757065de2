"""Finds what the catalogue lacks, by comparing it with OpInfo, the database that torch tests its own operators with."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Mapping
from typing import Any

import torch

from benchmark.base.errors import UsageError, describe, needs_extra
from benchmark.base.worker import torch_private
from benchmark.calls.worker import operators

_FUNCTIONAL = "nn.functional."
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


def compare(names: Mapping[str, bool]) -> tuple[list[dict[str, str]], dict[str, Any]]:
    """Return a row for each gap, the gravest first, and the counts. `names` is what `installed_operators` gave."""
    gaps: dict[str, dict[str, str]] = {"no rule": {}, "removed": {}, "no backward": {}, "excluded": {}}
    counts = dict.fromkeys(("public", "covered", "differentiable", "backward"), 0)
    for name, is_differentiable in names.items():
        if reason := next((why for pattern, why in _EXCLUSIONS.items() if re.fullmatch(pattern, name)), None):
            gaps["excluded"][name] = reason
            continue
        rule = operators.rule_of(_rule_name(name, names))
        counts["public"] += 1
        counts["differentiable"] += is_differentiable
        if rule is None:
            gaps["no rule"][name] = "it has no default cases; a call of it can still be timed"
        elif operators.find(rule.name) is not None:
            counts["covered"] += 1
            counts["backward"] += is_differentiable and rule.backward
            if is_differentiable and not rule.backward:
                gaps["no backward"][name] = _FORWARD_ONLY.get(name, "its rule measures only forward")
    for name in operators.all_rules():
        if operators.find(name) is None:
            gaps["removed"][name] = f"torch {torch.__version__} does not have it, so its cases are skipped"
    rows = [{"op": op, "status": status, "reason": ops[op]} for status, ops in gaps.items() for op in sorted(ops)]
    return rows, {"torch": str(torch.__version__), **counts}
