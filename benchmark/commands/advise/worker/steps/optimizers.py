"""Changes of how weights are updated: fused and foreach optimizers, foreach clipping, and sparse gradients.

Each is checked on a copy of the optimizer. From the same weights, state and gradients, it must reach the same weights
and state after a few steps.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmark.base.files import is_installed
from benchmark.base.vocabulary import SuggestionKind
from benchmark.base.worker import torch_private
from benchmark.commands.advise.messages import Idea, StepProposal
from benchmark.commands.advise.worker.steps import source
from benchmark.commands.advise.worker.steps.change import Change
from benchmark.commands.advise.worker.steps.layouts import compare_gradients
from benchmark.commands.advise.worker.steps.observing import ModelCall, Observation, OptimizerCall
from benchmark.commands.advise.worker.steps.source import Line, LineEdit
from benchmark.correctness.worker.distance import worst
from benchmark.correctness.worker.expected import Expected
from benchmark.correctness.worker.perturbations import Alteration, altered_tensors
from benchmark.models.worker.places import file_name
from benchmark.models.worker.training import wrapped
from benchmark.process.messages import Difference

_GRADIENT_FACTORS = (1.0, -0.5, 2.0)  # a check takes one step on each of these multiples of the real gradients
_CHECKPOINT_CAVEAT = "an optimizer that loads an older checkpoint takes that checkpoint's setting"
_SPARSE_CAVEAT = "the weight's .grad becomes a sparse tensor, which an optimizer with fused=True refuses"
_WRAPPED_AS_DENSE = (
    "it cannot be timed once DistributedDataParallel has wrapped the model. It may still pay: build the embedding with"
    " sparse=True, and compare the steps with opperf model"
)
_LEAST_TABLE_SHARE = 0.1  # of an optimizer's elements: a smaller embedding is not worth a sparse gradient


def changes(seen: Observation) -> Iterator[Change]:
    """Yield the changes that apply to the step's optimizers and to its clipping."""
    calls = [call for call in seen.optimizers.values() if _has_plain_implementation(call)]
    by_line: dict[LineEdit, list[OptimizerCall]] = defaultdict(list)  # one edit changes all that its line builds
    for call in calls:
        by_line[_constructor_edit(call, "fused", seen)].append(call)
    for number, (fused_edit, built) in enumerate(by_line.items()):
        group_name = f"optimizer {number}"
        first = built[0]
        if "fused" in first.optimizer.defaults:
            yield _Implementation(built, "fused", group_name, fused_edit)
        if "foreach" in first.optimizer.defaults and any(map(_may_loop, built)):
            yield _Implementation(built, "foreach", group_name, _constructor_edit(first, "foreach", seen))
        for call, model in itertools.product(built, seen.models.values()):
            if tables := _tables_for_sparse_gradients(model.module, call):
                yield _SparseGradients(model, call, tables, group_name)
    for line, (max_norm, norm_type) in seen.slow_clipping.items():
        gradients = [gradient for call in seen.optimizers.values() for gradient in call.gradients.values()]
        if gradients:
            yield _ForeachClipping(line, gradients, max_norm, norm_type)


def _has_plain_implementation(call: OptimizerCall) -> bool:
    """Return whether an optimizer is torch's own and not yet fused. Another class may do anything with its settings."""
    optimizer = call.optimizer
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    is_settled = any(group.get("fused") or group.get("differentiable") for group in optimizer.param_groups)
    return bool(call.gradients) and is_torchs and not is_settled


def _may_loop(call: OptimizerCall) -> bool:
    """Return whether an optimizer updates its weights one by one. Off the CPU, foreach is the default."""
    is_cpu = next(iter(call.gradients)).device.type == "cpu"
    groups = call.optimizer.param_groups
    return any(group.get("foreach") is False or (is_cpu and not group.get("foreach")) for group in groups)


# Fused and foreach


def _choose_implementation(optimizer: Optimizer, fused: Any, foreach: Any, group: dict[str, Any]) -> None:
    """Set one group's implementation, and move its step counts to where that implementation keeps them."""
    group.update({name: value for name, value in (("fused", fused), ("foreach", foreach)) if name in group})
    for weight in group["params"]:
        state = optimizer.state.get(weight, {})
        if isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].to(weight.device if fused or group.get("capturable") else "cpu")


@contextlib.contextmanager
def _implemented_as(optimizer: Optimizer, flag: str) -> Iterator[None]:
    """Make the optimizer run as if it had been built with `fused=True` or `foreach=True`."""
    earlier = [(group.get("fused"), group.get("foreach"), group) for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        _choose_implementation(optimizer, flag == "fused" or None, flag == "foreach" or None, group)
    try:
        yield
    finally:
        for settings in earlier:
            _choose_implementation(optimizer, *settings)


def _constructor_edit(call: OptimizerCall, flag: str, seen: Observation) -> LineEdit:
    """Return the edit of the line that builds the optimizer, or a general one if that line is in doubt."""
    class_name = type(call.optimizer).__name__
    model_files = [getattr(type(module).forward, "__code__", None) for module in seen.models]
    files = [Line(code.co_filename, 0, name) for code in model_files if code and (name := file_name(code.co_filename))]
    own_stack = [line for line in call.stack if not is_installed(Path(line.path))] or call.stack
    candidates = source.statements_calling(class_name, [*files, *own_stack])
    is_trainers = any(line.file == "transformers/trainer.py" for line in call.stack)
    if is_trainers and not candidates and (class_name, flag) == ("AdamW", "fused"):
        return _training_arguments_edit(own_stack)
    if len(candidates) > 1:
        candidates = [
            (line, statement)
            for line, statement in candidates
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == call.name
        ]
    other_flag = "foreach" if flag == "fused" else "fused"
    if len(candidates) == 1 and (edit := source.with_flag(*candidates[0], class_name, flag, other_flag)):
        return edit
    start = f"{call.name or 'optimizer'} = torch.optim.{class_name}(..."
    line = own_stack[0] if own_stack else source.line_of(None)
    if len(candidates) == 1:
        line = candidates[0][0]._replace(number=candidates[0][1].lineno)
    return LineEdit(f"{start})", f"{start}, {flag}=True)", line.place)


def _training_arguments_edit(stack: list[Line]) -> LineEdit:
    """Return the edit that makes transformers' `Trainer` build a fused AdamW."""
    name, optimizer = "TrainingArguments", "adamw_torch_fused"
    candidates = source.statements_calling(name, stack)
    if len(candidates) == 1 and (edit := source.with_flag(*candidates[0], name, "optim", value=optimizer)):
        return edit
    return LineEdit(f"{name}(...)", f"{name}(..., optim={optimizer!r})", stack[0].place)


class _Implementation(Change):
    """`fused=True` or `foreach=True` for the optimizers that one line builds."""

    def __init__(self, calls: list[OptimizerCall], flag: str, group: str, edit: LineEdit) -> None:
        self._calls = calls
        self._flag = flag
        idea = Idea((SuggestionKind.OPTIMIZER,), (_CHECKPOINT_CAVEAT,))
        self.proposal = StepProposal(f"{flag} {group}", group, idea, edit.original, edit.python, (edit.place,))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for call in self._calls:
                stack.enter_context(_implemented_as(call.optimizer, self._flag))
            yield

    def check(self) -> Difference:
        references = [partial(_steps_of_a_copy, call, _one_of_each_form(call)) for call in self._calls]
        return worst([Expected(run(None), run).difference(run(None, flag=self._flag)) for run in references])


def _one_of_each_form(call: OptimizerCall) -> set[Tensor]:
    """Return one weight of each shape, layout and dtype in each group. A model repeats its layers."""
    by_form = {
        (number, weight.shape, weight.stride(), weight.dtype, weight.device, call.gradients[weight].layout): weight
        for number, group in enumerate(call.optimizer.param_groups)
        for weight in group["params"]
        if weight in call.gradients
    }
    return set(by_form.values())


def _steps_of_a_copy(
    call: OptimizerCall, weights: set[Tensor], alter: Alteration | None, flag: str | None = None, sparse: bool = False
) -> list[Tensor]:
    """Take a few steps with a copy of the optimizer that has only these weights. Return those, and its state.

    `flag` chooses another implementation, and `sparse` passes each gradient as its rows that are not zero.
    """
    numbers = itertools.count()

    def copied(value: Any, is_exact: bool = False) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.detach().clone()
        return value if alter is None or is_exact else alter(value, next(numbers))

    original = call.optimizer
    groups: list[dict[str, Any]] = []
    state: dict[Tensor, Any] = defaultdict(dict)
    gradients = {}
    for group in original.param_groups:
        groups.append(group | {"params": []})
        for weight in group["params"]:
            if weight in weights:
                groups[-1]["params"].append(own := copied(weight))
                state[own] = {key: copied(value, key == "step") for key, value in original.state[weight].items()}
                gradient = call.gradients[weight]
                gradients[own] = copied(gradient if gradient.is_sparse else torch.empty_like(weight).copy_(gradient))
    optimizer = object.__new__(type(original))
    optimizer.__setstate__({"defaults": dict(original.defaults), "state": state, "param_groups": groups})
    step = inspect.unwrap(type(original).step)  # without the hooks, which would take it for a step of the loop
    with torch.no_grad(), _implemented_as(optimizer, flag) if flag else contextlib.nullcontext():
        for factor in _GRADIENT_FACTORS:
            for own, gradient in gradients.items():
                own.grad = (gradient * factor).to_sparse(1) if sparse else gradient * factor
            step(optimizer)
    return [*gradients, *torch_private.tree_tensors([state[own] for own in gradients])]


# Sparse gradients


def _tables_for_sparse_gradients(model: nn.Module, call: OptimizerCall) -> dict[str, Any]:
    """Return the large embeddings whose update stays the same with a sparse gradient, by their paths.

    That needs an optimizer which leaves a row alone while its gradient is zero: SGD without momentum, or Adagrad, and
    no weight decay. Adam's moments move every row in every step, so `SparseAdam` would be another algorithm.
    """
    if type(call.optimizer) not in (torch.optim.SGD, torch.optim.Adagrad):
        return {}
    suitable = {
        weight
        for group in call.optimizer.param_groups
        if not (group.get("momentum") or group["weight_decay"])
        for weight in group["params"]
        if weight in call.gradients and not call.gradients[weight].is_sparse
    }
    least_elements = _LEAST_TABLE_SHARE * sum(weight.numel() for weight in call.gradients)
    uses = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    tables = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module.weight in suitable
        and sum(weight is module.weight for weight in uses) == 1  # a tied weight gets a dense gradient anyway
    }
    return tables if sum(table.weight.numel() for table in tables.values()) >= least_elements else {}


class _SparseGradients(Change):
    """`sparse=True` for a model's embeddings."""

    def __init__(self, model: ModelCall, call: OptimizerCall, tables: dict[str, Any], group: str) -> None:
        self._model = model
        self._call = call
        self._tables = tables
        python = "\n".join(f"{_attribute(model.name, path)}.sparse = True" for path in tables)
        idea = Idea((SuggestionKind.SPARSE,), (_SPARSE_CAVEAT,))
        name = f"sparse gradients in {model.name}"
        self.proposal = StepProposal(name, group, idea, f"dense gradients in {model.name}", python)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        self._make_sparse(self._model.module)
        try:
            yield
        finally:
            self._make_sparse(self._model.module, is_sparse=False)

    def _make_sparse(self, model: nn.Module, is_sparse: bool = True) -> None:
        """Set the flag of the embeddings in the model or in a copy of it, and convert any gradient that they hold."""
        for path in self._tables:
            table: Any = model.get_submodule(path)
            table.sparse = is_sparse
            if (gradient := table.weight.grad) is not None:
                table.weight.grad = gradient.to_sparse(1) if is_sparse else gradient.to_dense()

    def check(self) -> Difference:
        if isinstance(self._model.module, nn.parallel.DistributedDataParallel):
            return Difference(None, _WRAPPED_AS_DENSE)
        reference = partial(_steps_of_a_copy, self._call, {table.weight for table in self._tables.values()})
        update = Expected(reference(None), reference).difference(reference(None, sparse=True))
        return worst([update, compare_gradients(self._model, self._make_sparse)])


def _attribute(variable: str, path: str) -> str:
    """Return the Python for a submodule, such as `model.tables[0]` for the path "tables.0"."""
    for part in path.split(".") if path else []:
        if part.isidentifier():
            variable += f".{part}"
        else:
            variable += f"[{part}]" if part.isdigit() else f"[{part!r}]"
    return variable


# Clipping


class _ForeachClipping(Change):
    """`foreach=True` in a call of `clip_grad_norm_` that has turned it off."""

    def __init__(self, line: Line, gradients: list[Tensor], max_norm: float, norm_type: float) -> None:
        self._gradients = gradients
        self._limit = max_norm, norm_type
        edits = [source.with_flag(line, node, "clip_grad_norm_", "foreach") for node in source.statements_at(line)]
        general = LineEdit("clip_grad_norm_(..., foreach=False)", "clip_grad_norm_(..., foreach=True)", line.place)
        edit = next((edit for edit in edits if edit), general)
        name = f"foreach clipping at {line.place.line}"
        idea = Idea((SuggestionKind.OPTIMIZER,))
        self.proposal = StepProposal(name, "clipping", idea, edit.original, edit.python, (edit.place,))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        def with_foreach(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return original(*args[:3], **(kwargs | {"foreach": True}))  # it is the fourth parameter of both

        with contextlib.ExitStack() as stack:
            for function in torch_private.CLIPPING_FUNCTIONS:
                stack.enter_context(wrapped(nn.utils.clip_grad, function, with_foreach))
            yield

    def check(self) -> Difference:
        def clipped(alter: Alteration | None, foreach: bool = False) -> list[Tensor]:
            gradients = [gradient * 2 for gradient in altered_tensors(self._gradients, alter)]  # they were clipped
            weights = [torch.empty_like(gradient) for gradient in gradients]
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
            return [nn.utils.clip_grad_norm_(weights, *self._limit, foreach=foreach), *gradients]

        return Expected(clipped(None), clipped).difference(clipped(None, foreach=True))
