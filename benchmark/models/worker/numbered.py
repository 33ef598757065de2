"""An exported graph with its nodes numbered, and what one real run shows of them.

A *step* is one operator together with the `getitem` nodes that unpack its results. Steps have the numbers that users
see. Schemas say only what may alias, and not all that is written to, so the graph is run once to observe both.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.multiprocessing.reductions import StorageWeakRef

from benchmark.base.dtypes import find_dtype
from benchmark.base.worker.torch_private import OpOverload, erase_cast_checks, pytree
from benchmark.calls.worker.mutation import MutationWatch
from benchmark.calls.worker.outputs import tensors_in
from benchmark.models.graph_summary import NodeSummary
from benchmark.process.worker.devices import device_for

ROOT = "opperf_model"  # the name under which the model is exported
Values = dict[fx.Node, Any]  # the value of each node that is alive at some point of a run


class SeenTensor(NamedTuple):
    """What the observed run showed of one tensor."""

    memory: object  # equal for tensors that share their storage
    text: str  # the dtype and shape, as in f32[8,64]
    stride: tuple[int, ...] | None  # None unless it is dense
    kind: str  # the dtype, shape, strides and device


class NumberedGraph:
    """An exported program as a list of steps, any stretch of which can be run eagerly."""

    def __init__(self, program: ExportedProgram) -> None:
        self.steps: list[list[fx.Node]] = []  # an operator, then the nodes that unpack its results
        self.number: dict[fx.Node, int] = {}  # of the step that each node belongs to
        self.given: Values = {}  # weights, subgraphs and the model's inputs
        self.weights: dict[fx.Node, InputKind] = {}
        self._read(program)
        self.last_use = {
            node: max(self.number.get(user, -1) for user in [node, *node.users]) for node in program.graph.nodes
        }
        self.seen: dict[fx.Node, SeenTensor] = {}  # of each tensor
        self.constants: Values = {}  # results that hold no tensor, such as a size
        self.writes: list[set[object]] = []  # the memory that each step changes
        self.random: set[int] = set()  # the steps that draw random numbers
        self.out_of_place: dict[int, Any] = {}  # for in-place steps, an operator that gives the very same tensor
        self._observe()
        self._written = set().union(*self.writes)
        # A weight that the model changes is state, which is passed and restored like an input.
        self.weights = {node: kind for node, kind in self.weights.items() if not self.is_written(node)}

    def _read(self, program: ExportedProgram) -> None:
        """Sort the program's nodes into steps and given values."""
        specs = iter(program.graph_signature.input_specs)
        examples = iter(pytree.tree_leaves(program.example_inputs))
        stored = {**program.state_dict, **program.constants}
        erase_cast_checks(program.graph)
        for node in program.graph.nodes:
            if node.op == "placeholder":
                spec = next(specs)
                value = next(examples) if spec.kind == InputKind.USER_INPUT else stored[str(spec.target)]
                self.given[node] = value.detach() if isinstance(value, Tensor) else value
                if spec.kind != InputKind.USER_INPUT:
                    self.weights[node] = spec.kind
            elif node.op == "get_attr":
                self.given[node] = operator.attrgetter(node.target)(program.graph_module)
                self.weights[node] = InputKind.CUSTOM_OBJ
            elif node.op == "output":
                self.number[node] = len(self.steps)
            elif node.target is operator.getitem and node.args[0] in self.number:
                self.number[node] = self.number[node.args[0]]
                self.steps[self.number[node]].append(node)
            else:
                self.number[node] = len(self.steps)
                self.steps.append([node])

    # Running

    def is_written(self, node: fx.Node) -> bool:
        """Return whether any step writes to the memory of this node's tensor."""
        return node in self.seen and self.seen[node].memory in self._written

    def start(self) -> Values:
        """Return the values that a run begins with. Those that the graph writes to are copies."""
        return self.constants | with_copies(self.given, filter(self.is_written, self.given))

    @torch.no_grad()
    def run(self, values: Values, numbers: Iterable[int]) -> Values:
        """Run these steps eagerly on `values`, free what nothing reads after them, and return `values`."""
        for number in numbers:
            for node in self.steps[number]:
                values[node] = _call(node, node.target, values)
            self._free(number, values)
        return values

    def _free(self, number: int, values: Values) -> None:
        """Drop the values whose last use was this step."""
        for node in self.steps[number]:
            for value in [node, *node.all_input_nodes]:
                if self.last_use[value] <= number:
                    values.pop(value, None)

    @torch.no_grad()
    def _observe(self) -> None:
        """Run the graph once, and record each tensor, and which steps write to memory or draw random numbers."""
        # Parameters are most of a model's memory, and inference leaves them alone, so they are spared the copy.
        fixed = {node for node, kind in self.weights.items() if kind == InputKind.PARAMETER}
        values = with_copies(self.given, self.given.keys() - fixed)
        for node, value in values.items():
            self._record_value(node, value)
        for number, step in enumerate(self.steps):
            tensors = [node for node in step[0].all_input_nodes if node in self.seen]
            twin = _out_of_place(step[0], values)
            device = device_for(next((str(values[node].device) for node in tensors if values[node].is_cuda), "cpu"))
            watch = MutationWatch([values[node] for node in tensors])
            state = device.random_state()
            for node in step:
                values[node] = _call(node, node.target, values)
                self._record_value(node, values[node])
            self.writes.append({self.seen[tensors[place]].memory for place in watch.mutated()})
            if device.has_drawn_since(state):
                self.random.add(number)
            if twin and step[0] in self.seen:
                twin_operator, twin_kind = twin
                if twin_kind == self.seen[step[0]].kind:
                    self.out_of_place[number] = twin_operator
            self._free(number, values)

    def _record_value(self, node: fx.Node, value: Any) -> None:
        """Record a node's value: a tensor by its description, and a result without tensors as a constant."""
        if isinstance(value, Tensor):
            is_dense = value.layout == torch.strided
            memory = StorageWeakRef(value.untyped_storage()) if is_dense else node
            self.seen[node] = SeenTensor(
                memory, _dtype_and_shape(value), value.stride() if is_dense else None, _tensor_kind(value)
            )
        elif node in self.number and not tensors_in(value):
            self.constants[node] = value

    # Describing

    def describe(self) -> list[NodeSummary]:
        """Return a summary of each step, for the parent."""
        places = {node: place for step in [list(self.given), *self.steps] for place, node in enumerate(step)}
        return [self._describe_step(step, places) for step in self.steps]

    def _describe_step(self, step: list[fx.Node], places: Mapping[fx.Node, int]) -> NodeSummary:
        """Summarize one step. `places` has each node's index within its own step, or among the given values."""
        reads: list[fx.Node] = []

        def form(node: fx.Node) -> str:
            """Return the text that stands for an argument in the step's form, and note a tensor in `reads`."""
            if node not in self.seen:
                held = self.given.get(node)
                return held.code if isinstance(held, fx.GraphModule) else repr(self.constants.get(node, node))
            reads.append(node)
            return f"{'weight' if node in self.weights else 'tensor'} {self.seen[node].kind}"

        call = step[0]
        arguments = repr(fx.map_arg((call.args, call.kwargs), form))
        results = [node for node in step if node in self.seen]
        origins = [self._origin(node) for node in reads]
        return NodeSummary(
            op=_operator_name(call.target),
            module=_module_path(call),
            inputs=", ".join(f"{origin} {self.seen[node].text}" for origin, node in zip(origins, reads, strict=True)),
            outputs=", ".join(self.seen[node].text for node in results),
            form=f"{call.target}{arguments}",
            reads=tuple((self.number.get(node, -1), places[node]) for node in reads),
            last_uses=tuple(self.last_use[node] for node in results),
        )

    def _origin(self, node: fx.Node) -> str:
        """Return where a tensor comes from: "%3" for step 3, "w" for a weight, or "in" for the model's input."""
        if node in self.number:
            return f"%{self.number[node]}"
        return "w" if node in self.weights else "in"


def with_copies(values: Mapping[fx.Node, Any], copied: Iterable[fx.Node]) -> Values:
    """Return the values, with copies in the place of the tensors of the nodes in `copied`.

    The copies keep their strides, and share memory with each other as the originals do.
    """
    nodes = [node for node in copied if isinstance(values[node], Tensor)]
    return {**values, **dict(zip(nodes, copy.deepcopy([values[node] for node in nodes]), strict=True))}


def _call(node: fx.Node, function: Any, values: Values) -> Any:
    """Call a function with the values of a node's arguments."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return function(*args, **kwargs)


def _out_of_place(node: fx.Node, values: Values) -> tuple[Any, str] | None:
    """Return the out-of-place form of an in-place node (`add` for `add_`) and the kind of its result, or None."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return None
    name, _, overload = node.target.__name__.partition(".")
    if not name.endswith("_") or name.endswith("__"):
        return None
    try:
        twin = getattr(getattr(torch.ops.aten, name[:-1]), overload)
        return twin, _tensor_kind(_call(node, twin, values))
    except (AttributeError, RuntimeError, TypeError):
        return None


def _dtype_and_shape(tensor: Tensor) -> str:
    dtype = find_dtype(tensor.dtype)
    return f"{dtype.short if dtype else tensor.dtype}[{','.join(map(str, tensor.shape))}]"


def _tensor_kind(tensor: Tensor) -> str:
    """Return a tensor's dtype, shape, strides and device as text."""
    layout = tensor.stride() if tensor.layout == torch.strided else tensor.layout
    return f"{_dtype_and_shape(tensor)} {layout} {tensor.device}"


def _operator_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target.overloadpacket).removeprefix("aten.")
    return str(getattr(target, "__name__", target))


def _module_path(node: fx.Node) -> str:
    """Return the path of the innermost submodule that calls a node, such as "layers.0.linear"."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return paths[-1].partition(".")[2] if paths else ""
