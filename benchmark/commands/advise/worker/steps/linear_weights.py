"""Changes of the linear layers' weights for inference: aligned, transposed, packed, or in bfloat16 or int8.

A decode step reads every weight once and does little with it, so its time follows the weights' bytes and layout.
`recipes.py` has the code, and this module says where each recipe applies and what it costs.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmark.base.vocabulary import SuggestionKind
from benchmark.base.worker import torch_private
from benchmark.commands.advise.messages import Idea, StepProposal
from benchmark.commands.advise.worker.steps import recipes
from benchmark.commands.advise.worker.steps.change import Change
from benchmark.commands.advise.worker.steps.observing import Observation
from benchmark.correctness.worker.expected import Expected
from benchmark.correctness.worker.perturbations import Alteration
from benchmark.models.worker.models import has_unaligned_weights
from benchmark.process.messages import Difference

_LINEAR_CLASSES = ("Linear", "Conv1D")
_LEAST_LINEAR_SHARE = 0.3
_MOST_RELATIVE_ERROR = 0.5  # beyond this, the outputs have little to do with the model's
_INFERENCE_ONLY = "for inference only, and after the weights are loaded"
_NOT_CONTIGUOUS = "the weights are no longer contiguous, which safetensors needs in order to save them"
_NOT_SHARED = "after the weights are loaded; processes that mapped the same file no longer share their memory"
_NOT_SAVED = "the model cannot be saved"
_ONE_SCALE = "activations are rounded too, by one scale for a whole batch"
_DEPRECATED = "torch has deprecated its quantized tensors"


class Recipe(NamedTuple):
    """One way to store the weights."""

    name: str  # as `faster(weights=...)` takes it
    function: Callable[..., None]  # of recipes.py, which changes a model in place
    arguments: tuple[Any, ...]  # after the model: a class's name, or what replaces a linear layer
    suits: Callable[[nn.Module], bool]  # whether a model has weights that it changes, and none that it would break
    caveats: tuple[str, ...] = ()
    lowers_precision: bool = False

    @property
    def keeps_layers(self) -> bool:
        """Whether only the weights' places in memory change, so that the model can still be trained."""
        return self.function is not recipes.replace_linears

    @property
    def kind(self) -> SuggestionKind:
        return SuggestionKind.WEIGHT_DTYPE if self.lowers_precision else SuggestionKind.WEIGHT_LAYOUT

    def apply(self, model: nn.Module) -> None:
        """Change the model in place."""
        self.function(model, *self.arguments)

    def python(self, variables: Sequence[str]) -> str:
        """Return the code that does what `apply` does to the models in these variables."""
        definitions = [inspect.getsource(item) for item in (*self.arguments, self.function) if callable(item)]
        written = [argument.__name__ if callable(argument) else repr(argument) for argument in self.arguments]
        calls = [f"{self.function.__name__}({', '.join([variable, *written])})" for variable in variables]
        return "\n".join([*definitions, *calls])


def _can_transpose(class_name: str, model: nn.Module) -> bool:
    return _is_mostly_linear(model) and any(
        type(layer).__name__ == class_name and layer.weight.is_contiguous() for layer in _linear_layers(model)
    )


def _can_replace(model: nn.Module) -> bool:
    """Return whether the model's linear layers are worth replacing, and can be without losing a hook."""
    layers = _linear_layers(model)
    return _is_mostly_linear(model) and layers != [model] and not any(map(torch_private.has_forward_hooks, layers))


def _can_replace_cpu_float32(model: nn.Module) -> bool:
    return _can_replace(model) and all(
        layer.weight.is_cpu and layer.weight.dtype == torch.float32 for layer in _linear_layers(model)
    )


def _can_replace_wide(model: nn.Module) -> bool:
    return _can_replace(model) and all(layer.weight.itemsize > 2 for layer in _linear_layers(model))


def _transposing(name: str, class_name: str) -> Recipe:
    return Recipe(
        name, recipes.transpose_weights, (class_name,), partial(_can_transpose, class_name), (_NOT_CONTIGUOUS,)
    )


def _replacing(
    name: str, layer: Any, suits: Callable[[nn.Module], bool], *caveats: str, lowers_precision: bool = True
) -> Recipe:
    return Recipe(name, recipes.replace_linears, (layer,), suits, (_INFERENCE_ONLY, *caveats), lowers_precision)


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("aligned", recipes.align_weights, (), has_unaligned_weights, (_NOT_SHARED,)),
        _transposing("transposed", "Linear"),
        _transposing("transposed-conv1d", "Conv1D"),
        _replacing("packed", recipes.PackedLinear, _can_replace_cpu_float32, _NOT_SAVED, lowers_precision=False),
        _replacing("bfloat16", recipes.Bfloat16Linear, _can_replace_wide),
        _replacing("int8-weight-only", recipes.Int8WeightLinear, _can_replace),
        _replacing("int8", recipes.int8_linear, _can_replace_cpu_float32, _ONE_SCALE, _DEPRECATED),
        _replacing("int8-split", recipes.SplitInt8Linear, _can_replace_cpu_float32, _DEPRECATED),
    )
}


def _linear_layers(model: nn.Module) -> list[Any]:
    """Return the model's `nn.Linear`s, and GPT-2's `Conv1D`s."""
    return [layer for layer in model.modules() if type(layer) is nn.Linear or hasattr(layer, "nf")]


def _is_mostly_linear(model: nn.Module) -> bool:
    """Return whether linear layers hold much of a model's weights. An embedding is not counted: little is read."""
    embedded = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
    linear = {layer.weight for layer in _linear_layers(model) if type(layer).__name__ in _LINEAR_CLASSES}
    read = {*model.parameters()} - embedded | linear
    return sum(weight.numel() for weight in linear) > _LEAST_LINEAR_SHARE * sum(weight.numel() for weight in read)


def changes(seen: Observation, run: Callable[[], list[Tensor]]) -> Iterator[Change]:
    """Yield a change for each recipe that suits the step's models. `run` makes the step and returns its outputs."""
    for recipe in RECIPES.values():
        if calls := [call for call in seen.models.values() if recipe.suits(call.module)]:
            yield _Weights(recipe, [call.module for call in calls], [call.name for call in calls], run)


class _Contents(NamedTuple):
    """The layers and the weights that some models have at one moment."""

    layers: list[tuple[nn.Module, str, nn.Module]]  # each with its parent and its name there
    weights: list[tuple[Tensor, Tensor]]  # each parameter with its data

    @classmethod
    def of(cls, models: Sequence[nn.Module]) -> _Contents:
        parents = [parent for model in models for parent in model.modules()]
        layers = [(parent, name, layer) for parent in parents for name, layer in parent.named_children()]
        return cls(layers, [(weight, weight.data) for model in models for weight in model.parameters()])

    def put_back(self) -> None:
        """Give the models these layers and weights again."""
        for parent, name, layer in self.layers:
            setattr(parent, name, layer)
        for weight, data in self.weights:
            weight.data = data


class _Weights(Change):
    """One recipe, applied to the models of an inference step. The converted layers are kept, and swapped in."""

    def __init__(
        self, recipe: Recipe, models: list[nn.Module], names: list[str], run: Callable[[], list[Tensor]]
    ) -> None:
        self._recipe = recipe
        self._models = models
        self._run = run
        self._original = _Contents.of(models)
        idea = Idea((recipe.kind,), recipe.caveats, recipe.lowers_precision)
        self.proposal = StepProposal(recipe.name, "weights", idea, ", ".join(names), recipe.python(names))

    @cached_property
    def _converted(self) -> _Contents:
        for model in self._models:
            self._recipe.apply(model)
        return _Contents.of(self._models)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            self._converted.put_back()
            yield
        finally:
            self._original.put_back()

    def _run_altered(self, alter: Alteration | None) -> list[Tensor]:
        """Run the step with altered weights, which shows the judge what rounding can do to its outputs."""
        try:
            for number, (weight, data) in enumerate(self._original.weights):
                weight.data = alter(data, number) if alter else data
            return self._run()
        finally:
            self._original.put_back()

    def check(self) -> Difference:
        reference = self._run()
        with self.applied():
            actual = self._run()
        del self._converted  # or the survey would hold a copy of the weights for each recipe
        expected = Expected(reference, self._run_altered)
        if not self._recipe.lowers_precision:
            return expected.difference(actual)
        if problem := expected.form_problem(actual):
            return Difference(None, problem)
        pairs = [(old, new) for old, new in zip(reference, actual, strict=True) if old.is_floating_point()]
        pairs = [(old.cpu().double(), new.cpu().double()) for old, new in pairs if old.numel()]
        if not pairs:
            return Difference(None, "its error cannot be shown on integers; make the step return its logits too")
        errors = [torch.where(old == new, 0, new - old) for old, new in pairs]  # a mask's infinities are no error
        self.relative_error = max(_relative_error(error, old) for error, (old, _) in zip(errors, pairs, strict=True))
        max_error = max(float(error.abs().max()) for error in errors)
        if self.relative_error > _MOST_RELATIVE_ERROR:
            return Difference(max_error, f"its error is {self.relative_error:.0%} of the outputs' standard deviation")
        return Difference(max_error, None)


def _relative_error(errors: Tensor, reference: Tensor) -> float:
    """Return the root mean square of the errors over the reference's standard deviation, or infinity for NaN.

    Logits share a large offset that means nothing, so their own size would make any error look small.
    """
    finite = reference[reference.isfinite()]
    spread = finite.std(correction=0) or finite.abs().mean()
    return float((errors.square().mean().sqrt() / spread).nan_to_num(torch.inf)) if errors.any() else 0.0
