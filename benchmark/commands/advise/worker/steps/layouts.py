"""Changes of how a model's weights lie in memory during training: channels_last, aligned, or transposed.

Each is checked on a copy of the model, which must give the same outputs and gradients on the step's own batch.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmark.base.vocabulary import SuggestionKind
from benchmark.base.worker.torch_private import map_tensors_of_module, tree_tensors
from benchmark.calls.worker import outputs
from benchmark.calls.worker.backward import roots_of
from benchmark.commands.advise.messages import Idea, StepProposal
from benchmark.commands.advise.worker.steps.change import Change
from benchmark.commands.advise.worker.steps.linear_weights import RECIPES
from benchmark.commands.advise.worker.steps.observing import ModelCall, Observation
from benchmark.correctness.worker.distance import worst
from benchmark.correctness.worker.expected import Expected
from benchmark.correctness.worker.perturbations import Alteration, altered_tensors
from benchmark.process.messages import Difference

_BEFORE_TRAINING = "put it before the first step"
_NEEDS_RESHAPE = "code that calls view() on the model's images or convolution weights then needs reshape()"


def changes(seen: Observation) -> Iterator[Change]:
    """Yield the layouts that could matter to each model of the step."""
    for number, call in enumerate(seen.models.values()):
        original = f"the layout of {call.name}"
        convolutions = [layer for layer in call.module.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]
        if any(not layer.weight.is_contiguous(memory_format=torch.channels_last) for layer in convolutions):
            idea = Idea((SuggestionKind.MEMORY_FORMAT,), (_BEFORE_TRAINING, _NEEDS_RESHAPE))
            python = f"{call.name}.to(memory_format=torch.channels_last)"
            name = f"channels_last for model {number}"
            yield _Layout(StepProposal(name, name, idea, original, python), call, [*seen.optimizers], _channels_last)
        for recipe in RECIPES.values():
            if recipe.keeps_layers and recipe.suits(call.module):
                idea = Idea((recipe.kind,), (_BEFORE_TRAINING, *recipe.caveats))
                name = f"{recipe.name} weights for model {number}"
                proposal = StepProposal(name, f"weights {number}", idea, original, recipe.python([call.name]))
                yield _Layout(proposal, call, [*seen.optimizers], recipe.apply)


def _channels_last(model: nn.Module) -> None:
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class _Layout(Change):
    """Other memory for a model's weights, which their gradients and their optimizer's state follow."""

    def __init__(
        self,
        proposal: StepProposal,
        call: ModelCall,
        optimizers: Sequence[Optimizer],
        convert: Callable[[nn.Module], None],
    ) -> None:
        self.proposal = proposal
        self._call = call
        self._optimizers = optimizers
        self._convert = convert

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        model = self._call.module
        before = [tensor.data for tensor in (*model.parameters(), *model.buffers())]
        self._convert(model)
        self._follow_weights()
        pairs = zip((*model.parameters(), *model.buffers()), before, strict=True)
        moved = [(tensor, earlier) for tensor, earlier in pairs if not tensor.is_set_to(earlier)]
        try:
            yield
        finally:
            for tensor, earlier in moved:
                tensor.data = earlier.copy_(tensor.data)  # training has changed the values since
            self._follow_weights()

    def _follow_weights(self) -> None:
        """Give each weight's gradient and state its strides, as they would have had from the start."""
        for weight in self._call.module.parameters():
            for tensor in tree_tensors([weight.grad, [optimizer.state.get(weight) for optimizer in self._optimizers]]):
                if tensor.shape == weight.shape and tensor.layout == torch.strided:
                    _set_strides(tensor, weight.stride())

    def check(self) -> Difference:
        return compare_gradients(self._call, self._convert)


def _set_strides(tensor: Tensor, strides: Sequence[int]) -> None:
    """Move a tensor's values into memory with these strides. It stays the same object."""
    if tensor.stride() != tuple(strides):
        tensor.data = tensor.data.new_empty_strided(tensor.shape, strides).copy_(tensor.data)


def copy_without_dropout(model: nn.Module) -> nn.Module:
    """Return a copy of a model in which only the norms are still training. Dropout's mask depends on the layout."""
    copied = copy.deepcopy(model)
    for module in copied.modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0  # cuDNN has no backward pass in eval mode
        elif not hasattr(module, "running_mean"):
            module.training = False
    return copied


def compare_gradients(call: ModelCall, convert: Callable[[nn.Module], None]) -> Difference:
    """Return how a converted copy of the model differs from a plain one, in its outputs and its weights' gradients."""
    run = partial(_forward_and_backward, call)
    rounding = [str(call.autocast).removeprefix("torch.")] if call.autocast else []
    if call.device.type == "cuda" and torch.backends.cudnn.allow_tf32:
        rounding.append("float16")  # TF32 has as many digits
    with torch.compiler.set_stance("force_eager"):
        results, gradients = run(None)
        new_results, new_gradients = run(None, convert)
        return worst(
            [
                Expected(results, lambda alter: run(alter)[0], rounding=rounding).difference(new_results),
                Expected(gradients, lambda alter: run(alter)[1], rounding=rounding, are_gradients=True).difference(
                    new_gradients
                ),
            ]
        )


def _forward_and_backward(
    call: ModelCall, alter: Alteration | None, convert: Callable[[nn.Module], None] | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """Run a copy of the model on the call's inputs, and return its outputs and its weights' gradients."""
    model = copy_without_dropout(call.module)
    args, kwargs = altered_tensors(copy.deepcopy((call.args, call.kwargs)), alter)
    if alter:
        numbers = itertools.count(len(tree_tensors((args, kwargs))))
        map_tensors_of_module(model, lambda tensor: alter(tensor, next(numbers)))
    if convert:
        convert(model)
    torch.manual_seed(0)
    autocast = torch.autocast(call.device.type, call.autocast) if call.autocast else contextlib.nullcontext()
    with torch.enable_grad(), autocast:
        result = model(*args, **kwargs)
    roots, root_gradients = roots_of(result, seed=0)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients: Sequence[Tensor] = []
    if roots and weights:
        grad = inspect.unwrap(torch.autograd.grad)  # without the wrapper that would take it for a pass of the loop
        gradients = grad(roots, weights, root_gradients, materialize_grads=True)
    return outputs.plain(result), [gradient.to_dense() for gradient in gradients]
