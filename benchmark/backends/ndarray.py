"""The `numpy` backend: traces a call to ATen operators, and writes each as the equivalent NumPy expression.

For example, `relu(x + y)` becomes `np.maximum(np.add(v0, v1), 0)`. The expressions are in `ndarray_expressions.py`.
"""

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
    lower_per_shape,
    require_dense_inference,
    require_no_options,
    require_packages,
)
from benchmark.backends.ndarray_expressions import TRANSLATORS, USES_BLAS, Operand, array_type
from benchmark.base.errors import Unsupported, one_line
from benchmark.base.worker.torch_private import OpOverload, named_arguments, pytree, schema_of, tree_tensors

_NAME = "numpy"
_LONGEST_NESTED = 400  # characters, which keeps far below the depth that Python can parse


def backend(options: Mapping[str, Any]) -> Backend:
    """Return the backend, which takes no options."""
    require_no_options(_NAME, options)

    def lower(request: LoweringRequest) -> Lowered:
        require_packages(_NAME, "numpy")
        require_dense_inference(_NAME, request)
        if request.device != "cpu":
            raise Unsupported("NumPy runs only on the CPU; use --ctx cpu")
        return lower_per_shape(request, _lower)

    return lower


def _arrays(arguments: Arguments) -> Arguments:
    """Return the tensors among the arguments as NumPy arrays that share their memory."""
    return tuple(as_array(_NAME, tensor) for tensor in tree_tensors(arguments))


def _lower(request: LoweringRequest) -> Lowered:
    """Generate the NumPy function for a request with one example."""
    import numpy

    _arrays(request.examples[0])  # refuses a dtype that NumPy lacks
    # Indexing reads the same in NumPy, where it is one step and not a trace's one for each dimension.
    if (source := request.source) and source.expression == "a0[a1]" and source.parameters == ["a0"]:
        return Lowered(request.function, _arrays, source, options={"version": numpy.__version__})
    code = _NumpyCode(_trace(request.function, request.examples[0]))
    numpy.seterr(all="ignore")  # torch does not warn either
    if code.uses_blas:
        require_packages("NumPy's linear algebra, to follow --threads,", "threadpoolctl")
        import threadpoolctl

        threadpoolctl.threadpool_limits(torch.get_num_threads(), user_api="blas")
    names = {"np": numpy, "inf": numpy.inf, "nan": numpy.nan, **code.constants}
    body = "".join(f"    {line}\n" for line in code.lines)
    scope = dict(names)
    exec(f"def function({', '.join(code.parameters)}):\n{body}    return {code.result}", scope)
    options = {"version": numpy.__version__}
    source = None
    if not code.lines:
        source = Source(code.result, code.parameters, names)
        options["expression"] = one_line(code.result)
    return Lowered(scope["function"], _arrays, source, options=options)


def _trace(function: Callable[..., Any], example: Arguments) -> fx.GraphModule:
    """Trace a function to a graph of ATen operators, in which the tensors' values play no part.

    It traces before dispatch, so that `matmul` and `linear` stay whole.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    def on_tensors(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        return pytree.tree_leaves(function(*pytree.tree_map_only(torch.Tensor, lambda _: next(given), example)))

    try:
        return make_fx(on_tensors, pre_dispatch=True)(*(tensor.detach() for tensor in tree_tensors(example)))
    except RuntimeError as error:
        raise Unsupported(f"the numpy backend cannot trace this call ({one_line(error, 120)}); use eager") from None


class _NumpyCode:
    """A traced graph as Python source: its `parameters`, its `lines` of statements, and the `result` expression.

    The text holds only generated names, literals and the expressions of `TRANSLATORS`.
    """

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
        """Nest the last steps into `result`, and return the others as statements that free each array early.

        A person would nest them too, and it lets NumPy reuse temporaries. `steps` are pairs of a name and an
        expression.
        """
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
        """Return an argument with each node in it replaced by an `Operand`."""
        if isinstance(value, fx.Node):
            return Operand(self._texts[value], value.meta.get("val"))
        return [self._operand(item) for item in value] if isinstance(value, list | tuple) else value

    def _expression(self, node: fx.Node) -> str:
        """Return the NumPy expression for one node. Raises `Unsupported` if there is none."""
        if node.target is operator.getitem:
            return f"{self._operand(node.args[0])}[{node.args[1]}]"
        schema = schema_of(node.target) if isinstance(node.target, OpOverload) else None
        name = schema.name.removeprefix("aten::") if schema else str(node.target)
        in_place = name not in TRANSLATORS and name.endswith("_")
        translate = TRANSLATORS.get(name[:-1] if in_place else name)
        if schema is None or translate is None or any(argument.is_out for argument in schema.arguments):
            raise Unsupported(f"NumPy has no counterpart of {name}; use another backend")
        given = named_arguments(node.target, node.args, node.kwargs)
        arguments = {
            argument.name: self._operand(given.get(argument.name, argument.default_value))
            for argument in schema.arguments
        }
        result = node.meta.get("val")
        if isinstance(result, torch.Tensor):
            array_type(result.dtype)
        text = translate(arguments, result, in_place)
        if text is None:
            raise Unsupported(f"NumPy has no counterpart of {name} with these arguments; use another backend")
        self._mutates |= schema.is_mutable
        self.uses_blas |= bool(USES_BLAS.search(text))
        return text
