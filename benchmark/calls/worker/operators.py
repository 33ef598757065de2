"""Looks up the function that a name in a call stands for.

A name means its rule's function, else one from a file of `--load`, else one of torch's operators, else one of
`constructors`. Nothing else in torch can be named, and no operator that reads or writes files.
"""

from __future__ import annotations

import importlib.util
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
from benchmark.calls import constants
from benchmark.calls.refusals import IN_A_FILE
from benchmark.calls.tree import PYTHON_PREFIX
from benchmark.calls.worker import constructors
from benchmark.process.worker.loading import MODULES
from benchmark.rules.aliases import operator_of
from benchmark.rules.rule import RULES, Rule
from benchmark.rules.user_rules import USER_RULES

Function = Callable[..., Any]

# The modules of torch whose functions are operators.
NAMESPACES = ("linalg", "fft", "special", "sparse", "masked", "signal.windows", "nested", "nn.init")
# Operators that torch writes in Python, outside `torch.functional`.
_PYTHON_OPERATORS = ("svd_lowrank", "pca_lowrank", "lobpcg", "cholesky", "qr")
# Operators in the submodules of `torch.nn.attention`, which are imported only when a call names one.
_ATTENTION_MODULES = {"varlen_attn": "varlen", "varlen_attn_out": "varlen"}
_PYTHON_FUNCTIONS: dict[str, Function] = {
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "len": len,
    "set": set,
    **{PYTHON_PREFIX + name: function for name, function in constants.FUNCTIONS.items()},
}
# The attributes of a tensor that run an operator.
PROPERTIES = {name: operator.attrgetter(name) for name in ("T", "H", "mT", "mH", "real", "imag")}
# Public members of Tensor, and functions beside the operators, that do something other than compute.
_NOT_OPERATORS = re.compile(
    r".*(file|storage|share_memory|hook|numpy|print|plan_cache|invariants|dlpack|buffer|_ptr|torch_function).*"
    r"|backward|apply_|map2?_|module_load|save|load"
)
_FILE_ARGUMENT = re.compile(r"file|path|dir|^name$", re.IGNORECASE)
# Each prefix that a name may have, with its canonical form. A longer one comes before its own beginning.
_PREFIXES = {
    "torch.nn.functional.": "nn.functional.",
    "nn.functional.": "nn.functional.",
    "F.": "nn.functional.",
    "torch.Tensor.": "Tensor.",
    "Tensor.": "Tensor.",
    "torch.": "torch.",
}


def all_rules() -> dict[str, Rule]:
    """Return the catalogue's rules and the user's, by name."""
    return RULES | USER_RULES


def rule_of(name: str) -> Rule | None:
    """Return the rule of exactly this name, or None. The user's takes precedence."""
    return USER_RULES.get(name) or RULES.get(name)


def related_rule(name: str) -> Rule | None:
    """Return the rule of this operator under any name: that of `log` for `aten.log.default` or `torch.log_`.

    The rule's arguments may differ from those that the name takes.
    """
    other = operator_of(name) if name.startswith("aten.") else _split_prefix(name)[1]
    return rule_of(name) or rule_of(other) or rule_of(other.removesuffix("_"))


def find(name: str) -> Function | None:
    """Return the function of this name, or None if a call cannot use it."""
    rule = rule_of(name)
    if rule is not None and rule.function is not None:
        return _find_builtin(rule.function) if isinstance(rule.function, str) else rule.function
    return _find_loaded(name) or _find_builtin(name) or constructors.find(name)


def resolve(name: str) -> Function:
    """Return the function of this name, or raise a `UsageError` that says what to write instead."""
    function = find(name)
    if function is None:
        raise _unknown_operator(name)
    return function


def _unknown_operator(name: str) -> UsageError:
    """Return the error for a name that `find` does not know, with the likeliest fix."""
    prefix, _, rest = name.partition(".")
    packet, _, last = name.rpartition(".")
    if prefix == "aten" and "." in rest and _dispatcher_operator(packet):
        overloads = getattr(torch.ops.aten, packet.removeprefix("aten.")).overloads()
        return unknown("overload", name, [f"{packet}.{overload}" for overload in overloads])
    if fix := constructors.fix_for(name):
        if name != name.lower() and find(name.lower()):
            fix += f", or the function {name.lower()}"
        return UsageError(f"a call cannot use {name}; {fix}")
    if prefix in MODULES and isinstance(getattr(MODULES[prefix], rest, None), type):
        return UsageError(f"{name} is a class, and no nn.Module; {IN_A_FILE}")
    if is_impure(last) and hasattr(torch, name.removeprefix("torch.")):
        return UsageError(f"a call cannot use {name}, which is no operator; {IN_A_FILE}")
    if rest and prefix not in ("aten", "torch", "Tensor", "nn", "F", "signal", "distributions", *NAMESPACES, *MODULES):
        fix = f"if it is yours, pass --load {prefix}.py"
        if hasattr(torch.Tensor, rest):
            fix += f"; if {prefix} is a tensor, --let '{prefix}=T([64, 64])'"
        return UsageError(f"unknown operator {name!r}; {fix}")
    return unknown("operator", name, _known_names(prefix))


def canonical(name: str) -> str:
    """Return the shortest name of the same function: `relu` for `F.relu`."""
    function = resolve(name)
    if rule_of(name):
        return name
    if name.startswith("torch.ops."):
        return name.removeprefix("torch.ops.")
    if function is constructors.find(name):
        return constructors.canonical(name)
    prefix, bare = _split_prefix(name)
    return bare if find(bare) is function else prefix + bare


def _split_prefix(name: str) -> tuple[str, str]:
    """Return the canonical prefix, which may be empty, and the rest: `F.relu` gives `nn.functional.` and `relu`."""
    for prefix, canonical_prefix in _PREFIXES.items():
        if name.startswith(prefix):
            return canonical_prefix, name.removeprefix(prefix)
    return "", name


def _find_loaded(name: str) -> Function | None:
    """Return a function, a module class or an autograd function's `apply` from a file of `--load`, or None."""
    prefix, _, attribute = name.rpartition(".")
    if attribute == "apply" and prefix.rpartition(".")[0] in MODULES:
        home, _, class_name = prefix.rpartition(".")
        kind = getattr(MODULES[home], class_name, None)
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
    if isinstance(function, type):
        return function if constructors.is_module_class(function) else None
    return function if callable(function) else None


def loaded_variable(name: str) -> Any:
    """Return a variable of a file of `--load`, such as `train.x`, or raise a `UsageError`."""
    prefix = name.rpartition(".")[0]
    if prefix not in MODULES:
        raise UsageError(f"unknown name {name!r}; if it is yours, pass --load {prefix}.py")
    variables = {
        f"{prefix}.{key}": value
        for key, value in vars(MODULES[prefix]).items()
        if not (key.startswith("_") or inspect.ismodule(value) or inspect.isroutine(value) or inspect.isclass(value))
    }
    if name not in variables:
        raise unknown("variable", name, variables)
    return variables[name]


def is_users(name: str) -> bool:
    """Return whether the name is one that the user has registered or loaded."""
    return name in USER_RULES or _find_loaded(name) is not None


def is_impure(name: str) -> bool:
    """Return whether a member of torch with this name does more than compute, such as using a file or a hook."""
    return _NOT_OPERATORS.fullmatch(name) is not None


def tensor_members() -> dict[str, Function]:
    """Return the methods and properties of `Tensor` that are operators, by name."""
    return _tables()["Tensor."]


@cache
def _torch_operators() -> frozenset[Function]:
    """Return every function that `_tables` holds."""
    return frozenset(function for table in _tables().values() for function in table.values())


def _find_builtin(name: str) -> Function | None:
    """Return torch's operator of this name, or one of the few functions of Python's that are allowed, or None."""
    if name in _PYTHON_FUNCTIONS:
        return _PYTHON_FUNCTIONS[name]
    if name in _ATTENTION_MODULES:
        module = f"torch.nn.attention.{_ATTENTION_MODULES[name]}"
        return getattr(importlib.import_module(module), name, None) if importlib.util.find_spec(module) else None
    prefix, bare = _split_prefix(name)
    tables = _tables()
    for table_prefix, table in tables.items():
        if prefix in ("", table_prefix) and bare in table:
            return table[bare]
    return _dispatcher_operator(name.removeprefix("torch.ops."))


@cache
def _tables() -> dict[str, dict[str, Function]]:
    """Return torch's operators by prefix and then by name. A bare name is looked up in the order of the prefixes."""
    native = {name for name in dir(torch_private.native_functions) if not name.startswith("__")}
    top = {name: vars(torch).get(name) for name in (*native, *torch.functional.__all__, *_PYTHON_OPERATORS)}
    for namespace in NAMESPACES:
        top |= {f"{namespace}.{name}": item for name, item in _public_functions(operator.attrgetter(namespace)(torch))}
    methods = {name: getattr(torch.Tensor, name) for name in dir(torch.Tensor) if not name.startswith("_")}
    methods = {name: item for name, item in methods.items() if callable(item)} | PROPERTIES
    tables: dict[str, dict[str, Any]] = {
        "nn.functional.": dict(_public_functions(torch.nn.functional)),
        "torch.": top,
        "Tensor.": methods,
    }
    return {
        place: {name: item for name, item in table.items() if item is not None and not is_impure(name)}
        for place, table in tables.items()
    }


def _public_functions(module: Any) -> Iterator[tuple[str, Function]]:
    """Yield a module's own public functions with their names, without the helpers that it imports."""
    for name, item in vars(module).items():
        home = getattr(item, "__module__", None) or ""
        is_own = home.startswith(module.__name__) or (inspect.isbuiltin(item) and home.startswith("torch"))
        if is_own and inspect.isroutine(item) and not name.startswith("_"):
            yield name, item


def _dispatcher_operator(name: str) -> Function | None:
    """Return `torch.ops.namespace.operator[.overload]` if it has a kernel and uses no file, or else None.

    Asking for a kernel leaves out TorchScript's own operators, such as `aten.save`.
    """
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
    """Yield the names to suggest for a misspelt one that starts with `prefix`."""
    if prefix in MODULES:
        yield from (name for member in vars(MODULES[prefix]) if _find_loaded(name := f"{prefix}.{member}"))
    elif prefix == "aten":
        names = torch_private.operator_names()
        yield from (name.partition(".")[0].replace("::", ".") for name in names if name.startswith("aten::"))
    else:
        yield from all_rules()
        yield from constructors.known()
        for place, table in _tables().items():
            yield from (place + name if place.startswith(f"{prefix}.") else name for name in table)
