"""NumPy. The call is traced to ATen operators, and each is written as the NumPy expression with the same meaning."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from benchmark.backends.interface import (
    Arguments,
    Backend,
    Lowered,
    LoweringRequest,
    Source,
    as_array,
    no_options,
    per_shape,
    require_packages,
    require_plain,
)
from benchmark.backends.ndarray_spellings import SPELLINGS, USES_BLAS, Operand, array_type
from benchmark.base.errors import Unsupported, one_line
from benchmark.base.worker.torch_private import OpOverload, named_arguments, pytree, schema_of, tree_tensors

_NAME = "numpy"
_LONGEST_NESTED = 400  # characters, which keeps far below the depth that Python can parse


def backend(options: Mapping[str, Any]) -> Backend:
    no_options(_NAME, options)

    def lower(request: LoweringRequest) -> Lowered:
        require_packages(_NAME, "numpy")
        require_plain(_NAME, request)
        if request.device != "cpu":
            raise Unsupported("NumPy runs only on the CPU; use --ctx cpu")
        return per_shape(request, _lower)

    return lower


def _arrays(arguments: Arguments) -> Arguments:
    return tuple(as_array(_NAME, tensor) for tensor in tree_tensors(arguments))


def _lower(request: LoweringRequest) -> Lowered:
    import numpy

    _arrays(request.examples[0])
    # Indexing reads the same in NumPy, where it is one step and not a trace's one for each dimension.
    if (source := request.source) and source.expression == "a0[a1]" and source.parameters == ["a0"]:
        return Lowered(request.function, _arrays, source, options={"version": numpy.__version__})
    writer = _Writer(_trace(request.function, request.examples[0]))
    numpy.seterr(all="ignore")  # torch does not warn either
    if writer.uses_blas:
        require_packages("NumPy's linear algebra, to follow --threads,", "threadpoolctl")
        import threadpoolctl

        threadpoolctl.threadpool_limits(torch.get_num_threads(), user_api="blas")
    names = {"np": numpy, "inf": numpy.inf, "nan": numpy.nan, **writer.constants}
    body = "".join(f"    {line}\n" for line in writer.lines)
    exec(f"def function({', '.join(writer.parameters)}):\n{body}    return {writer.result}", scope := dict(names))
    source = None if writer.lines else Source(writer.result, writer.parameters, names)
    spelled = {} if source is None else {"expression": one_line(writer.result)}
    return Lowered(scope["function"], _arrays, source, options={"version": numpy.__version__, **spelled})


def _trace(function: Callable[..., Any], example: Arguments) -> fx.GraphModule:
    """Before dispatch, so that `matmul` and `linear` stay whole. Values do not enter the trace."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def on_tensors(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        return pytree.tree_leaves(function(*pytree.tree_map_only(torch.Tensor, lambda _: next(given), example)))

    try:
        return make_fx(on_tensors, pre_dispatch=True)(*(tensor.detach() for tensor in tree_tensors(example)))
    except RuntimeError as error:
        raise Unsupported(f"no NumPy form of an untraceable call ({one_line(error, 120)}); use eager") from None


class _Writer:
    """A graph as Python. The text holds only generated names, literals and the spellings of the table."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.parameters: list[str] = []
        self.constants: dict[str, Any] = {}
        self.uses_blas = self._mutates = False
        self._texts: dict[fx.Node, str] = {}
        steps: list[tuple[str, str]] = []
        for number, node in enumerate(module.graph.nodes):
            self._texts[node] = name = f"v{number}"
            if node.op == "placeholder":
                self.parameters.append(name)
            elif node.op == "get_attr":
                self.constants[name] = as_array(_NAME, operator.attrgetter(str(node.target))(module))
            elif node.op == "output":
                results = self._operand(node.args[0])
                self.result = str(results[0] if len(results) == 1 else results)
            else:
                steps.append((name, self._expression(node)))
        self.lines = self._statements(steps)

    def _statements(self, steps: list[tuple[str, str]]) -> list[str]:
        """Nests the last steps, as a person would, so that NumPy can reuse temporaries; frees the others early."""
        may_reorder = len(steps) == 1 or not self._mutates
        while steps and may_reorder and len(self.result) < _LONGEST_NESTED:
            name, expression = steps[-1]
            if len(re.findall(rf"\b{name}\b", self.result)) != 1:
                break
            steps.pop()
            inner = expression if self.result == name or " + " not in expression else f"({expression})"
            self.result = re.sub(rf"\b{name}\b", inner.replace("\\", "\\\\"), self.result)
        needed = set(re.findall(r"\bv\d+\b", self.result)) | {*self.parameters, *self.constants}
        lines: list[str] = []
        for name, expression in reversed(steps):
            last_uses = sorted({name, *re.findall(r"\bv\d+\b", expression)} - needed)
            needed.update(last_uses)
            lines.append(f"{name} = {expression}" + (f"; del {', '.join(last_uses)}" if last_uses else ""))
        return lines[::-1]

    def _operand(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return Operand(self._texts[value], value.meta.get("val"))
        return [self._operand(item) for item in value] if isinstance(value, list | tuple) else value

    def _expression(self, node: fx.Node) -> str:
        if node.target is operator.getitem:
            return f"{self._operand(node.args[0])}[{node.args[1]}]"
        schema = schema_of(node.target) if isinstance(node.target, OpOverload) else None
        name = schema.name.removeprefix("aten::") if schema else str(node.target)
        in_place = name not in SPELLINGS and name.endswith("_")
        spell = SPELLINGS.get(name[:-1] if in_place else name)
        if schema is None or spell is None or any(argument.is_out for argument in schema.arguments):
            raise Unsupported(f"NumPy has no counterpart of {name}; use another backend")
        given = named_arguments(node.target, node.args, node.kwargs)
        arguments = {a.name: self._operand(given.get(a.name, a.default_value)) for a in schema.arguments}
        result = node.meta.get("val")
        if isinstance(result, torch.Tensor):
            array_type(result.dtype)
        text = spell(arguments, result, in_place)
        if text is None:
            raise Unsupported(f"NumPy has no counterpart of {name} with these arguments; use another backend")
        self._mutates |= schema.is_mutable
        self.uses_blas |= bool(USES_BLAS.search(text))
        return text
