"""A call or a problem, built: its function, its inputs by name, and its modules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from benchmark import backends
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Agreement
from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import tensors_of, with_tensors
from benchmark.calls.worker import operators, set_up, values
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.correctness.messages import ProblemCase
from benchmark.correctness.worker.distance import is_inexact
from benchmark.correctness.worker.sides import problems
from benchmark.measure.worker.subjects.base import Lowering
from benchmark.models.cases import ModelCase
from benchmark.models.worker.models import LoadedModel, load_model
from benchmark.process.messages import CaseFacts
from benchmark.process.worker.loading import TENSORS

_lowered: dict[tuple[Any, ...], backends.Lowered] = {}  # trials that differ only in their values compile once


class Instance(ABC):
    inputs: dict[str, Tensor]
    modules: list[nn.Module]
    free: set[str]  # inputs whose elements do not depend on each other
    wants_gradient: set[str]  # inputs; for any other it is enough that a gradient is not wrong
    structured: set[str] = set()  # inputs that a candidate may assume something of, such as being triangular
    specs: list[T] = []
    consumed: list[str] = []
    agreement = Agreement.VALUES
    has_ties = False
    needs_backward = False  # for its weights

    @abstractmethod
    def call(self, inputs: Mapping[str, Tensor], mutates: bool = False) -> Any: ...

    @abstractmethod
    def drawn_again(self, draw: int) -> dict[str, Tensor]:
        """The inputs, with other values."""

    def spans(self) -> list[Values | None]:
        return []

    @property
    def integers(self) -> list[Tensor]:
        """The dense inputs that hold signed integers."""
        dense = [one for one in self.inputs.values() if one.layout == torch.strided and not one.is_quantized]
        return [one for one in dense if not is_inexact(one) and one.is_signed()]

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """Floating parameters and buffers."""
        found = {}
        for number, module in enumerate(self.modules):
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                if tensor.is_floating_point() and not nn.parameter.is_lazy(tensor):
                    found[f"{number}.{name}" if len(self.modules) > 1 else name] = tensor
        return found


def instance_of(case: Case, settings: Settings, seed: int) -> Instance:
    if isinstance(case, ProblemCase):
        return _Problem(case, settings, seed)
    if not isinstance(case, ModelCase):
        return _Call(case, settings, seed)
    module, arguments = load_model(case.name, case.turns[0], str(settings.device), settings.dtype, seed)
    return _Model(LoadedModel(module, [arguments]), settings)


class _Model(Instance):
    needs_backward = True

    def __init__(self, model: LoadedModel, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self.inputs, self.modules = self._named(model), [model.module]
        self.free, self.wants_gradient = set(), set()
        self._lowered: dict[bool, backends.Lowered] = {}  # by whether gradients are on

    @staticmethod
    def _named(model: LoadedModel) -> dict[str, Tensor]:
        return {f"input {number}": tensor for number, tensor in enumerate(model.inputs[0])}

    def call(self, inputs: Mapping[str, Tensor], mutates: bool = False) -> Any:
        model, settings, training = self._model, self._settings, torch.is_grad_enabled()
        frame = model.bind(0, [inputs[name] for name in self.inputs])
        if settings.backend == "eager":
            return model.module(*frame)
        if training not in self._lowered:
            request = backends.LoweringRequest(
                model.module, [model.fresh_frame()], str(settings.device), training, None, mutates
            )
            self._lowered[training] = Lowering(settings.backend, request).lowered
            model.rewind()
        return self._lowered[training].function(*self._lowered[training].prepare(frame))

    def drawn_again(self, draw: int) -> dict[str, Tensor]:
        dense = {name: one for name, one in self.inputs.items() if one.layout == torch.strided}
        return {name: values.shrunk(one, 0, draw) for name, one in dense.items() if one.is_floating_point()}


class _Problem(_Model):
    needs_backward = False

    def __init__(self, case: ProblemCase, settings: Settings, seed: int) -> None:
        self._made_by = case, settings, seed
        arguments, free = problems.arguments_of(case, settings, seed)
        super().__init__(LoadedModel(problems.module_of(case, settings, seed), [arguments]), settings)
        self.free = {name for name, tensor in self.inputs.items() if id(tensor) in free}
        self.structured = {name for name, one in self.inputs.items() if is_inexact(one) and name not in self.free}
        self.has_ties = case.variation.values == "ties"

    def drawn_again(self, draw: int) -> dict[str, Tensor]:
        return self._named(LoadedModel(nn.Module(), [problems.arguments_of(*self._made_by, draw)[0]]))


class _Call(Instance):
    needs_backward = True

    def __init__(self, case: Case, settings: Settings, seed: int) -> None:
        set_up.forget_modules()  # a trial may have changed their weights
        self._prepared = prepared = PreparedCall(case.calls, settings, seed, CaseFacts())
        self._settings, self.modules = settings, prepared.modules
        names = prepared.input_names()
        self._names = [name + "'" * names[:number].count(name) for number, name in enumerate(names)]
        self._numbers = {self._names[number]: number for number in prepared.timed_inputs()}
        self.inputs = {name: prepared.inputs[0][number] for name, number in self._numbers.items()}
        self.specs, specs = tensors_of(prepared.calls[0]), prepared.specs[0]
        self.consumed = [self._names[number] for number in prepared.consumed_inputs()]
        self.free = {
            name
            for name, number in self._numbers.items()
            if isinstance(kind := specs[number].values, tuple) or kind in ("normal", *TENSORS)
        }
        self.wants_gradient = {name for name, number in self._numbers.items() if specs[number].grad is not False}
        self.has_ties = any(spec.values == "ties" for spec in specs)
        marked = {rule.agreement for rule in map(operators.related_rule, prepared.names) if rule}
        self.agreement = next((one for one in (Agreement.SHAPE, Agreement.MAGNITUDES) if one in marked), self.agreement)

    def call(self, inputs: Mapping[str, Tensor], mutates: bool = False) -> Any:
        prepared = self._prepared
        tensors = [inputs.get(name, tensor) for name, tensor in zip(self._names, prepared.inputs[0], strict=True)]
        frame = prepared.bind(0, tensors)
        if self._settings.backend == "eager":
            return prepared.function(*frame)
        training = torch.is_grad_enabled()
        plain = [spec._with(values=None, scale=None, density=None) for spec in self.specs]
        holds_values = prepared.has_state or prepared.calls[0].lets
        key = with_tensors(prepared.calls[0], plain), self._settings, training, prepared if holds_values else None
        if key not in _lowered:
            example = prepared.bind(0, [tensor.clone() if mutates else tensor for tensor in tensors])
            source = None if prepared.has_setup else backends.Source(*prepared.program.source)
            request = backends.LoweringRequest(
                prepared.function, [example], str(self._settings.device), training, source, mutates
            )
            _lowered[key] = Lowering(self._settings.backend, request).lowered
        return _lowered[key].function(*_lowered[key].prepare(frame))

    def drawn_again(self, draw: int) -> dict[str, Tensor]:
        fixed, found = set(self._prepared.fixed_inputs()), {}
        for name, number in self._numbers.items():
            if number not in fixed:
                found[name] = self._prepared.drawn_again(0, number, draw)
            elif (tensor := self.inputs[name]).layout == torch.strided and tensor.is_floating_point():
                found[name] = values.shrunk(tensor, self._prepared.seed, draw)
        return found

    def spans(self) -> list[Values | None]:
        pairs = zip(self.specs, self._prepared.inputs[0], strict=False)
        return [_span(tensor) if spec.values in TENSORS else None for spec, tensor in pairs]


def _span(tensor: Tensor) -> Values | None:
    if tensor.layout != torch.strided or tensor.is_complex() or not (finite := tensor[tensor.isfinite()]).numel():
        return None
    low, high = float(finite.min()), float(finite.max()) + (not tensor.is_floating_point())
    low, high = (float(f"{end:.2g}") if tensor.is_floating_point() else end for end in (low, high))
    return (low, high) if low < high else (low, low + max(abs(low), 1))
