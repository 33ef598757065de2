"""Turns OpPerf's `{parameter: value}` inputs into the arguments of a call, by reading the operator's signature.

In OpPerf's inputs a tuple is a tensor's shape, but only if the parameter takes a tensor:

    sum with {"data": (8, 8), "dim": (0, 1)}    becomes    sum(T([8, 8]), dim=(0, 1))
"""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from benchmark.base.errors import UsageError
from benchmark.calls.tensor_spec import T

# Parameters of unannotated functions whose tuples are sizes or axes.
_NOT_TENSORS = re.compile(
    r"(.*_)?(dims?|ax[ei]s|sizes?|shape|strides?|pad|padding|dilation|shifts|reps|repeats|factor|sections|ratio)|s|kernel"
)
# Pairs of a name that users write, and the name that a signature may have for it.
_SYNONYMS = (("input", "self"), ("x", "self"), ("A", "self"), ("A", "input"), ("axis", "dim"))
_MXNET_NAMES = {"data": 0, "lhs": 0, "rhs": 1}  # MXNet's names for parameters, and their positions


class _Parameter(NamedTuple):
    """One parameter of a Python signature or an ATen schema."""

    name: str
    kind: str  # "tensor", "tensors" (a list of them), "variadic" (*args) or "other"
    keyword_only: bool = False


def bind(function: Callable[..., Any] | None, name: str, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and keyword arguments for the first of an operator's signatures that the inputs fit.

    Without `function`, the operator is found by `name`. The keys `args`, `args0`, `args1`... are positional, as in
    OpPerf.
    """
    positional: list[Any] = []
    keywords = {}
    for key, value in given.items():
        if key == "args" and isinstance(value, list):
            positional += value
        elif re.fullmatch(r"args\d*", key):
            positional.append(value)
        else:
            keywords[key] = value
    signatures = list(_signatures(function or _find_operator(name), name))
    for parameters in signatures:
        bound = _bind_to_signature(parameters, list(positional), dict(keywords))
        if bound is not None:
            return bound
    if not signatures:
        args = [_shapes_to_tensors(value, "tensor") for value in positional]
        return args, {key: _shapes_to_tensors(value, _kind_from_name(key)) for key, value in keywords.items()}
    known = ", ".join(parameter.name for parameter in signatures[0])
    raise UsageError(f"{name} does not take the inputs {', '.join(given)}; its parameters are {known}")


def _bind_to_signature(parameters: list[_Parameter], positional: list[Any], keywords: dict[str, Any]) -> Any:
    """Return the positional and keyword arguments for one signature, or None if it lacks one of the keywords."""
    names = [parameter.name for parameter in parameters]
    aliases = {key: place for key, place in _MXNET_NAMES.items() if place < len(names)}
    aliases |= {key: names.index(other) for key, other in _SYNONYMS if other in names}
    keywords = {
        names[aliases[key]] if key not in names and key in aliases else key: item for key, item in keywords.items()
    }
    if not keywords.keys() <= set(names) and "**" not in names:
        return None
    leading = [parameter for parameter in parameters if not parameter.keyword_only]
    if leading and leading[0].kind == "tensors" and len(positional) > 1 and isinstance(positional[0], tuple | T):
        positional = [positional]
    for parameter in leading[len(positional) :]:  # by position where possible: many of torch's take no keywords
        if parameter.name not in keywords or parameter.kind == "other":
            break
        value = keywords.pop(parameter.name)
        positional += value if parameter.kind == "variadic" else [value]
    kinds = [parameter.kind for parameter in leading] or ["tensor"]
    kinds += [kinds[-1]] * len(positional)  # the last parameter takes any further arguments
    by_name = {parameter.name: parameter.kind for parameter in parameters}
    return (
        [_shapes_to_tensors(value, kind) for value, kind in zip(positional, kinds, strict=False)],
        {key: _shapes_to_tensors(value, by_name.get(key, _kind_from_name(key))) for key, value in keywords.items()},
    )


def _shapes_to_tensors(value: Any, kind: str) -> Any:
    """Return the value with each shape replaced by a `T`, if its parameter takes tensors."""
    if kind == "other" or not isinstance(value, tuple | list):
        return value
    if all(isinstance(item, int) for item in value):
        if isinstance(value, list):
            raise UsageError(f"{value} is a list where a tensor is expected; write a shape as a tuple or T(...)")
        return T(value)
    if kind != "tensors":
        raise UsageError(f"{value} is given where one tensor is expected; give one input for each shape")
    return [_shapes_to_tensors(item, "tensor") for item in value]


def _kind_from_name(name: str) -> str:
    """Guess the kind of a parameter that has no annotation."""
    if _NOT_TENSORS.fullmatch(name):
        return "other"
    return "tensors" if name in ("tensors", "arrays", "xs") else "tensor"


def _find_operator(name: str) -> Callable[..., Any] | None:
    from benchmark import nd_operations
    from benchmark.calls.worker import operators

    nd_operations._load_all()
    return operators.find(name)


def _signatures(function: Any, name: str) -> Iterator[list[_Parameter]]:
    """Yield the parameters of each of a function's ATen overloads, or else of its Python signature if it has one."""
    import torch

    from benchmark.base.worker import torch_private

    with contextlib.suppress(AttributeError, KeyError, TypeError):  # max_pool2d and its like hide behind a wrapper
        function = torch_private.boolean_dispatched[function]["if_false"]
    function = function.forward if isinstance(function, torch.nn.Module) else function
    if (schemas := torch_private.schemas_behind(function)) is not None:
        for schema in schemas:
            yield [
                _Parameter(item.name, _kind_from_annotation(str(item.type)), item.kwarg_only)
                for item in schema.arguments
            ]
        return
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return
    yield [_read_parameter(parameter) for parameter in parameters]


def _read_parameter(parameter: inspect.Parameter) -> _Parameter:
    """Describe a Python parameter. Its kind follows from its annotation, else its default, else its name."""
    if parameter.kind == parameter.VAR_KEYWORD:
        return _Parameter("**", "other", keyword_only=True)
    if parameter.kind == parameter.VAR_POSITIONAL:
        return _Parameter(parameter.name, "variadic")
    if parameter.annotation is not parameter.empty:
        kind = _kind_from_annotation(str(parameter.annotation))
    elif parameter.default is not parameter.empty and parameter.default is not None:
        kind = "other"
    else:
        kind = _kind_from_name(parameter.name)
    return _Parameter(parameter.name, kind, parameter.kind == parameter.KEYWORD_ONLY)


def _kind_from_annotation(annotation: str) -> str:
    """Return "tensor", "tensors" or "other" for the text of a parameter's type."""
    if "Tensor" not in annotation:
        return "other"
    return "tensors" if re.search(r"(list|tuple|sequence|iterable)\[", annotation, re.IGNORECASE) else "tensor"
