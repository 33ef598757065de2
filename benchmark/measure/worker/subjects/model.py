"""A whole model in a worker: its forward and backward passes as workloads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmark.base.errors import Unsupported
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Agreement, Flag
from benchmark.calls.worker import outputs
from benchmark.calls.worker.backward import roots_of
from benchmark.calls.worker.inputs import duplicate
from benchmark.calls.worker.mutation import Copies, ListWatch, MutationWatch
from benchmark.calls.worker.program import Frame, calling
from benchmark.correctness.messages import ProblemCase
from benchmark.correctness.worker.distance import worst
from benchmark.correctness.worker.expected import Expected
from benchmark.correctness.worker.perturbations import Alteration, altered_copy, altered_tensors
from benchmark.measure.worker.subjects.base import Change, Subject
from benchmark.models.cases import ModelCase
from benchmark.models.worker import models
from benchmark.models.worker.models import LoadedModel, shared_model, trainable_weights
from benchmark.process.messages import CALLS_IN_A_ROW, CaseFacts, Difference, Opened


class ModelSubject(Subject[ModelCase]):
    """A whole model on its example inputs.

    Both passes run in eval mode. Backward gives the weights' gradients, and accumulates nothing.
    """

    def __init__(self, case: ModelCase, settings: Settings, seed: int, facts: CaseFacts | None = None) -> None:
        super().__init__(case, settings, seed, facts)
        self.model = self._load()
        self.rotation_calls = len(self.model.inputs)
        self.facts.runs_users_code = type(case) in (ModelCase, ProblemCase) and not case.name.startswith("hf:")

    @classmethod
    def identify(cls, case: ModelCase) -> ModelCase:
        models.check(case.name, case.turns)
        return case

    def _load(self) -> LoadedModel:
        """Return the case's model and inputs, on the settings' device and in their dtype."""
        return shared_model(self.case, self.settings, self.seed)

    def open(self, direction: str) -> Opened | None:
        self._begin(direction)
        self._copies = None
        vars(self).pop("workload", None)  # frees the last pass's frames
        discovery_us = self._discover() if self.facts.mutated is None else None
        if self.facts.has_state:
            self.model.state.learn(self._call_untimed, self.model.inputs[0])
        if direction == "forward":
            self._open_forward()
        elif not self._open_backward():
            return None
        return self._describe_opened(self._time_first_call(discovery_us))

    def _discover(self) -> float:
        """Make the very first call, eagerly, and record what it mutates and whether it is random. Return its time."""
        tensors = [duplicate(tensor) for tensor in self.model.inputs[0]]
        watch = MutationWatch(tensors)
        random_state = self.device.random_state()
        results = []

        def call(*arguments: Any) -> None:
            results.append(self.model.module(*arguments))

        frame = self.model.bind(0, tensors)
        lists = ListWatch(frame)
        with self.model.state.watching(self._call_untimed, self.model.inputs[0]):
            first_us = self._make_workload(call, calling(call, len(frame)), [frame], mode=self.no_grad).time(1)
        self._note_state(self.model.state)
        self.facts.mutated, self.facts.reshaped = watch.mutated(), watch.reshaped() or lists.changed()
        self.facts.inputs = tuple(f"input {number}" for number in range(len(tensors)))
        self.facts.is_random = self.device.has_drawn_since(random_state)
        self.facts.agreement = Agreement.SHAPE if self.facts.is_random else Agreement.VALUES
        if not outputs.is_finite(results):
            self.facts.flags.append(Flag.NOT_FINITE)
        self._note_tf32(self.model.call_on_copies)
        return first_us

    def _call_untimed(self) -> Any:
        """Make a call as the very first one was made, and return its result."""
        with self.no_grad():
            return self.model.call_on_copies()

    def _lower_model(self, training: bool) -> None:
        """Hand the model to the settings' backend, unless that is eager."""
        if self.settings.backend != "eager":
            self.model.state.rewind()
            examples = [self.model.fresh_frame(turn) for turn in range(self._turns_to_lower())]
            self._lower(self.model.module, examples, training=training)

    @property
    def _function(self) -> Callable[..., Any]:
        """What the open pass calls: the lowered model, or else the module itself."""
        return self.lowering.lowered.function if self.lowering else self.model.module

    def _open_forward(self) -> None:
        """Set `workload` to the forward pass."""
        model = self.model
        recording = self.settings.grad_mode == "record"
        with self.grad_mode():
            self._lower_model(training=recording)

        def bind(turn: int, tensors: Sequence[Tensor]) -> Frame:
            return self._for_backend(model.bind(turn, tensors))

        mutated = self.facts.mutated or ()
        renew = self.facts.reshaped or recording
        self._copies = copies = Copies(model.inputs, mutated, bind, single=False, renew=renew)
        frames = copies.frames
        restore = copies.restore if self.facts.changes_arguments else None
        loop = calling(self._function, len(frames[0]))
        self.workload = self._make_workload(self._function, loop, frames, mode=self.grad_mode, restore=restore)
        self.workload.rewind = model.state.rewinder

    def _open_backward(self) -> bool:
        """Set `workload` to the backward pass, and return whether the model has one."""
        weights = tuple(trainable_weights(self.model.module))
        if not weights:
            return False

        def record(turn: int = 0) -> Frame:
            self.model.state.rewind()
            with self.recording():
                return *roots_of(self._function(*self.model.fresh_frame(turn)), self.seed), weights

        with self.recording():
            self._lower_model(training=True)
        with self._untimed():
            frames = [record(turn) for turn in range(self.rotation_calls)]
        has_roots = bool(frames[0][0])  # outputs that depend on a weight
        if not has_roots and self.lowering:
            raise Unsupported(f"the backend {self.settings.backend} records no backward pass; use --pass forward")
        self.workload = self._backward_workload(frames, record)
        return has_roots

    def _results_of_pass(self, function: Callable[..., Any], weights: Sequence[Tensor], frame: Frame) -> list[Tensor]:
        """Run the open pass with this function, and return its outputs or, in backward, the gradients of `weights`."""
        self.model.rewind()
        if self.direction == "forward":
            with self.workload.mode():
                return [tensor.clone() for tensor in outputs.plain(function(*frame))]
        with self.recording():
            roots, gradients = roots_of(function(*frame), self.seed)
        return outputs.plain(torch.autograd.grad(roots, weights, gradients, materialize_grads=True))

    def _backend_outputs(self, turn: int) -> list[Tensor]:
        """Return the open pass's results for one turn, on the backend that is being timed."""
        with self._untimed():
            frame = self._for_backend(self.model.fresh_frame(turn))
            return self._results_of_pass(self._function, trainable_weights(self.model.module), frame)

    def outputs(self) -> list[Tensor]:
        return self._backend_outputs(0)

    @property
    def differentiated_weights(self) -> Sequence[Tensor]:
        return trainable_weights(self.model.module) if self.direction == "backward" else ()

    def later_outputs(self, alter: Alteration | None = None) -> list[Tensor]:
        model = self.model
        model.rewind()
        function = altered_copy([model.module], model.module, alter) if alter else self._function
        frame = altered_tensors(model.fresh_frame(), alter) if alter else self._for_backend(model.fresh_frame())
        with self._untimed(), model.state.running_on(model.inputs[0]), self.workload.mode():
            for _ in range(CALLS_IN_A_ROW):
                result = function(*frame)
            return [tensor.clone() for tensor in outputs.plain(result)]

    def outputs_like(self, other: Subject[Any]) -> list[Tensor]:
        return self._ordered_like(other, self.outputs())

    def eager_outputs(self, alter: Alteration | None, turn: int = 0) -> list[Tensor]:
        self.model.rewind()
        module = altered_copy([self.model.module], self.model.module, alter) if alter else self.model.module
        return self._results_of_pass(
            module, trainable_weights(module), altered_tensors(self.model.fresh_frame(turn), alter)
        )

    def changes(self, variant: int, fixed: Sequence[int]) -> list[Change]:
        is_forward = self.direction == "forward"
        kind = "input" if is_forward else "gradient"
        tensors = self.model.inputs[0] if is_forward else self.workload.frames[0][1]
        changes = []
        for number, tensor in enumerate(tensors):
            changes += Change.perturbations(f"{kind} {number}", tensor, self.seed, variant)
        return changes

    def error(self) -> Difference:
        """Return the worse error against float64 of the rotation's first and last call."""
        return worst([self._error_of_turn(turn) for turn in sorted({0, self.rotation_calls - 1})])

    def _error_of_turn(self, turn: int) -> Difference:
        """Return how far one turn's results lie from the model's in float64, and flag a model that has no float64."""
        facts = self.facts
        eager = self.eager_outputs(None, turn)
        again = partial(self.eager_outputs, turn=turn)
        are_gradients = self.direction == "backward"
        expected = Expected(eager, again, facts.agreement, [facts.rounding], are_gradients=are_gradients)
        difference, has_float64 = expected.error(self._backend_outputs(turn) if self.lowering else eager)
        if not has_float64:
            self.note(Flag.NO_FLOAT64)
        return difference
