"""A call, a model or a problem that has been built: its function, its inputs by name, and its modules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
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
from benchmark.calls.worker.outputs import tensors_in
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.calls.worker.state import CallState
from benchmark.correctness.messages import ProblemCase
from benchmark.correctness.worker.distance import is_inexact
from benchmark.correctness.worker.sides import eigenvalues, problems, undefined
from benchmark.measure.worker.subjects.base import Lowering
from benchmark.models.cases import ModelCase
from benchmark.models.worker.models import LoadedModel, load_model
from benchmark.process.messages import CaseFacts
from benchmark.process.worker.loading import TENSORS

_lowered_calls: dict[tuple[Any, ...], backends.Lowered] = {}  # so trials that differ only in values compile once


class Instance(ABC):
    """What a side's case has been built into, in one form for calls, models and problems."""

    inputs: dict[str, Tensor]
    modules: list[nn.Module]
    state: CallState
    free: set[str]  # inputs whose elements do not depend on each other, so that a single one may change
    wants_gradient: set[str]  # inputs whose gradient must be given; any other's need only be right if it is given
    structured: set[str] = set()  # inputs that a candidate may assume something of, such as being triangular
    specs: list[T] = []  # of a call's `T`s
    consumed: list[str] = []  # inputs that something else was made from
    unchecked_operators: set[str] = set()  # that it names, and that accept arguments without a right answer
    agreement = Agreement.VALUES  # in what two right answers must agree
    gives_eigenvalues = False  # of a general matrix, whose order is arbitrary
    has_ties = False  # an input was drawn to have many equal values
    takes_lists = False  # or dictionaries, of tensors
    needs_backward = True  # a candidate must give the gradients of its weights
    # It cannot be made smaller, so that building it, copying its weights or running it in float64 may take
    # seconds. Each of those is then done as rarely as possible.
    is_large = False

    @abstractmethod
    def __init__(self, case: Any, settings: Settings, seed: int) -> None: ...

    @abstractmethod
    def bound(self, inputs: Mapping[str, Tensor], mutates: bool = False) -> Callable[[], Any]:
        """Return its call on these inputs, on its backend. `mutates` tells the backend that it may write to them."""

    @abstractmethod
    def drawn_again(self, draw: int) -> dict[str, Tensor]:
        """Return other values for the inputs that can have any. Each `draw` gives different ones."""

    def value_ranges(self) -> list[Values | None]:
        """Return, for each of `specs` that stands for a real tensor, the range in which its values lie."""
        return []

    @property
    def integer_inputs(self) -> list[Tensor]:
        """The dense inputs that hold signed integers."""
        return [
            tensor
            for tensor in self.inputs.values()
            if tensor.layout == torch.strided and not (tensor.is_quantized or is_inexact(tensor)) and tensor.is_signed()
        ]

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The floating parameters and buffers. If there are several modules, a name starts with its module's number."""
        weights = {}
        for number, module in enumerate(self.modules):
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                if tensor.is_floating_point() and not nn.parameter.is_lazy(tensor):
                    weights[f"{number}.{name}" if len(self.modules) > 1 else name] = tensor
        return weights


def instance_class(case: Case) -> type[Instance]:
    """Return the class that builds this kind of case."""
    if isinstance(case, ProblemCase):
        return _Problem
    return _Model if isinstance(case, ModelCase) else _Call


def _named_inputs(model: LoadedModel) -> dict[str, Tensor]:
    return {f"input {number}": tensor for number, tensor in enumerate(model.inputs[0])}


def _has_lists(arguments: Iterable[Any]) -> bool:
    return any(isinstance(argument, list | dict) and tensors_in(argument) for argument in arguments)


class _Module(Instance):
    """One module with its arguments, which is what both a model and a problem come to."""

    def _hold(self, model: LoadedModel, settings: Settings) -> None:
        """Become the instance of a loaded module."""
        self._model = model
        self._settings = settings
        self._lowered: dict[bool, backends.Lowered] = {}  # by whether gradients are on
        self.inputs = _named_inputs(model)
        self.modules = [model.module]
        self.state = model.state
        self.takes_lists = _has_lists(model.bind(0, model.inputs[0]))
        self.free = set()
        self.wants_gradient = set()

    def bound(self, inputs: Mapping[str, Tensor], mutates: bool = False) -> Callable[[], Any]:
        model, settings = self._model, self._settings
        frame = model.bind(0, [inputs[name] for name in self.inputs])
        if settings.backend == "eager":
            return partial(model.module, *frame)
        with_grad = torch.is_grad_enabled()
        if with_grad not in self._lowered:
            request = backends.LoweringRequest(
                model.module, [model.fresh_frame()], str(settings.device), with_grad, None, mutates
            )
            self._lowered[with_grad] = Lowering(settings.backend, request).lowered
            model.rewind()
        lowered = self._lowered[with_grad]
        return partial(lowered.function, *lowered.prepare(frame))


class _Model(_Module):
    """A whole model, on its own inputs."""

    is_large = True

    def __init__(self, case: ModelCase, settings: Settings, seed: int) -> None:
        module, arguments = load_model(case.name, case.turns[0], str(settings.device), settings.dtype, seed)
        self._hold(LoadedModel(module, [arguments]), settings)

    def drawn_again(self, draw: int) -> dict[str, Tensor]:
        """Return the floating inputs, each element shrunk by up to half, since their domain is unknown."""
        return {
            name: values.shrunk(tensor, 0, draw)
            for name, tensor in self.inputs.items()
            if tensor.layout == torch.strided and tensor.is_floating_point()
        }


class _Problem(_Module):
    """A problem in KernelBench's form, or a solution of it."""

    needs_backward = False  # KernelBench asks only for forward

    def __init__(self, case: ProblemCase, settings: Settings, seed: int) -> None:
        self._case = case
        self._seed = seed
        arguments, free_ids = problems.build_arguments(case, settings, seed)
        self._hold(LoadedModel(problems.build_module(case, settings, seed), [arguments]), settings)
        self.free = {name for name, tensor in self.inputs.items() if id(tensor) in free_ids}
        self.structured = {name for name, tensor in self.inputs.items() if is_inexact(tensor) and name not in self.free}
        self.has_ties = case.variation.values == "ties"

    def drawn_again(self, draw: int) -> dict[str, Tensor]:
        """Return what the file's `get_inputs` gives under another seed."""
        arguments, _ = problems.build_arguments(self._case, self._settings, self._seed, draw)
        return _named_inputs(LoadedModel(nn.Module(), [arguments]))


class _Call(Instance):
    """A call of the call language."""

    def __init__(self, case: Case, settings: Settings, seed: int) -> None:
        set_up.forget_modules()  # a trial may have changed their weights
        prepared = PreparedCall(case.calls, settings, seed, CaseFacts())
        self._prepared = prepared
        self._settings = settings
        # Of all of the prepared call's tensors. A name that comes again gets a prime.
        names = prepared.input_names()
        self._names = [name + "'" * names[:number].count(name) for number, name in enumerate(names)]
        self._numbers = {self._names[number]: number for number in prepared.timed_inputs()}
        self.inputs = {name: prepared.inputs[0][number] for name, number in self._numbers.items()}
        self.modules = prepared.modules
        self.state = prepared.state
        self.takes_lists = _has_lists(prepared.program.frame(0, prepared.inputs[0]))
        self.specs = tensors_of(prepared.calls[0])
        self.consumed = [self._names[number] for number in prepared.consumed_inputs()]
        input_specs = {name: prepared.specs[0][number] for name, number in self._numbers.items()}
        self.free = {name for name, spec in input_specs.items() if _has_independent_elements(spec)}
        self.wants_gradient = {name for name, spec in input_specs.items() if spec.grad is not False}
        self.has_ties = any(spec.values == "ties" for spec in prepared.specs[0])
        self.unchecked_operators = undefined.unchecked_operators(prepared.names)
        only_rule = operators.related_rule(prepared.names[0]) if len(prepared.names) == 1 else None
        self.gives_eigenvalues = only_rule is not None and only_rule.name in eigenvalues.OPERATORS
        agreements = {rule.agreement for rule in map(operators.related_rule, prepared.names) if rule}
        if Agreement.SHAPE in agreements:
            self.agreement = Agreement.SHAPE
        elif Agreement.MAGNITUDES in agreements:
            self.agreement = Agreement.MAGNITUDES

    def bound(self, inputs: Mapping[str, Tensor], mutates: bool = False) -> Callable[[], Any]:
        prepared = self._prepared
        tensors = [inputs.get(name, tensor) for name, tensor in zip(self._names, prepared.inputs[0], strict=True)]
        frame = prepared.bind(0, tensors)
        if self._settings.backend == "eager":
            return partial(prepared.function, *frame)
        lowered = self._lower(tensors, mutates)
        return partial(lowered.function, *lowered.prepare(frame))

    def _lower(self, tensors: list[Tensor], mutates: bool) -> backends.Lowered:
        """Return the call on its backend. An earlier trial's lowering is used again if only the values differ."""
        prepared, settings = self._prepared, self._settings
        with_grad = torch.is_grad_enabled()
        without_values = [spec._with(values=None, scale=None, density=None) for spec in self.specs]
        holds_values = prepared.has_state or prepared.calls[0].lets  # which its lowering would hold too
        key = (with_tensors(prepared.calls[0], without_values), settings, with_grad, prepared if holds_values else None)
        if key not in _lowered_calls:
            example = prepared.bind(0, [tensor.clone() if mutates else tensor for tensor in tensors])
            source = None if prepared.has_setup else backends.Source(*prepared.program.source)
            request = backends.LoweringRequest(
                prepared.function, [example], str(settings.device), with_grad, source, mutates
            )
            _lowered_calls[key] = Lowering(settings.backend, request).lowered
        return _lowered_calls[key]

    def drawn_again(self, draw: int) -> dict[str, Tensor]:
        """Return new values from each input's domain. A floating one whose values are fixed is shrunk instead."""
        fixed = set(self._prepared.fixed_inputs())
        fresh = {}
        for name, number in self._numbers.items():
            tensor = self.inputs[name]
            if number not in fixed:
                fresh[name] = self._prepared.drawn_again(0, number, draw)
            elif tensor.layout == torch.strided and tensor.is_floating_point():
                fresh[name] = values.shrunk(tensor, self._prepared.seed, draw)
        return fresh

    def value_ranges(self) -> list[Values | None]:
        pairs = zip(self.specs, self._prepared.inputs[0], strict=False)
        return [_value_range(tensor) if spec.values in TENSORS else None for spec, tensor in pairs]


def _has_independent_elements(spec: T) -> bool:
    """Return whether an input is drawn from a range or a normal distribution, or is a real tensor of the user's."""
    return isinstance(spec.values, tuple) or spec.values in ("normal", *TENSORS)


def _value_range(tensor: Tensor) -> Values | None:
    """Return a range from which values like a real tensor's can be drawn, in the form of `T(values=...)`."""
    if tensor.layout != torch.strided or tensor.is_complex():
        return None
    if tensor.is_floating_point() and tensor.itemsize == 1:  # float8 has no min and max
        tensor = tensor.float()
    finite = tensor[tensor.isfinite()]
    if not finite.numel():
        return None
    low, high = float(finite.min()), float(finite.max())
    if tensor.is_floating_point():
        low, high = float(f"{low:.2g}"), float(f"{high:.2g}")  # short enough for a command
    else:
        high += 1  # a range leaves out its end
    return (low, high) if low < high else (low, low + max(abs(low), 1))
