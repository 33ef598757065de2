"""Names to operators. Only operators resolve: nothing else in torch, and none that reads or writes files."""

from __future__ import annotations

import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from benchmark.base.errors import UsageError, unknown
from benchmark.base.worker import torch_private
from benchmark.calls.refusals import IN_A_FILE
from benchmark.calls.worker import constructors
from benchmark.process.worker.loading import MODULES
from benchmark.rules.aliases import operator_of
from benchmark.rules.rule import RULES, Rule
from benchmark.rules.user_rules import USER_RULES

Function = Callable[..., Any]

_NAMESPACES = ("linalg", "fft", "special", "sparse", "masked", "signal.windows", "nested", "nn.init")
_PYTHON_OPERATORS = ("svd_lowrank", "pca_lowrank", "lobpcg", "cholesky", "qr")
_OF_PYTHON: dict[str, Function] = {"getitem": operator.getitem, "setitem": operator.setitem, "len": len, "set": set}
PROPERTIES = {name: operator.attrgetter(name) for name in ("T", "H", "mT", "mH", "real", "imag")}
# Public members of Tensor, and functions beside the operators, that do something other than compute.
_NOT_OPERATORS = re.compile(
    r".*(file|storage|share_memory|hook|numpy|print|plan_cache|invariants|dlpack|buffer|_ptr|torch_function).*"
    r"|backward|apply_|map2?_|module_load|save|load"
)
_FILE_ARGUMENT = re.compile(r"file|path|dir|^name$", re.IGNORECASE)
_PREFIXES = ("torch.nn.functional.", "nn.functional.", "F.", "torch.Tensor.", "Tensor.", "torch.")


def all_rules() -> dict[str, Rule]:
    return RULES | USER_RULES


def rule_of(name: str) -> Rule | None:
    return USER_RULES.get(name) or RULES.get(name)


def related_rule(name: str) -> Rule | None:
    """The rule of the same operator under another spelling (`aten.log.default`), whose arguments may differ."""
    other = operator_of(name) if name.startswith("aten.") else _split(name)[1]
    return rule_of(name) or rule_of(other) or rule_of(other.removesuffix("_"))


def find(name: str) -> Function | None:
    rule = rule_of(name)
    if rule is not None and rule.function is not None:
        return _builtin(rule.function) if isinstance(rule.function, str) else rule.function
    return _loaded(name) or _builtin(name) or constructors.find(name)


def resolve(name: str) -> Function:
    function = find(name)
    if function is not None:
        return function
    prefix, _, rest = name.partition(".")
    if prefix == "aten" and "." in rest and _dispatcher_operator(name.rpartition(".")[0]):
        packet = name.rpartition(".")[0]
        raise unknown(
            "overload", name, [f"{packet}.{item}" for item in getattr(torch.ops.aten, packet[5:]).overloads()]
        )
    if fix := constructors.fix_for(name):
        lower = f", or the function {name.lower()}" if name != name.lower() and find(name.lower()) else ""
        raise UsageError(f"a call cannot use {name}; {fix}{lower}")
    if prefix in MODULES and isinstance(getattr(MODULES[prefix], rest, None), type):
        raise UsageError(f"{name} is a class, and no nn.Module; {IN_A_FILE}")
    if is_impure(name.rpartition(".")[2]) and hasattr(torch, name.removeprefix("torch.")):
        raise UsageError(f"a call cannot use {name}, which is no operator; {IN_A_FILE}")
    error = unknown("operator", name, _known_names(prefix))
    if rest and prefix not in ("aten", "torch", "Tensor", "nn", "F", "signal", "distributions", *_NAMESPACES, *MODULES):
        let = f"; if {prefix} is a tensor, --let '{prefix}=T([64, 64])'" if hasattr(torch.Tensor, rest) else ""
        raise UsageError(f"unknown operator {name!r}; if it is yours, pass --load {prefix}.py{let}")
    raise error


def canonical(name: str) -> str:
    """The shortest spelling of the same callable."""
    function = resolve(name)
    if rule_of(name):
        return name
    if name.startswith("torch.ops."):
        return name.removeprefix("torch.ops.")
    if function is constructors.find(name):
        return constructors.canonical(name)
    prefix, bare = _split(name)
    return bare if find(bare) is function else prefix + bare


def _split(name: str) -> tuple[str, str]:
    for prefix in _PREFIXES:
        if name.startswith(prefix):
            usual = "Tensor." if "Tensor" in prefix else "torch." if prefix == "torch." else "nn.functional."
            return usual, name.removeprefix(prefix)
    return "", name


def _loaded(name: str) -> Function | None:
    prefix, _, attribute = name.rpartition(".")
    if attribute == "apply" and prefix.rpartition(".")[0] in MODULES:
        home, _, own = prefix.rpartition(".")
        kind = getattr(MODULES[home], own, None)
        return kind.apply if isinstance(kind, type) and issubclass(kind, torch.autograd.Function) else None
    if prefix not in MODULES or attribute.startswith("__"):
        return None
    function = getattr(MODULES[prefix], attribute, None)
    home = str(getattr(function, "__module__", ""))
    # What the file merely imported from Python or torch (`from os import system`) is not one of its operators.
    is_import = inspect.isroutine(function) and home != MODULES[prefix].__name__
    is_foreign = is_import and home.partition(".")[0] in (*sys.stdlib_module_names, "torch", "numpy")
    if is_foreign and function not in _torch_operators():
        return None
    return function if (constructors.is_module_class if isinstance(function, type) else callable)(function) else None


def is_users(name: str) -> bool:
    return name in USER_RULES or _loaded(name) is not None


def is_impure(name: str) -> bool:
    return _NOT_OPERATORS.fullmatch(name) is not None


def tensor_members() -> dict[str, Function]:
    return _tables()["Tensor."]


@cache
def _torch_operators() -> frozenset[Function]:
    return frozenset(function for table in _tables().values() for function in table.values())


def _builtin(name: str) -> Function | None:
    if name in _OF_PYTHON:
        return _OF_PYTHON[name]
    prefix, bare = _split(name)
    tables = _tables()
    for place in [prefix] if prefix else tables:
        if bare in tables[place]:
            return tables[place][bare]
    return _dispatcher_operator(name.removeprefix("torch.ops."))


@cache
def _tables() -> dict[str, dict[str, Function]]:
    """In the order in which a bare name is looked up."""
    native = {name for name in dir(torch_private.native_functions) if not name.startswith("__")}
    top = {name: vars(torch).get(name) for name in (*native, *torch.functional.__all__, *_PYTHON_OPERATORS)}
    for namespace in _NAMESPACES:
        top |= {f"{namespace}.{name}": item for name, item in _functions(operator.attrgetter(namespace)(torch))}
    methods = {name: getattr(torch.Tensor, name) for name in dir(torch.Tensor) if not name.startswith("_")}
    methods = {name: item for name, item in methods.items() if callable(item)} | PROPERTIES
    tables: dict[str, dict[str, Any]] = {
        "nn.functional.": dict(_functions(torch.nn.functional)),
        "torch.": top,
        "Tensor.": methods,
    }
    return {
        place: {name: item for name, item in table.items() if item is not None and not is_impure(name)}
        for place, table in tables.items()
    }


def _functions(module: Any) -> Iterator[tuple[str, Function]]:
    """A module's own public functions, without the helpers that it imports."""
    for name, item in vars(module).items():
        home = getattr(item, "__module__", None) or ""
        is_own = home.startswith(module.__name__) or (inspect.isbuiltin(item) and home.startswith("torch"))
        if is_own and inspect.isroutine(item) and not name.startswith("_"):
            yield name, item


def _dispatcher_operator(name: str) -> Function | None:
    """`namespace.operator[.overload]`, if the dispatcher has it. That leaves out TorchScript's `aten.save`."""
    parts = name.split(".")
    if len(parts) not in (2, 3) or parts[0] in ("profiler", "debugprims") or re.search("from_file|print", parts[1]):
        return None
    schemas = torch_private.schemas_of(f"{parts[0]}::{parts[1]}")
    overloads = [
        schema.overload_name or "default"
        for schema in schemas
        if torch_private.has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
    ]
    takes_file = any(
        "str" in str(argument.type) and _FILE_ARGUMENT.search(argument.name)
        for schema in schemas
        for argument in schema.arguments
    )
    if not overloads or takes_file or (len(parts) == 3 and parts[2] not in overloads):
        return None
    return operator.attrgetter(name)(torch.ops)


def _known_names(prefix: str) -> Iterator[str]:
    if prefix in MODULES:
        yield from (name for member in vars(MODULES[prefix]) if _loaded(name := f"{prefix}.{member}"))
    elif prefix == "aten":
        names = torch_private.operator_names()
        yield from (name.partition(".")[0].replace("::", ".") for name in names if name.startswith("aten::"))
    else:
        yield from all_rules()
        yield from constructors.known()
        for place, table in _tables().items():
            yield from (place + name if place.startswith(f"{prefix}.") else name for name in table)
