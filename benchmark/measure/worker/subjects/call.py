"""A call in a worker: its forward and backward passes as workloads.

The very first call is made eagerly and watched. It shows the *facts* of the case: which inputs it overwrites, and
whether it is random. Those go to the parent, so that later workers need not find them again.

Forward loops over prebuilt arguments, and restores the inputs that it overwrites outside the timing. Backward records
the graph of one forward call, and then runs only the autograd engine on it, again and again.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmark import backends
from benchmark.analysis.limits import Work
from benchmark.base.dtypes import dtype_of
from benchmark.base.errors import Unsupported
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Agreement, Flag
from benchmark.base.worker.torch_private import packet_of
from benchmark.calls.cases import Case
from benchmark.calls.tree import tensors_of
from benchmark.calls.worker import backward, forecast, input_sets, operators, outputs, selection
from benchmark.calls.worker.inputs import gradient_for, memory_of, torch_dtype
from benchmark.calls.worker.mutation import Copies, ListWatch, MutationWatch
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.calls.worker.program import Frame
from benchmark.correctness.worker import accuracy
from benchmark.correctness.worker.perturbations import Alteration
from benchmark.measure.worker.limits import work
from benchmark.measure.worker.subjects.base import Change, Lowering, Subject
from benchmark.measure.worker.timer import Workload
from benchmark.models.worker.training import stopping_at_a_step
from benchmark.process.messages import CALLS_IN_A_ROW, CaseFacts, Difference, Opened
from benchmark.process.worker.failures import is_clash, lacks_derivative
from benchmark.process.worker.loading import MODULES

_MOST_DRAWING_SECONDS = 0.3  # for further sets of values, whose set-up may be slow
_TORCHS_NAMESPACES = ("aten", "prims", "quantized")  # an operator in any other is the user's
# The variant from which further sets are drawn. The guard against cached answers draws lower ones, which must stay new.
_FIRST_VARIANT = 1000
_CHANGING_COPIES = 3  # of the inputs, to change their values: the new ones, the old ones, and the outputs of both


class CallSubject(Subject[Case]):
    """An operator, function or module on its inputs, or a rotation of several such calls."""

    def __init__(self, case: Case, settings: Settings, seed: int, facts: CaseFacts | None = None) -> None:
        super().__init__(case, settings, seed, facts)
        self.prepared = PreparedCall(case.calls, settings, seed, self.facts)
        if self.facts.mutated is None:  # otherwise an earlier worker has measured it
            forecast.require_time(case, self.prepared, settings)
        self.rotation_calls = len(case.calls)
        self.facts.resolved = self.prepared.resolved()
        self._backend_has_run = False
        self._sets = (1, 1)  # of values and of weights, that the open pass rotates through

    @classmethod
    def identify(cls, case: Case) -> Case:
        return selection.identify(case)

    def open(self, direction: str) -> Opened | None:
        self._begin(direction)
        self._backend_has_run = False
        self._sets = (1, 1)
        discovery_us = self._discover() if self.facts.mutated is None else None
        if self.facts.has_state:
            self.prepared.state.learn(self._call_untimed, self.prepared.inputs[0])
        first_us = self._open_forward(discovery_us) if direction == "forward" else self._open_backward()
        self.facts.resolved = self.prepared.resolved()
        self.facts.made_grads = self.prepared.made_inputs(self.facts.grads or ())
        return None if first_us is None else self._describe_opened(first_us)

    def _lower_call(self, examples: Sequence[Frame], training: bool) -> Lowering:
        """Hand the call to the settings' backend, with these frames as examples."""
        self._backend_has_run = True
        self.prepared.state.rewind()
        source = None if self.prepared.has_setup else backends.Source(*self.prepared.program.source)
        return self._lower(self.prepared.function, examples, training=training, source=source)

    def _call_and_time(self, function: Callable[..., Any], frame: Frame) -> tuple[Any, float]:
        """Make one call, and return its result and its time in microseconds."""
        wait = self.device.wait or (lambda: None)
        wait()
        start = time.perf_counter_ns()
        result = function(*frame)
        wait()
        return result, (time.perf_counter_ns() - start) / 1000

    def _discover(self) -> float:
        """Make the very first call, eagerly, and record the facts that it shows. Return its time in microseconds.

        It raises `IsTrainingStep` for a function that trains, which is a case for `StepSubject`.
        """
        prepared, facts = self.prepared, self.facts
        watch = MutationWatch(prepared.inputs[0])
        frame = prepared.bind(0, prepared.inputs[0])
        random_state = self.device.random_state()
        lists = ListWatch(frame)
        with prepared.state.watching(self._call_untimed, prepared.inputs[0]):
            with (
                self.no_grad(),
                stopping_at_a_step(at_any_backward=False) if self._calls_users_code else contextlib.nullcontext(),
            ):
                result, first_us = self._call_and_time(prepared.function, frame)
            facts.mutated, facts.reshaped = watch.mutated(), watch.reshaped() or lists.changed()
            self._note_result(result, self.device.has_drawn_since(random_state))
            del result, frame, watch, lists
        self._note_state(prepared.state)
        self._note_tf32(prepared.call_on_copies)
        facts.runs_users_code = self._calls_users_code or self._calls_custom_operator or self._has_users_backend
        prepared.share_inputs()
        facts.inputs, facts.fixed = prepared.input_names(), prepared.fixed_inputs()
        return first_us

    def _call_untimed(self) -> Any:
        """Make a call as the very first one was made, and return its result."""
        with self.no_grad():
            return self.prepared.call_on_copies()

    def _note_result(self, result: Any, has_drawn: bool) -> None:
        """Record how the first call's result can be compared, and flag what is odd about it.

        `has_drawn` says that the call drew random numbers.
        """
        prepared, facts = self.prepared, self.facts
        by_rules = {rule.agreement for rule in map(operators.related_rule, prepared.names) if rule}
        facts.is_random = Agreement.SHAPE not in by_rules and has_drawn
        if Agreement.SHAPE in by_rules or facts.is_random:
            facts.agreement = Agreement.SHAPE
        elif Agreement.MAGNITUDES in by_rules:
            facts.agreement = Agreement.MAGNITUDES
        if Agreement.SHAPE not in by_rules and not outputs.is_finite(result):
            facts.flags.append(Flag.NOT_FINITE)
        if has_drawn and not prepared.specs[0] and len(prepared.names) > 1:
            facts.flags.append(Flag.MAKES_INPUTS)
        if self._calls_users_code and not self._meets_settings([*prepared.inputs[0], *outputs.tensors_in(result)]):
            facts.flags.append(Flag.UNCONVERTED)

    @property
    def _calls_users_code(self) -> bool:
        """True if the call names a function or module of the user's."""
        return any(map(operators.is_users, self.prepared.names))

    @property
    def _calls_custom_operator(self) -> bool:
        """True if the call names an operator that is registered with torch, but is not torch's own."""
        packets = (packet_of(operators.find(name)) for name in self.prepared.names)
        return any(str(packet).partition(".")[0] not in _TORCHS_NAMESPACES for packet in packets if packet)

    @property
    def _has_users_backend(self) -> bool:
        """True if the backend comes from a file that the user has loaded."""
        return self.settings.backend.partition(".")[0] in MODULES

    def _meets_settings(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether the run's dtype and device, where they are not the usual ones, have reached these tensors."""
        dtype, device_type = self.settings.dtype, self.device.type
        has_dtype = dtype == "float32" or any(tensor.dtype == torch_dtype(dtype) for tensor in tensors)
        has_device = device_type == "cpu" or any(tensor.device.type == device_type for tensor in tensors)
        return has_dtype and has_device

    def _open_forward(self, discovery_us: float | None) -> float:
        """Set `workload` to the forward pass, lowered if there is a backend, and return its first call's time."""
        prepared = self.prepared
        recording = self.settings.grad_mode == "record"
        if recording and self.facts.grads is None:
            self._find_grads()
        tracks_inputs = recording and bool(self.facts.grads)

        def make_frames() -> list[Frame]:
            self._copies = None  # frees the old copies before the new ones are made
            self._copies = self._forward_copies(prepared.inputs)
            return self._copies.frames

        frames = make_frames()
        function, loop = prepared.function, prepared.loop
        if self.settings.backend != "eager":
            training = tracks_inputs or (recording and prepared.has_state)
            with self.grad_mode():
                lowering = self._lower_call(frames[: self._turns_to_lower()], training)
            if lowering.lowered.convert:
                frames = make_frames()
            function, loop = lowering.lowered.function, lowering.loop(len(frames[0]))
        restore = self._copies.restore if self._copies and self.facts.changes_arguments else None
        self.workload = self._make_workload(function, loop, frames, mode=self.grad_mode, restore=restore)
        self.workload.rewind = prepared.state.rewinder
        return self._time_first_call(discovery_us)

    def _forward_copies(self, sets: Sequence[Sequence[Tensor]]) -> Copies:
        """Return forward frames for these sets of inputs, with copies of those that the call overwrites."""
        prepared = self.prepared

        def bind(place: int, tensors: Sequence[Tensor]) -> Frame:
            with torch.enable_grad():
                frame = prepared.bind(place % self.rotation_calls, prepared.tracked(tensors))
            return self._for_backend(frame)

        renew = self.facts.reshaped or (self.settings.grad_mode == "record" and bool(self.facts.grads))
        return Copies(sets, self.facts.mutated or (), bind, single=prepared.has_setup, renew=renew)

    def _open_backward(self) -> float | None:
        """Set `workload` to the backward pass, and return its first call's time, or None if there is no such pass."""
        self._copies = None
        vars(self).pop("workload", None)  # frees the forward pass's frames
        rule = self.prepared.rule
        is_forward_only = rule and not rule.backward and not any(spec.grad for spec in self.prepared.specs[0])
        if is_forward_only or self.prepared.refuses_gradients:
            self.facts.grads = ()
            return None
        self.prepared.require_memory(copies=2, what="backward")
        first_us = None
        if self.facts.grads is None:
            first_us = self._find_grads()
            if self.settings.backend == "eager" and self.rotation_calls == 1:
                return first_us
        grads = self.facts.grads or ()
        function = self.prepared.function
        if self.settings.backend == "eager":
            frames = self._record_all(function)
        elif not grads and (not self.prepared.has_state or self._record(0, grads, function) is None):
            return None
        else:
            frames = self._record_lowered(grads)
        if frames[0] is None:
            return None
        if self.lowering:
            function = self.lowering.lowered.function
        self.workload = self._backward_workload(frames, partial(self._record, 0, grads, function))
        del frames
        try:
            again_us = self.workload.time(1)
        except RuntimeError as error:
            if self.lowering and "modified by an inplace operation" in str(error):
                raise Unsupported(
                    f"the call overwrites an input that the backend {self.settings.backend} needs for backward;"
                    " time the out-of-place form"
                ) from None
            raise
        return first_us if first_us is not None and self.settings.backend == "eager" else again_us

    def _new_graph(self, turn: int, grads: Sequence[int], tensors: Sequence[Tensor] | None = None) -> backward.Graph:
        """Return the leaves of an autograd graph for one turn, where the inputs numbered in `grads` get gradients."""
        tensors = self.prepared.inputs[turn] if tensors is None else tensors
        return backward.Graph(tensors, grads, self.facts.mutated or (), self.prepared.weights(turn))

    def _record(
        self, turn: int, grads: Sequence[int], function: Callable[..., Any], tensors: Sequence[Tensor] | None = None
    ) -> Frame | None:
        """Run one turn forward, and return the autograd engine's arguments for it, or None if it has no gradient."""
        self.prepared.state.rewind()
        with self.recording():
            graph = self._new_graph(turn, grads, tensors)
            return graph.frame(function(*self.prepared.bind(turn, graph.inputs)), self.seed)

    def _record_all(self, function: Callable[..., Any]) -> list[Frame | None]:
        """Return the autograd engine's arguments for each turn of the rotation."""
        return [self._record(turn, self.facts.grads or (), function) for turn in range(self.rotation_calls)]

    def _record_lowered(self, grads: Sequence[int]) -> list[Frame | None]:
        """Lower the call for training, and return the autograd engine's arguments for each turn on that backend."""
        with self.recording():
            graphs = (self._new_graph(turn, grads) for turn in range(self.rotation_calls))
            lowering = self._lower_call(
                [self.prepared.bind(turn, graph.inputs) for turn, graph in enumerate(graphs)], True
            )
        with lowering.untimed():
            frames = self._record_all(lowering.lowered.function)
        if frames[0] is None:
            raise Unsupported(f"the backend {self.settings.backend} records no backward pass; use --pass forward")
        return frames

    def _find_grads(self) -> float | None:
        """Find by trying which inputs get a gradient. Return the time of the first backward, if there is one.

        Those marked `grad=True` must. The other floating inputs do if torch has a derivative for them.
        """
        specs = self.prepared.specs[0]
        mutated = self.facts.mutated or ()
        floating = [number for number, spec in enumerate(specs) if dtype_of(spec.dtype).kind in ("float", "complex")]
        required = [number for number in floating if specs[number].grad]
        by_default = not self.prepared.rule or self.prepared.rule.backward
        optional = [
            number for number in floating if specs[number].grad is None and number not in mutated and by_default
        ]
        try:
            return self._start_backward(sorted(required + optional))
        except Exception as error:
            if not lacks_derivative(error):
                raise
            differentiable = [number for number in optional if self._has_derivative(number)]
            if differentiable == optional or not required + differentiable:  # leaving some inputs out does not help
                if self.direction == "backward":
                    raise
                differentiable = []
        return self._start_backward(sorted(required + differentiable))

    def _has_derivative(self, number: int) -> bool:
        """Return whether torch can differentiate the call by the input with this number."""
        try:
            self._start_backward([number])
        except Exception as error:
            return not lacks_derivative(error)
        finally:
            self.facts.grads = None
        return True

    def _start_backward(self, grads: Sequence[int]) -> float | None:
        """Make backward for these inputs the workload, and run it once. Return its time, or None without a gradient.

        It records which inputs got a gradient, and flags one that is not finite.
        """
        frame = self._record(0, grads, self.prepared.function)
        if frame is None:
            self.facts.grads = ()
            return None
        self.workload = self._backward_workload([frame], partial(self._record, 0, grads, self.prepared.function))
        gradients, first_us = self._call_and_time(self.workload.function, frame)
        self.facts.grads = tuple(
            number for number, gradient in zip(grads, gradients, strict=False) if gradient is not None
        )
        if self.facts.grads != tuple(grads):  # later workers ask only for these, and the weights' follow them
            record = partial(self._record, 0, self.facts.grads, self.prepared.function)
            self.workload = self._backward_workload([record() or frame], record)
        if not outputs.is_finite(gradients) and Flag.NOT_FINITE not in self.facts.flags:
            self.facts.flags.append(Flag.NOT_FINITE)
        return first_us

    # Further sets of inputs

    def adapt(self, maps_blocks: bool, value_sets: int, weight_sets: int) -> None:
        super().adapt(maps_blocks, value_sets, weight_sets)
        prepared = self.prepared
        if (value_sets, weight_sets) == self._sets or not self._can_rotate_inputs:
            return
        sets = list(prepared.inputs)
        end = time.monotonic() + _MOST_DRAWING_SECONDS
        for number in range(1, max(value_sets, weight_sets)):
            if number >= weight_sets and time.monotonic() > end:
                break
            for turn, tensors in enumerate(prepared.inputs):
                if value_sets > 1:
                    tensors = input_sets.with_other_values(prepared, turn, _FIRST_VARIANT + number)
                if number % weight_sets:
                    tensors = input_sets.with_own_weights(tensors, self.case.weights, number % weight_sets)
                sets.append(tensors)
        self.workload, self._copies = self._workload_on_sets(sets)
        self._sets = value_sets, weight_sets

    def on_copies_then_new_values(self, variant: int) -> Workload | None:
        prepared = self.prepared
        if not (self._can_rotate_inputs and input_sets.learnable_inputs(prepared, 0)):
            return None
        new = [
            input_sets.with_other_values(prepared, turn, _FIRST_VARIANT + variant)
            for turn in range(self.rotation_calls)
        ]
        sets = [*prepared.inputs, *prepared.inputs, *new]
        copies = [
            input_sets.copied(prepared, place % self.rotation_calls, tensors) for place, tensors in enumerate(sets)
        ]
        workload, _ = self._workload_on_sets(copies)
        return workload

    @property
    def _can_rotate_inputs(self) -> bool:
        """True if the open pass can take other tensors from call to call.

        An optimizer's step holds its tensors itself, and a device's graph is captured on one set.
        """
        return not (self.prepared.has_setup or (self.lowering and self.device.replays_graphs()))

    def _workload_on_sets(self, sets: Sequence[Sequence[Tensor]]) -> tuple[Workload, Copies | None]:
        """Return the open pass on these sets of inputs, one rotation after another, and its copies of mutated ones."""
        if self.direction == "forward":
            copies = self._forward_copies(sets)
            restore = copies.restore if self.facts.changes_arguments else None
            return replace(
                self.workload, frames=copies.frames, restore=restore, position=0, rotates_inputs=True
            ), copies
        function = self.lowering.lowered.function if self.lowering else self.prepared.function
        with self._untimed():
            recorded = [
                self._record(place % self.rotation_calls, self.facts.grads or (), function, tensors)
                for place, tensors in enumerate(sets)
            ]
        frames = [frame for frame in recorded if frame]
        return replace(self.workload, frames=frames, position=0, rotates_inputs=True), None

    def activations(self) -> list[Tensor]:
        if self.direction == "backward":
            return list(self.workload.frames[0][1])
        return [tensor for number, tensor in enumerate(self.prepared.inputs[0]) if number not in self.case.weights]

    # Reports

    def outputs(self) -> list[Tensor]:
        """Run the open pass and return its results. A call that returns nothing is judged by the inputs it mutates."""
        result = self.workload.call()
        if result is None and self._copies:
            result = [self._copies.tensors[0][number] for number in self.facts.mutated or ()]
        return outputs.plain(result)

    @property
    def differentiated_weights(self) -> Sequence[Tensor]:
        return self.workload.frames[0][2][len(self.facts.grads or ()) :] if self.direction == "backward" else ()

    def outputs_like(self, other: Subject[Any]) -> list[Tensor]:
        if not self.differentiated_weights:
            return self.outputs()
        return outputs.plain(self._ordered_like(other, self.workload.call()))

    def changes(self, variant: int, fixed: Sequence[int]) -> list[Change]:
        prepared = self.prepared
        try:
            prepared.require_memory(_CHANGING_COPIES, "changing the values")
        except Unsupported:
            return []
        if self.direction == "backward":
            return [
                Change(f"gradient {number}", given, gradient_for(given, self.seed, 7 * variant + number), True)
                for _, gradients, _ in self.workload.frames[: self.rotation_calls]
                for number, given in enumerate(gradients)
                if given.layout == torch.strided and not given.is_nested
            ]
        changes = []
        for number in prepared.timed_inputs():
            name = self.facts.inputs[number]
            if number in fixed:
                changes += Change.perturbations(name, prepared.inputs[0][number], self.seed, variant)
                continue
            for turn, tensors in enumerate(prepared.inputs):
                new = prepared.drawn_again(turn, number, variant)
                changes.append(Change(name, memory_of(tensors[number]), memory_of(new), is_lasting=True))
        return changes

    def error(self) -> Difference:
        try:
            self.prepared.require_memory(accuracy.COPIES, "the check")
        except Unsupported:
            return super().error()
        lowered = self.lowering.lowered if self.lowering else None
        with self._untimed():
            return accuracy.error(self.prepared, self.direction, self._forward_mode, lowered, self.note)

    def eager_outputs(self, alter: Alteration | None) -> list[Tensor]:
        gradients = self.workload.frames[0][1] if self.direction == "backward" else None
        return accuracy.FreshPass(self.prepared, self.direction, self._forward_mode, 0, gradients).answers(alter)

    def later_outputs(self, alter: Alteration | None = None) -> list[Tensor]:
        prepared = self.prepared
        lowered = self.lowering.lowered if self.lowering and not alter else None
        with self._untimed(), prepared.state.running_on(prepared.inputs[0]):
            fresh = accuracy.FreshPass(prepared, "forward", self._forward_mode, calls=CALLS_IN_A_ROW)
            answers = fresh.answers(alter, lowered)
        return answers[: len(answers) - len(self.facts.mutated or ())] or answers

    @property
    def _forward_mode(self) -> Callable[[], Any]:
        """The grad mode in which the open pass's forward call runs."""
        return self.workload.mode if self.direction == "forward" else self.recording

    def work(self) -> Work | None:
        if self.direction == "forward" and self.prepared.rule and not self.prepared.rule.can_be_watched:
            return work.of_unwatched(self.prepared, self.outputs())
        try:
            counted = work.count(self._eager_workload(), "empty" in self.case.text, self.facts.runs_users_code)
        except Exception:  # whatever cannot be watched has been timed all the same
            return None
        return work.with_formula(counted, self.prepared) if self.direction == "forward" else counted

    def _eager_workload(self) -> Workload:
        """Return the open pass as eager torch runs it, whatever the backend."""
        prepared = self.prepared
        if self.settings.backend == "eager":
            return self.workload
        if self.direction == "backward":
            frames = [frame for frame in self._record_all(prepared.function) if frame]
            return self._make_workload(*backward.engine_call(), frames)
        # On frames of its own, since a backend's may hold arrays.
        fresh = (prepared.tracked(prepared.expendable(tensors)) for tensors in prepared.inputs)
        frames = [prepared.bind(turn, tensors) for turn, tensors in enumerate(fresh)]
        return self._make_workload(
            prepared.function, prepared.loop, frames, mode=self.workload.mode, rewind=self.workload.rewind
        )

    def fails_only_by_dtype(self, error: BaseException) -> bool:
        """Return whether the call works in float32 on the CPU, and has no floating dtype of its own that may clash."""
        own_dtypes = [spec.dtype for spec in tensors_of(self.case.calls[0]) if spec.dtype]
        if (self.settings.dtype, self.device.type) == ("float32", "cpu") or self._backend_has_run:
            return False
        if any(dtype_of(name).kind == "float" for name in own_dtypes):
            return False
        if is_clash(error) and (len(self.prepared.names) > 1 or self._calls_users_code):
            return False  # between what it converts or holds itself, and its inputs
        try:
            control = Settings("cpu", "float32", self.settings.threads, allocator=self.settings.allocator)
            CallSubject(replace(self.case, calls=self.case.calls[:1]), control, self.seed).open(self.direction)
        except Exception:
            return False
        return True
