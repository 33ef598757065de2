"""Fills in what a call leaves to the run and to its operator: dtypes and values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from benchmark.base.dtypes import dtype_of
from benchmark.base.settings import Settings
from benchmark.calls.forms import CallForm
from benchmark.calls.tensor_spec import T, Values, common_values
from benchmark.calls.tree import (
    RUN_DTYPE,
    Call,
    Named,
    Symbol,
    children,
    is_integer_factory,
    rebuild,
    tensors_of,
    with_tensors,
)
from benchmark.calls.worker import operators
from benchmark.rules.aten_domains import aten_domains
from benchmark.rules.domains import ANY, WHOLE


def resolve(call: Call, settings: Settings) -> Call:
    specs = [filled(spec, domain, settings.dtype) for spec, domain in zip(tensors_of(call), domains(call), strict=True)]
    return rebuild(with_tensors(call, specs), lambda node: _with_run_settings(node, settings))


def filled(spec: T, domain: Values | None, run_dtype: str) -> T:
    dtype = dtype_of(spec.dtype or run_dtype)
    usual = {"bool": (0, 2), "int": WHOLE, "uint": WHOLE}.get(dtype.kind, ANY)
    if dtype.kind == "bool" and isinstance(domain, tuple) and domain[0] <= 0:
        domain = None
    return spec._with(dtype=dtype.short, values=spec.values or domain or usual)


def _with_run_settings(node: Any, settings: Settings) -> Any:
    """Give a factory the run's dtype and device, and put that dtype in the place of `get_default_dtype()`."""
    run_dtype = Symbol(dtype_of(settings.dtype).short)
    if isinstance(node, Symbol) and node == RUN_DTYPE:
        return run_dtype
    if not (isinstance(node, Call) and node.form is CallForm.FUNCTION):
        return node
    rule = operators.rule_of(node.op)
    if rule is None or not rule.fills:
        return node
    defaults: dict[str, Any] = {}
    if "dtype" in rule.fills and not is_integer_factory(node):
        defaults["dtype"] = run_dtype
    if "device" in rule.fills:
        defaults["device"] = settings.device
    return replace(node, kwargs={**defaults, **node.kwargs})


def domains(call: Call) -> list[Values | None]:
    """For each input, the values that the operators which consume it ask for, if any do."""
    found: list[Values | None] = []
    numbers: dict[str, int] = {}

    def visit(node: Any, domain: Values | None) -> None:
        if isinstance(node, Named) and node.name in numbers:
            if isinstance(node.value, T):
                found[numbers[node.name]] = common_values(found[numbers[node.name]], domain)
        elif isinstance(node, T):
            found.append(domain)
        elif isinstance(node, Call):
            for let in node.lets:
                visit(let, None)
            own = _by_argument(node)
            inherited = domain if isinstance(domain, tuple) else None  # log(clone(x)) needs a positive x
            for key, value in node.arguments():
                visit(value, common_values(own.get(key), inherited))
        else:
            if isinstance(node, Named):
                numbers[node.name] = len(found)
            for child in children(node):
                visit(child, domain)

    visit(call, None)
    return found


def _of_module(module: Any, arguments: tuple[Any, ...]) -> Mapping[Any, Values]:
    """torch's embeddings and losses take what their functions take. Positions count the module."""
    while isinstance(module, Named) or (isinstance(module, Call) and module.form is CallForm.METHOD):
        module = module.value if isinstance(module, Named) else module.args[0]
    name = module.op.rpartition("nn.")[2] if isinstance(module, Call) else ""
    if name in ("Embedding", "EmbeddingBag"):
        rows = module.args[0] if module.args else module.kwargs.get("num_embeddings")
        return {1: (0, rows)} if isinstance(rows, int) and rows > 0 else {}
    folded = name.lower().replace("bce", "binarycrossentropy")
    for function in operators.all_rules() if name.endswith("Loss") else ():
        if function.replace("_", "") in (folded, folded.removesuffix("loss")):
            found = _by_argument(Call(function, arguments, {}))
            return {key + 1 if isinstance(key, int) else key: domain for key, domain in found.items()}
    return {}


def _by_argument(call: Call) -> Mapping[Any, Values]:
    if call.form is CallForm.APPLICATION:
        return _of_module(call.args[0], call.args[1:])
    rule = operators.related_rule(call.op) if call.form is not CallForm.ATTRIBUTE else None
    domain = rule.domain if rule else None
    if domain is None and not call.op.startswith("aten."):
        return {}
    plain = rebuild(call, lambda node: node.value if isinstance(node, Named) else node)
    is_like_its_rule = call.form is not CallForm.FUNCTION or call.op.startswith(("Tensor.", "nn."))
    found: Mapping[Any, Values] = {}
    if isinstance(domain, tuple | str):
        found = {key: domain for key, _ in call.arguments()}
    elif rule and domain is not None and (rule.name == call.op or is_like_its_rule):
        try:
            found = domain(plain) if callable(domain) else domain
        except (LookupError, AttributeError, TypeError):  # arguments that the rule does not foresee
            found = {}
    return {**found, **aten_domains(plain)} if call.op.startswith("aten.") else found
