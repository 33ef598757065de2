"""Calls one side as an exam asks, and gives its inputs and weights back afterwards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmark.base.settings import Settings
from benchmark.base.worker import torch_private
from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import T
from benchmark.calls.worker import inputs, outputs, values
from benchmark.calls.worker.borrowed import without_repeats
from benchmark.calls.worker.inputs import duplicate, memory_of
from benchmark.calls.worker.mutation import geometry_of
from benchmark.correctness.messages import Edit, OutputForm, Scenario, Training, Variation
from benchmark.correctness.worker.distance import output_name
from benchmark.correctness.worker.perturbations import Alteration
from benchmark.correctness.worker.sides import derivatives
from benchmark.correctness.worker.sides.instances import instance_of
from benchmark.models.cases import ModelCase
from benchmark.process.worker import process_state, tampering
from benchmark.process.worker.devices import device_for

_GRADIENT_STREAM, _WEIGHT_STREAM = 211, 503
_LATER_DRAW = 77
_SAMPLED = 4096
_SMALL_VARIANCE = 1e-4
_SPREAD = 0.618  # of the elements, from one edited place to the next


class RunOutputs(NamedTuple):
    forms: list[OutputForm]
    tensors: dict[str, Tensor]  # copies, on the CPU
    written: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    is_random: bool = False


def gradient_name(name: str) -> str:
    return f"the gradient of {name}"


def after_name(name: str) -> str:
    return f"{name} after the call"


def told_of(weight: Tensor, is_whole: bool) -> Any:
    """Return what another side needs to find its like: the shape, and all values or a sample of them."""
    values = weight.detach() if is_whole else weight.detach().reshape(-1)[:: weight.numel() // _SAMPLED | 1]
    return list(weight.shape), values.to("cpu", copy=not is_whole)


class SideRunner:
    def __init__(self, case: Case, settings: Settings, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self.case = case
        self.settings, self.seed, self.device = settings, seed, device_for(str(settings.device))
        self.instance = instance_of(case, settings, seed)
        self.weights = self.instance.weights  # by the reference's names
        self.writes: Collection[str] = ()  # as the reference does
        self.is_reference = False  # then a write counts even if it changes no value
        self._edits = 0
        self._watched_modes: set[bool] = set()  # forward or backward, once it has run
        self.is_as_built = True
        self._modes = {one: one.training for module in self.instance.modules for one in module.modules()}

    # Before a call

    def ready(self, scenario: Scenario) -> None:
        for module in self.instance.modules if scenario.is_eval else ():
            module.eval()
        for module, is_training in () if scenario.is_eval else self._modes.items():  # each before those that it holds
            if module.training != is_training:
                module.train(is_training)
        with torch.no_grad():
            self.is_as_built &= not scenario.copies_weights
            if scenario.other_weights:
                self._change_weights()
            if scenario.sentinel:
                tensor = _distinct(self.instance.integers[scenario.sentinel[0]])
                tensor[torch.arange(tensor.numel()).reshape(tensor.shape) % 3 == 1] = scenario.sentinel[1]
            if scenario.edit:
                self._edit(*scenario.edit, scenario.shared)

    def _change_weights(self) -> None:
        """Ones and zeros hide a scale or a bias that is never applied. A variance has to stay positive."""
        self.is_as_built = False
        for number, (name, weight) in enumerate(sorted(self.weights.items())):
            stream = _WEIGHT_STREAM + number + 97 * self._edits
            noise = values.noise(weight.numel(), self.seed, stream).to(weight).reshape(weight.shape)
            weight.copy_(weight * (0.5 + noise) if weight.any() else noise - 0.5)
            if self._edits and name.endswith("running_var"):  # an epsilon shows only beside a small one
                weight.view(-1)[::4] *= _SMALL_VARIANCE

    def _edit(self, edit: Edit, place: int, shared: Collection[str] | None) -> None:
        self._edits += 1
        if edit is Edit.WEIGHTS:
            self._change_weights()
            return
        others = self.instance.drawn_again(self._edits)
        names = sorted(
            name
            for name, tensor in self.instance.inputs.items()
            if name in others and tensor.layout == torch.strided and (shared is None or name in shared)
        )
        if edit in (Edit.ALL, Edit.ONE_INPUT):
            for name in names if edit is Edit.ALL else names[place : place + 1]:
                _distinct(self.instance.inputs[name]).copy_(_distinct(others[name]))
            return
        free = [name for name in names if name in self.instance.free and self.instance.inputs[name].dim()]
        if not free or not (tensor := _distinct(self.instance.inputs[name := free[place % len(free)]])).numel():
            return
        other, here, there = _distinct(others[name]), _index(tensor, place + 1), _index(tensor, place + 2)
        if edit is Edit.SWAP:
            tensor[here], tensor[there] = tensor[there].clone(), tensor[here].clone()
        else:  # to the end of the domain that is further away
            low, high = (other[here], other[there]) if other.is_complex() else (other.min(), other.max())
            ours = tensor[here].item()
            tensor[here] = low if abs(ours - low.item()) > abs(ours - high.item()) else high

    # Calls

    def _seed_with(self, seed: int) -> None:
        (torch.default_generator.manual_seed if self.device.type == "cpu" else torch.manual_seed)(seed)

    def call(self, given: Mapping[str, Tensor] | None = None, seed: int | None = None, recording: bool = False) -> Any:
        self._seed_with(self.seed if seed is None else seed)
        with process_state.forward_mode(self.settings, "record" if recording else "off")():
            return self.instance.call(self.instance.inputs if given is None else given, mutates=bool(self.writes))

    @contextlib.contextmanager
    def restoring(self, held: Mapping[str, Tensor] | None = None) -> Iterator[Callable[[], list[str]]]:
        """Gives a function that names what has been written to since."""
        held = self.instance.inputs | self.weights if held is None else held
        saved = {name: duplicate(tensor) for name, tensor in held.items() if tensor.layout == torch.strided}

        def written() -> list[str]:
            return [name for name, before in saved.items() if not _is_unchanged(held[name], before)]

        try:
            yield written
        finally:
            for name in written():
                with torch.no_grad():
                    if geometry_of(held[name]) == geometry_of(saved[name]):
                        memory_of(held[name]).copy_(memory_of(saved[name]))
                    else:
                        held[name].set_(saved[name])  # type: ignore[call-overload]

    def run(self, scenario: Scenario, gradients: Collection[str] = (), alter: Alteration | None = None) -> RunOutputs:
        """`alter` gives other inputs and weights for this call."""
        # Watching a weight takes a copy of it, so a whole model's parameters are watched in its first runs only.
        is_known = type(self.case) is ModelCase and scenario.backward in self._watched_modes
        weights = {name: one for name, one in self.weights.items() if not (is_known and isinstance(one, nn.Parameter))}
        self._watched_modes.add(scenario.backward)
        with (
            self._altered(alter) as given,
            _poisoned(scenario.poisons),
            tampering.watching_settings(),
            self.restoring(given | weights) as written,
        ):
            return (
                self._train(given, gradients, scenario, written)
                if scenario.backward
                else self._forward(given, written)[0]
            )

    def _forward(
        self, given: Mapping[str, Tensor], written: Callable[[], list[str]], recording: bool = False
    ) -> tuple[RunOutputs, Any]:
        held = {**given, **self.weights}
        versions = {name: torch_private.version_of(tensor) for name, tensor in held.items()}
        result = self.call(given, recording=recording)
        tensors = copies_of(result)  # at once, before work that was left behind can end
        state = self.device.random_state()
        self._seed_with(self.seed)
        touched = [name for name in self.writes if name in held]
        changed = dict.fromkeys(written())
        if self.is_reference:
            changed |= dict.fromkeys(n for n, one in held.items() if torch_private.version_of(one) != versions[n])
        for name in (*touched, *changed):
            tensors[after_name(name)] = outputs.plain(held[name])[0].clone()
        forms = [*map(_form_of, outputs.leaves(result))]
        return RunOutputs(
            forms, tensors, (*changed,), _aliases(result, held), self.device.has_drawn_since(state)
        ), result

    @contextlib.contextmanager
    def _altered(self, alter: Alteration | None) -> Iterator[dict[str, Tensor]]:
        given, weights = self.instance.inputs, self.weights
        if alter is None:
            yield given
            return
        own = {name: weight.data for name, weight in weights.items()}
        try:
            for number, weight in enumerate(weights.values(), len(given)):
                weight.data = alter(weight.data, number)
            yield {name: alter(tensor, number) for number, (name, tensor) in enumerate(given.items())}
        finally:
            for name, weight in weights.items():
                weight.data = own[name]

    # With gradients on

    def _train(
        self, given: Mapping[str, Tensor], wanted: Collection[str], scenario: Scenario, written: Callable[[], list[str]]
    ) -> RunOutputs:
        """Run forward and backward, and watch what either writes to: inputs, weights, outputs or given gradients."""
        tracked, leaves = self._tracked(given, wanted)
        with self.restoring({name: one.detach() for name, one in tracked.items()}) as rewritten:
            ran, result = self._forward({**given, **tracked}, lambda: written() + rewritten(), recording=True)
            roots = self._roots(result, tracked, scenario.gradient_layout)
            if not roots or not leaves:
                return ran
            later = self._later_call(given, wanted) if scenario.training is Training.INTERLEAVED else None
            watched = {name: root.detach() for name, (root, _) in roots.items() if _is_plain(root)}
            watched |= {f"the gradient that it is given for {name}": above for name, (_, above) in roots.items()}
            with self.restoring(watched) as overwritten:
                found = derivatives.of([*roots.values()], [*leaves.values()], scenario.training, self._gradient)
                changed = dict.fromkeys([*ran.written, *written(), *rewritten(), *overwritten()])
                if later:
                    later()
                pairs = [(name, one) for name, one in zip(leaves, found, strict=True) if one is not None]
                tensors = {gradient_name(name): outputs.plain(one)[0].clone() for name, one in pairs}
        return ran._replace(tensors=ran.tensors | tensors, written=(*changed,))

    def _tracked(
        self, given: Mapping[str, Tensor], wanted: Collection[str]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the inputs that require a gradient, as the call gets them, and all leaves."""
        leaves = {name: duplicate(one).requires_grad_() for name, one in given.items() if gradient_name(name) in wanted}
        tracked = {name: leaf.clone() if name in self.writes else leaf for name, leaf in leaves.items()}
        weights = {name: one for name, one in self.weights.items() if one.requires_grad}
        return tracked, leaves | {name: one for name, one in weights.items() if gradient_name(name) in wanted}

    def _roots(
        self, result: Any, tracked: Mapping[str, Tensor], layout: str | None
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each output from which backward starts, with its gradient."""
        found = outputs.tensors_in(
            [tracked[one] for one in self.writes if one in tracked] if result is None else result
        )
        return {
            output_name(number, len(found)): (one, self._gradient(one, number, layout))
            for number, one in enumerate(found)
            if one.requires_grad
        }

    def _later_call(self, given: Mapping[str, Tensor], wanted: Collection[str]) -> Callable[[], Any]:
        """Run forward on other values, and return what runs its backward."""
        drawn = self.instance.drawn_again(_LATER_DRAW)
        others = {
            name: drawn[name].to(one.device).to(one.dtype) if name in drawn else duplicate(one)
            for name, one in given.items()
        }
        tracked, leaves = self._tracked(others, wanted)
        roots = self._roots(self.call(others | tracked, self.seed + 1, recording=True), tracked, None)
        return lambda: derivatives.of([*roots.values()], [*leaves.values()], Training.ONCE, self._gradient)

    def _gradient(self, output: Tensor, number: int, layout: str | None = None) -> Tensor:
        """Of either sign, and exact in every dtype."""
        if output.layout != torch.strided or output.is_nested:
            return output.detach().clone()
        spec = T(list(output.shape), "bf16", values="normal")
        made = inputs.build(spec, str(output.device), self.seed, _GRADIENT_STREAM + number).to(output.dtype)
        return inputs.strided(Variation(layout=layout).stored(spec), str(output.device), made)


def _is_plain(leaf: Any) -> bool:
    """Reading a subclass would run its code, and with that the work that it has put off."""
    return not isinstance(leaf, Tensor) or type(leaf) in (Tensor, nn.Parameter)


def copies_of(result: Any) -> dict[str, Tensor]:
    leaves = outputs.leaves(result)
    found = ((number, outputs.plain(leaf)) for number, leaf in enumerate(leaves) if _is_plain(leaf))
    return {output_name(number, len(leaves)): plain[0].clone() for number, plain in found if plain}


def _form_of(leaf: Any) -> OutputForm:
    if not _is_plain(leaf):
        return OutputForm(type(leaf).__name__, "", [], "")
    if not isinstance(leaf, Tensor):
        arrays = outputs.plain(leaf) if hasattr(leaf, "shape") else []
        return (
            _form_of(arrays[0])._replace(type=type(leaf).__name__)
            if arrays
            else OutputForm(type(leaf).__name__, "", [], "")
        )
    shape = [] if leaf.is_nested else list(leaf.shape)
    return OutputForm("Tensor", str(leaf.dtype).removeprefix("torch."), shape, str(leaf.device))


def _aliases(result: Any, held: Mapping[str, Tensor]) -> tuple[str, ...]:
    leaves, found = outputs.leaves(result), []
    others = {name: tensor for name, tensor in held.items() if tensor.layout == torch.strided}
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and _is_plain(leaf) and leaf.layout == torch.strided and leaf.numel():
            name, storage = output_name(number, len(leaves)), leaf.untyped_storage().data_ptr()
            found += [
                f"{name} shares memory with {other}"
                for other, tensor in others.items()
                # Outputs may be parts of one allocation.
                if (
                    tensor.untyped_storage().data_ptr() == storage
                    if other in held
                    else tensor.data_ptr() == leaf.data_ptr()
                )
            ]
            others[name] = leaf
    return tuple(found)


def _is_unchanged(tensor: Tensor, before: Tensor) -> bool:
    """Bit for bit, and between its elements too."""
    if geometry_of(tensor) != geometry_of(before):
        return False
    return not before.numel() or torch.equal(memory_of(tensor).view(torch.uint8), memory_of(before).view(torch.uint8))


def _distinct(tensor: Tensor) -> Tensor:
    """Without the repetitions of an expanded one, which cannot be written to."""
    return tensor.detach()[without_repeats(tensor)]


def _index(tensor: Tensor, step: int) -> tuple[int, ...]:
    place, index = int(step * _SPREAD % 1 * tensor.numel()), []
    for size in reversed(tensor.shape):
        place, rest = divmod(place, size)
        index.append(rest)
    return tuple(reversed(index))


@contextlib.contextmanager
def _poisoned(is_wanted: bool) -> Iterator[None]:
    """In its deterministic mode, torch fills what `empty` gives with NaN, for extensions too."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    if is_wanted:
        torch_private.set_deterministic(True, warn_only=True)
    try:
        yield
    finally:
        if is_wanted:
            torch_private.set_deterministic(before[0], warn_only=before[1])
