"""A whole model in a worker: its forward and backward passes as workloads."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmark.core.errors import Unsupported
from benchmark.core.messages import Agreement, Difference, Facts, Opened
from benchmark.core.model_cases import ModelCase
from benchmark.core.settings import Settings
from benchmark.core.trials import ProblemCase
from benchmark.core.vocabulary import Flag
from benchmark.torch_private import pytree
from benchmark.worker.calls import outputs
from benchmark.worker.calls.backward import roots_of
from benchmark.worker.calls.inputs import duplicate
from benchmark.worker.calls.mutation import Copies, Watch
from benchmark.worker.calls.program import Frame, calling
from benchmark.worker.checks import model_accuracy
from benchmark.worker.checks.distance import difference, worst
from benchmark.worker.graph import models
from benchmark.worker.graph.models import Model, model_of, weights_of
from benchmark.worker.subjects.base import Change, Subject


class ModelSubject(Subject[ModelCase]):
    """Both passes run in eval mode. Backward gives the weights' gradients, and accumulates nothing."""

    def __init__(self, case: ModelCase, settings: Settings, seed: int, facts: Facts | None = None) -> None:
        super().__init__(case, settings, seed, facts)
        self.model = self._load()
        self.turns = len(self.model.inputs)
        self.facts.runs_users_code = type(case) in (ModelCase, ProblemCase) and not case.name.startswith("hf:")

    @classmethod
    def identify(cls, case: ModelCase) -> ModelCase:
        models.check(case.name, case.turns)
        return case

    def _load(self) -> Model:
        return model_of(self.case, self.settings, self.seed)

    def open(self, direction: str) -> Opened | None:
        self._begin(direction)
        self._copies = None
        vars(self).pop("workload", None)
        discovery_us = self._discover() if self.facts.mutated is None else None
        if direction == "forward":
            self._open_forward()
        elif not self._open_backward():
            return None
        return self._opened(self._run_once(discovery_us))

    def _discover(self) -> float:
        """The very first call, eager. It shows what the model mutates and whether it is random."""
        tensors = [duplicate(tensor) for tensor in self.model.inputs[0]]
        watch, state, results = Watch(tensors), self.device.random_state(), []

        def call(*arguments: Any) -> None:
            results.append(self.model.module(*arguments))

        frame = self.model.bind(0, tensors)
        first_us = self._workload(call, calling(call, len(frame)), [frame], mode=self.no_grad).time(1)
        self.facts.mutated, self.facts.reshaped = watch.mutated(), watch.reshaped()
        self.facts.inputs = tuple(f"input {number}" for number in range(len(tensors)))
        self.facts.agreement = Agreement.SHAPE if self.device.has_drawn_since(state) else Agreement.VALUES
        if not outputs.is_finite(results):
            self.facts.flags.append(Flag.NOT_FINITE)
        self._note_tf32(lambda: self.model.module(*self.model.fresh_frame()))
        return first_us

    def _lower_model(self, training: bool) -> None:
        if self.settings.backend != "eager":
            examples = [self.model.fresh_frame(turn) for turn in range(self._turns_to_lower())]
            self._lower(self.model.module, examples, training=training)

    @property
    def _function(self) -> Callable[..., Any]:
        return self.lowering.lowered.function if self.lowering else self.model.module

    def _open_forward(self) -> None:
        model, recording = self.model, self.settings.grad_mode == "record"
        with self.grad_mode():
            self._lower_model(training=recording)

        def bind(turn: int, tensors: Sequence[Tensor]) -> Frame:
            return self._converted(model.bind(turn, tensors))

        mutated, renew = self.facts.mutated or (), self.facts.reshaped or recording
        self._copies = copies = Copies(model.inputs, mutated, bind, single=False, renew=renew)
        frames, restore = copies.frames, copies.restore if mutated else None
        loop = calling(self._function, len(frames[0]))
        self.workload = self._workload(self._function, loop, frames, mode=self.grad_mode, restore=restore)

    def _open_backward(self) -> bool:
        weights = tuple(weights_of(self.model.module))
        if not weights:
            return False

        def record(turn: int = 0) -> Frame:
            with self.recording():
                return *roots_of(self._function(*self.model.fresh_frame(turn)), self.seed), weights

        with self.recording():
            self._lower_model(training=True)
        with self._untimed():
            frames = [record(turn) for turn in range(self.turns)]
        if not frames[0][0] and self.lowering:
            raise Unsupported(f"{self.settings.backend} records no backward; use --pass forward")
        self.workload = self._backward(frames, record)
        return bool(frames[0][0])

    def _answers(self, function: Callable[..., Any], weights: Sequence[Tensor], frame: Frame) -> list[Tensor]:
        """The outputs of a call or, in backward, the gradients of `weights`."""
        self.model.rewind()
        if self.direction == "forward":
            with self.workload.mode():
                return [tensor.clone() for tensor in outputs.plain(function(*frame))]
        with self.recording():
            roots, gradients = roots_of(function(*frame), self.seed)
        return outputs.plain(torch.autograd.grad(roots, weights, gradients, materialize_grads=True))

    def _actual(self, turn: int) -> list[Tensor]:
        with self._untimed():
            frame = self._converted(self.model.fresh_frame(turn))
            return self._answers(self._function, weights_of(self.model.module), frame)

    def outputs(self) -> list[Tensor]:
        """Of backward, the norm of each weight's gradient: single elements jump when rounding flips a ReLU."""
        found = self._actual(0)
        if self.direction == "forward":
            return found
        return [torch.stack([gradient.abs().double().norm() for gradient in found]).to(found[0].real.dtype)]

    def changes(self, variant: int, fixed: Sequence[int]) -> list[Change]:
        name, tensors = (
            ("input", self.model.inputs[0]) if self.direction == "forward" else ("gradient", self.workload.frames[0][1])
        )
        return [
            one for n, tensor in enumerate(tensors) for one in Change.nudges(f"{name} {n}", tensor, self.seed, variant)
        ]

    def error(self) -> Difference:
        """For the first and the last call of a rotation."""
        return worst([self._error_in(turn) for turn in sorted({0, self.turns - 1})])

    def _error_in(self, turn: int) -> Difference:
        eager = self._answers(self.model.module, weights_of(self.model.module), self.model.fresh_frame(turn))
        actual = self._actual(turn) if self.lowering else eager
        form = difference(actual, eager, Agreement.SHAPE)
        if form.problem or self.facts.agreement == Agreement.SHAPE:
            return form
        precise = self._in_float64(turn, eager)
        if precise is None:
            self.note(Flag.NO_FLOAT64)
        return model_accuracy.error(actual, eager, precise, are_gradients=self.direction == "backward")

    def _in_float64(self, turn: int, eager: list[Tensor]) -> list[Tensor] | None:
        """None for a model that fixes dtypes of its own, or that does not fit."""
        try:
            self.model.rewind()
            module, frame = copy.deepcopy(self.model.module).double(), self.model.fresh_frame(turn)
            frame = pytree.tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, frame)
            found = self._answers(module, weights_of(module), frame)
        except Exception:
            return None
        return found if [tensor.shape for tensor in found] == [tensor.shape for tensor in eager] else None
