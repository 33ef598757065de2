"""`benchmark.register`, by which users add operators to the catalogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.calls.parser import parse_call
from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call
from benchmark.rules.default_params import tensors
from benchmark.rules.rule import Cases, Rule, args

# Kept apart from the catalogue, over which they take precedence, because these travel to the workers.
USER_RULES: dict[str, Rule] = {}


def register(
    name: str | Callable[..., Any],
    function: Callable[..., Any] | None = None,
    cases: Sequence[Any] | None = None,
    *,
    category: str = "custom",
    domain: Values | None = None,
    backward: bool = True,
) -> Any:
    """Add an operator to the catalogue, and return its function.

    Call it as `register("swish", function)` or `register(function)`, or use it as a decorator, bare or with a name.
    Each of `cases` is a call's text, a `T`, a tuple of positional arguments or a dictionary of keyword arguments.
    Without them the operator gets one tensor of the default shapes for each required parameter.
    """
    if not isinstance(name, str):
        function = name
        name = str(getattr(function, "__name__", ""))
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} cannot be an operator's name; use register('name', function)")
    if function is None:
        return lambda decorated: register(name, decorated, cases, category=category, domain=domain, backward=backward)
    if not callable(function):
        raise UsageError(f"register({name!r}, ...) needs a function as its second argument")
    if isinstance(cases, str | T):
        cases = [cases]
    calls = [_read_case(case) for case in cases or ()]
    default_cases = Cases(calls[:1], calls) if calls else tensors(_count_required_parameters(function))
    USER_RULES[name] = Rule(name, category, default_cases, function, domain, backward)
    return function


def _read_case(case: Any) -> Call:
    """Return one of `register`'s cases as a call. Only its arguments are used."""
    if isinstance(case, str):
        return parse_call(case)
    if isinstance(case, dict):
        return args(**case)
    return args(*case) if isinstance(case, tuple | list) else args(case)


def _count_required_parameters(function: Callable[..., Any]) -> int:
    """Return how many positional arguments the function needs: at least 1, and 1 if that is unknown."""
    import inspect

    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return 1
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    required = sum(parameter.default is parameter.empty and parameter.kind in positional for parameter in parameters)
    return max(required, 1)
