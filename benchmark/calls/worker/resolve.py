"""Fills in what a call leaves to the run and to its operators: dtypes, devices and ranges of values.

In a run of bfloat16, `log(T([4]))` becomes `log(T([4], bf16, values=(0.5, 4)))`. The range is the operator's *domain*,
which keeps its results finite and its indices valid.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from benchmark.base.dtypes import dtype_of
from benchmark.base.settings import Settings
from benchmark.calls.constants import SIZE_QUERIES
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
from benchmark.rules.domains import ANY, POSITIVE, WHOLE


def resolve(call: Call, settings: Settings) -> Call:
    """Return the call with a dtype and values for each input, and with the run's dtype and device for each factory."""
    specs = [filled(spec, domain, settings.dtype) for spec, domain in zip(tensors_of(call), domains(call), strict=True)]
    return rebuild(with_tensors(call, specs), lambda node: _with_run_settings(node, settings))


def filled(spec: T, domain: Values | None, run_dtype: str) -> T:
    """Return `spec` with the run's dtype and with `domain` as its values, where it names none of its own."""
    dtype = dtype_of(spec.dtype or run_dtype)
    default: Values = {"bool": (0, 2), "int": WHOLE, "uint": WHOLE}.get(dtype.kind, ANY)
    if dtype.short == "f8e8m0fnu":  # it has neither a sign nor a zero
        default = POSITIVE
    if dtype.kind == "bool" and isinstance(domain, tuple) and domain[0] <= 0:
        domain = None  # a range such as (-1, 1) would make every element false
    return spec._with(dtype=dtype.short, values=spec.values or domain or default)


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
    """Return, for each input, the values that the operators which consume it ask for, or None if none does."""
    by_input: list[Values | None] = []
    numbers: dict[str, int] = {}

    def visit(node: Any, domain: Values | None) -> None:
        """Note the domains of the inputs below `node`, of which `domain` is asked."""
        if isinstance(node, Named) and node.name in numbers:
            if isinstance(node.value, T):
                by_input[numbers[node.name]] = common_values(by_input[numbers[node.name]], domain)
        elif isinstance(node, T):
            by_input.append(domain)
        elif isinstance(node, Call):
            for let in node.lets:
                visit(let, None)
            asked = _argument_domains(node)
            # log(clone(x)) needs a positive x, and y / x.size(0) does not.
            inherited = domain if isinstance(domain, tuple) and node.op not in SIZE_QUERIES else None
            for key, value in node.arguments():
                visit(value, common_values(asked.get(key), inherited))
        else:
            if isinstance(node, Named):
                numbers[node.name] = len(by_input)
            for child in children(node):
                visit(child, domain)

    visit(call, None)
    return by_input


def _module_domains(module: Any, arguments: tuple[Any, ...]) -> Mapping[Any, Values]:
    """Return the domains of a module's arguments, by position or keyword. Position 0 is the module itself.

    Only torch's embeddings and losses have any: they take what their functions take.
    """
    while isinstance(module, Named) or (isinstance(module, Call) and module.form is CallForm.METHOD):
        module = module.value if isinstance(module, Named) else module.args[0]
    name = module.op.rpartition("nn.")[2] if isinstance(module, Call) else ""
    if name in ("Embedding", "EmbeddingBag"):
        rows = module.args[0] if module.args else module.kwargs.get("num_embeddings")
        return {1: (0, rows)} if isinstance(rows, int) and rows > 0 else {}
    if not name.endswith("Loss"):
        return {}
    folded = name.lower().replace("bce", "binarycrossentropy")
    for function in operators.all_rules():
        if function.replace("_", "") in (folded, folded.removesuffix("loss")):
            by_argument = _argument_domains(Call(function, arguments, {}))
            return {key + 1 if isinstance(key, int) else key: domain for key, domain in by_argument.items()}
    return {}


def _argument_domains(call: Call) -> Mapping[Any, Values]:
    """Return the domains that a call's own operator asks of its arguments, by position or keyword."""
    if call.form is CallForm.APPLICATION:
        return _module_domains(call.args[0], call.args[1:])
    rule = operators.related_rule(call.op) if call.form is not CallForm.ATTRIBUTE else None
    domain = rule.domain if rule else None
    if domain is None and not call.op.startswith("aten."):
        return {}
    unnamed = rebuild(call, lambda node: node.value if isinstance(node, Named) else node)
    has_arguments_of_rule = call.form is not CallForm.FUNCTION or call.op.startswith(("Tensor.", "nn."))
    by_argument: Mapping[Any, Values] = {}
    if isinstance(domain, tuple | str):
        assert rule is not None
        by_argument = {key: domain for key, _ in call.arguments() if key not in range(rule.domain_from)}
    elif rule and domain is not None and (rule.name == call.op or has_arguments_of_rule):
        try:
            by_argument = domain(unnamed) if callable(domain) else domain
        except (LookupError, AttributeError, TypeError):  # arguments that the rule does not foresee
            by_argument = {}
    return {**by_argument, **aten_domains(unnamed)} if call.op.startswith("aten.") else by_argument
