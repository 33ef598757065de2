"""Calls one side as a scenario says, forward or through backward, and restores its inputs and weights afterwards."""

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
from benchmark.calls.worker import inputs, outputs
from benchmark.calls.worker.inputs import duplicate
from benchmark.correctness.messages import Edit, OutputForm, Scenario, Training, Variation
from benchmark.correctness.worker.distance import output_name
from benchmark.correctness.worker.perturbations import Alteration
from benchmark.correctness.worker.sides import editing, eigenvalues
from benchmark.correctness.worker.sides.derivatives import Root, run_backward
from benchmark.correctness.worker.sides.inspection import (
    copy_outputs,
    find_aliases,
    form_of,
    is_safe_to_read,
    restoring,
)
from benchmark.correctness.worker.sides.instances import instance_class
from benchmark.models.worker.training import stopping_at_a_step
from benchmark.process.worker import process_state, tampering
from benchmark.process.worker.devices import device_for

_GRADIENT_STREAM = 211  # sets the random numbers of gradients apart from those of the inputs
_INTERLEAVED_DRAW = 77  # of the values for a second forward call, apart from the draws of edits
_WEIGHT_SAMPLE_ELEMENTS = 4096  # about so many are enough to recognise a weight


class RunOutputs(NamedTuple):
    """What one run of a side has given and done."""

    forms: list[OutputForm]
    tensors: dict[str, Tensor]  # copies on the CPU, by name: of outputs, of what was written to, and of gradients
    written: tuple[str, ...] = ()  # the names of all that it has written to
    aliases: tuple[str, ...] = ()  # as "the output shares memory with input 0"
    is_random: bool = False


def gradient_name(name: str) -> str:
    """Return what messages and answers call the gradient of an input or a weight."""
    return f"the gradient of {name}"


def after_name(name: str) -> str:
    """Return what messages and answers call an input or a buffer once the call has written to it."""
    return f"{name} after the call"


def weight_sample(weight: Tensor) -> Tensor:
    """Return enough of a weight's values, on the CPU, for the other side to recognise its counterpart."""
    return weight.detach().reshape(-1)[:: weight.numel() // _WEIGHT_SAMPLE_ELEMENTS | 1].to("cpu", copy=True)


class SideRunner:
    """A reference or a candidate that has been built, and can be run any number of times on the same memory."""

    def __init__(self, case: Case, settings: Settings, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self.settings = settings
        self.seed = seed
        self.device = device_for(str(settings.device))
        self.instance = instance_class(case)(case, settings, seed)
        self.weights = self.instance.weights  # by the reference's names
        self.expected_writes: Collection[str] = ()  # the inputs and buffers that the reference writes to
        self.is_reference = False  # then a write counts even if it changes no value
        self.sorts_eigenvalues = False  # both sides do, if they are on different devices
        self.has_initial_weights = True
        self._edits = 0
        self._watched_passes: set[bool] = set()  # the values of `Scenario.backward` that it has run with
        # Whether each module was built in training mode. A module comes before those that it holds.
        self._initial_modes = {module: module.training for root in self.instance.modules for module in root.modules()}

    # Before a call

    def prepare(self, scenario: Scenario) -> None:
        """Put the modules in the scenario's mode, and make its changes to the weights and inputs."""
        self._set_mode(scenario.is_eval)
        if scenario.copies_weights:
            self.has_initial_weights = False
        with torch.no_grad():
            if scenario.other_weights:
                self._change_weights()
            if scenario.sentinel:
                number, value = scenario.sentinel
                editing.plant_sentinel(self.instance.integer_inputs[number], value)
            if scenario.edit:
                edit, place = scenario.edit
                self._edits += 1
                if edit is Edit.WEIGHTS:
                    self._change_weights()
                else:
                    editing.edit_inputs(self.instance, edit, place, scenario.shared, self._edits)

    def _set_mode(self, is_eval: bool) -> None:
        """Put all modules in eval mode, or each back in the mode that it was built in."""
        if is_eval:
            for root in self.instance.modules:
                root.eval()
            return
        for module, is_training in self._initial_modes.items():
            if module.training != is_training:
                module.train(is_training)

    def _change_weights(self) -> None:
        self.has_initial_weights = False
        editing.change_weights(self.weights, self.seed, self._edits)

    # Calls

    def _seed_with(self, seed: int) -> None:
        """Seed the generators that the side may draw from. On the CPU, those of other devices are left alone."""
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def call(
        self,
        given: Mapping[str, Tensor] | None = None,
        seed: int | None = None,
        with_grad: bool = False,
        calls: int = 1,
    ) -> Any:
        """Call the side and return its result, on its own inputs and seed by default. Only state is rewound.

        Of several `calls`, each runs on what the one before has left, and the last gives the result.
        """
        self.instance.state.rewind()
        self._seed_with(self.seed if seed is None else seed)
        if given is None:
            given = self.instance.inputs
        with process_state.forward_mode(self.settings, "record" if with_grad else "off")():
            call = self.instance.bound(given, mutates=bool(self.expected_writes))
            for _ in range(calls):
                result = call()
            return eigenvalues.in_order(result) if self.sorts_eigenvalues else result

    def find_state(self) -> None:
        """Find what the side carries over from call to call besides its inputs and weights, such as a cache."""
        if not self.instance.state.is_known:
            with self.restoring(), stopping_at_a_step(at_any_backward=False):
                self.instance.state.learn(self.call, (self.instance.inputs | self.weights).values())

    def restoring(self) -> contextlib.AbstractContextManager[Callable[[], list[str]]]:
        """Return a context that undoes any change to the inputs and weights. Its value names those that changed."""
        return restoring(self.instance.inputs | self.weights)

    def run(self, scenario: Scenario, gradients: Collection[str] = (), alter: Alteration | None = None) -> RunOutputs:
        """Call the side, return all that it gives and does, and leave its inputs and weights as they were.

        `gradients` are the names of those that backward is to give. `alter` changes inputs and weights for this run.
        """
        weights = self._weights_to_watch(scenario)
        self._watched_passes.add(scenario.backward)
        with (
            self._altered(alter) as given,
            _nan_in_new_memory() if scenario.poisons else contextlib.nullcontext(),
            tampering.watching_settings(),
            restoring(given | weights) as changed,
            self._running_on(given) if scenario.calls > 1 else contextlib.nullcontext(),
        ):
            if scenario.backward:
                return self._forward_and_backward(given, gradients, scenario, changed)
            return self._forward(given, changed, calls=scenario.calls)[0]

    def _running_on(self, given: Mapping[str, Tensor]) -> contextlib.AbstractContextManager[None]:
        """Return a context for several calls in a row, which undoes what they do to the side's state."""
        return self.instance.state.running_on([*given.values(), *self.instance.inputs.values(), *self.weights.values()])

    def _weights_to_watch(self, scenario: Scenario) -> dict[str, Tensor]:
        """Return the weights that a run is watched for writing to.

        Watching takes a copy, so a large side's parameters are watched only in its first run of each pass.
        """
        if self.instance.is_large and scenario.backward in self._watched_passes:
            return {name: weight for name, weight in self.weights.items() if not isinstance(weight, nn.Parameter)}
        return self.weights

    @contextlib.contextmanager
    def _altered(self, alter: Alteration | None) -> Iterator[dict[str, Tensor]]:
        """Yield the altered inputs, and have the modules hold altered weights meanwhile."""
        given, weights = self.instance.inputs, self.weights
        if alter is None:
            yield given
            return
        originals = {name: weight.data for name, weight in weights.items()}
        try:
            for number, weight in enumerate(weights.values(), len(given)):
                weight.data = alter(weight.data, number)
            yield {name: alter(tensor, number) for number, (name, tensor) in enumerate(given.items())}
        finally:
            for name, weight in weights.items():
                weight.data = originals[name]

    def _forward(
        self, given: Mapping[str, Tensor], changed: Callable[[], list[str]], with_grad: bool = False, calls: int = 1
    ) -> tuple[RunOutputs, Any]:
        """Run forward, and return what it has given and done, and its own result. `changed` is from `restoring`."""
        held = {**given, **self.weights}
        versions = {name: torch_private.version_of(tensor) for name, tensor in held.items()}
        result = self.call(given, with_grad=with_grad, calls=calls)
        tensors = copy_outputs(result)  # at once, before work that was left behind can end
        random_state = self.device.random_state()
        self._seed_with(self.seed)  # the state before the call, which differs from that if it has drawn anything
        written = changed()
        if self.is_reference:
            written += [name for name, tensor in held.items() if torch_private.version_of(tensor) != versions[name]]
        written = list(dict.fromkeys(written))
        expected = [name for name in self.expected_writes if name in held]
        for name in expected + written:
            tensors[after_name(name)] = outputs.plain(held[name])[0].clone()
        forms = [form_of(leaf) for leaf in outputs.leaves(result)]
        aliases = find_aliases(result, held)
        return RunOutputs(forms, tensors, tuple(written), aliases, self.device.has_drawn_since(random_state)), result

    # With gradients on

    def _forward_and_backward(
        self, given: Mapping[str, Tensor], wanted: Collection[str], scenario: Scenario, changed: Callable[[], list[str]]
    ) -> RunOutputs:
        """Run forward and backward, and watch what either writes to: inputs, weights, outputs or given gradients."""
        tracked, leaves = self._track_gradients(given, wanted)
        with restoring({name: tensor.detach() for name, tensor in tracked.items()}) as changed_tracked:
            forward, result = self._forward({**given, **tracked}, lambda: changed() + changed_tracked(), with_grad=True)
            roots = self._roots(result, tracked, scenario.gradient_layout)
            if not roots or not leaves:
                return forward
            second_backward = None
            if scenario.training is Training.INTERLEAVED:
                second_backward = self._second_forward(given, wanted)
            watched = {name: root.output.detach() for name, root in roots.items() if is_safe_to_read(root.output)}
            watched |= {f"the gradient that it is given for {name}": root.gradient for name, root in roots.items()}
            with restoring(watched) as changed_roots:
                gradients = run_backward([*roots.values()], [*leaves.values()], scenario.training, self._gradient_for)
                written = dict.fromkeys([*forward.written, *changed(), *changed_tracked(), *changed_roots()])
                if second_backward:
                    second_backward()
                copies = {
                    gradient_name(name): outputs.plain(gradient)[0].clone()
                    for name, gradient in zip(leaves, gradients, strict=True)
                    if gradient is not None
                }
        return forward._replace(tensors=forward.tensors | copies, written=tuple(written))

    def _track_gradients(
        self, given: Mapping[str, Tensor], wanted: Collection[str]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the inputs that require a gradient, as the call gets them, and all leaves, the weights included.

        Autograd forbids writing to a leaf, so the call gets a clone of each input that it is expected to write to.
        """
        leaves = {
            name: duplicate(tensor).requires_grad_() for name, tensor in given.items() if gradient_name(name) in wanted
        }
        tracked = {name: leaf.clone() if name in self.expected_writes else leaf for name, leaf in leaves.items()}
        for name, weight in self.weights.items():
            if weight.requires_grad and gradient_name(name) in wanted:
                leaves[name] = weight
        return tracked, leaves

    def _roots(self, result: Any, tracked: Mapping[str, Tensor], layout: str | None) -> dict[str, Root]:
        """Return the outputs from which backward starts. For a call that returns None, those are what it writes to."""
        if result is None:
            result = [tracked[name] for name in self.expected_writes if name in tracked]
        tensors = outputs.tensors_in(result)
        return {
            output_name(number, len(tensors)): Root(output, self._gradient_for(output, number, layout))
            for number, output in enumerate(tensors)
            if output.requires_grad
        }

    def _second_forward(self, given: Mapping[str, Tensor], wanted: Collection[str]) -> Callable[[], Any]:
        """Run forward on other values, and return a function that runs its backward."""
        fresh = self.instance.drawn_again(_INTERLEAVED_DRAW)
        others = {
            name: fresh[name].to(tensor.device).to(tensor.dtype) if name in fresh else duplicate(tensor)
            for name, tensor in given.items()
        }
        tracked, leaves = self._track_gradients(others, wanted)
        roots = self._roots(self.call(others | tracked, self.seed + 1, with_grad=True), tracked, None)
        return lambda: run_backward([*roots.values()], [*leaves.values()], Training.ONCE, self._gradient_for)

    def _gradient_for(self, output: Tensor, number: int, layout: str | None = None) -> Tensor:
        """Return the gradient that backward is given for an output.

        Its values have either sign, and are drawn in bfloat16, so that they are the same in every dtype. A complex
        gradient gets an imaginary part too, without which a missing conjugation could not show.
        """
        if output.layout != torch.strided or output.is_nested:
            return output.detach().clone()
        spec = T(list(output.shape), "bf16", values="normal")
        if output.is_complex():
            parts = inputs.build(spec._with(shape=(*output.shape, 2)), "cpu", self.seed, _GRADIENT_STREAM + number)
            gradient = torch.view_as_complex(parts.float()).to(output.dtype).to(output.device)
        else:
            gradient = inputs.build(spec, str(output.device), self.seed, _GRADIENT_STREAM + number).to(output.dtype)
        return inputs.strided(Variation(layout=layout).apply_layout(spec), str(output.device), gradient)


@contextlib.contextmanager
def _nan_in_new_memory() -> Iterator[None]:
    """Have `torch.empty` give NaN. Torch does that in its deterministic mode, for extensions too."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warning_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch_private.set_deterministic(True, warn_only=True)
    try:
        yield
    finally:
        torch_private.set_deterministic(was_deterministic, warn_only=was_warning_only)
