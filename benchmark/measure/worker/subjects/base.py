"""The interface of a subject, and what all subjects do alike.

A *subject* is a case as a worker holds it, with its inputs made. `open` turns one of its passes into a `Workload` for
the timer. Its other methods answer the parent's questions about that pass: its outputs, its error and its work.
"""

from __future__ import annotations

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from benchmark import backends
from benchmark.analysis.limits import Work
from benchmark.base.errors import Unsupported
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Flag
from benchmark.calls.cases import Case
from benchmark.calls.worker import backward, values
from benchmark.calls.worker.inputs import memory_of
from benchmark.calls.worker.mutation import Copies
from benchmark.calls.worker.program import Frame, Loop, calling, define
from benchmark.calls.worker.state import CallState
from benchmark.correctness.worker.perturbations import Alteration
from benchmark.measure.worker.limits import work
from benchmark.measure.worker.timer import Workload
from benchmark.process.messages import CaseFacts, Compiled, Difference, Opened
from benchmark.process.worker.devices import device_for
from benchmark.process.worker.loading import MODULES
from benchmark.process.worker.process_state import forward_mode

CaseType = TypeVar("CaseType", bound=Case)

_MOST_RESTORED_CALLS = 128  # in a slice, where inputs have to be restored between calls, which takes untimed time


class Change(NamedTuple):
    """New values for one input of the open pass."""

    name: str  # of the input, as messages call it
    memory: Tensor  # the input's own, which the values are written into
    values: Tensor
    is_lasting: bool  # they are as valid as the old ones, and every side gets the same

    @classmethod
    def perturbations(cls, name: str, tensor: Tensor, seed: int, variant: int) -> list[Change]:
        """Return a change that shrinks the values of an input which cannot be drawn again, or none if it cannot be."""
        if tensor.layout != torch.strided or not tensor.is_floating_point() or tensor.itemsize < 2:
            return []
        memory = memory_of(tensor)
        return [cls(name, memory, values.shrunk(memory, seed, variant), is_lasting=False)]


class Lowering:
    """One pass of a case on a backend other than eager: what to call, and what compiling it cost."""

    def __init__(self, name: str, request: backends.LoweringRequest) -> None:
        backend = backends.find(name, MODULES)
        backends.import_compiler(name)  # once in a process, which is not this case's doing
        start = time.perf_counter_ns()
        self.lowered = backend(request)
        self._compile_us = (time.perf_counter_ns() - start) / 1000
        self._compilations = self.lowered.compilations()
        self._flags = list(self.lowered.flags)

    def loop(self, arguments: int) -> Loop:
        """Return the timed loop around the lowered call, which takes so many arguments."""
        source = self.lowered.source
        return define(*source)[1] if source else calling(self.lowered.function, arguments)

    def report(self) -> Compiled:
        """Return what compiling took, and with which options, for the parent."""
        return Compiled(self._compile_us, self.lowered.cached, dict(self.lowered.options))

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """Mark a block in which nothing is timed, so that a compilation in it is not flagged as a recompilation."""
        self._flags = self.flags()
        try:
            yield
        finally:
            self._compilations = self.lowered.compilations()

    def flags(self) -> list[Flag]:
        """Return the backend's flags, and `recompile` if it has compiled again while calls were timed."""
        flags = list(self._flags)
        if self.lowered.compilations() > self._compilations:
            flags.append(Flag.RECOMPILE)
        return list(dict.fromkeys(flags))


class Subject(ABC, Generic[CaseType]):
    """A case in a worker. One of its passes is open at a time."""

    workload: Workload  # of the open pass
    lowering: Lowering | None = None  # of the open pass; None where it runs as it is written
    _copies: Copies | None = None  # the frames of an open forward pass
    direction = "forward"
    rotation_calls = 1  # the calls of one rotation

    def __init__(self, case: CaseType, settings: Settings, seed: int, facts: CaseFacts | None = None) -> None:
        assert settings.device is not None
        self.case = case
        self.settings = settings
        self.seed = seed
        self.facts = facts or CaseFacts(resolved=case.text)
        self.device = device_for(settings.device)
        self.grad_mode = forward_mode(settings, settings.grad_mode)
        self.no_grad = forward_mode(settings, "off")
        self.recording = forward_mode(settings, "record")
        self._flags: list[Flag] = []

    @classmethod
    def identify(cls, case: CaseType) -> CaseType:
        """Return the case under its canonical name. Raise UsageError for a wrong name, before any timing."""
        return case

    @abstractmethod
    def open(self, direction: str) -> Opened | None:
        """Make a pass ready as `workload`, and run it once. Return None if the subject has no such pass."""

    @abstractmethod
    def outputs(self) -> list[Tensor]:
        """Run the open pass, and return the tensors that two sides must agree on."""

    @property
    def differentiated_weights(self) -> Sequence[Tensor]:
        """The weights that the open pass gives gradients for, in their order. They follow those of the inputs."""
        return ()

    def outputs_like(self, other: Subject[Any]) -> list[Tensor]:
        """Return `outputs`, with the gradients of weights in the order that the other side has."""
        return self.outputs()

    def _ordered_like(self, other: Subject[Any], results: Sequence[Any]) -> list[Any]:
        """Return results that end with a gradient for each of `differentiated_weights`, in the other side's order."""
        first = len(results) - len(self.differentiated_weights)
        order = backward.order_like(self.differentiated_weights, other.differentiated_weights)
        return [*results[:first], *(results[first + place] for place in order)]

    def eager_outputs(self, alter: Alteration | None) -> list[Tensor]:
        """Return what `outputs` gives in eager mode, on altered inputs and weights. It may raise."""
        raise NotImplementedError

    def later_outputs(self, alter: Alteration | None = None) -> list[Tensor]:
        """Return copies of forward's results in the last of several calls in a row, and leave the state as it was.

        With `alter`, the calls are eager, and on altered inputs and weights. It may raise.
        """
        raise NotImplementedError

    def error(self) -> Difference:
        """Return how far the open pass's results lie from those in float64. By default they are flagged unchecked."""
        self.note(Flag.UNCHECKED)
        return Difference(None, None)

    def work(self) -> Work | None:
        """Return the bytes and FLOPs of the open pass in its eager form, or None if they cannot be counted."""
        return None

    def adapt(self, maps_blocks: bool, value_sets: int, weight_sets: int) -> None:
        """Set the open pass up to rotate through so many sets of values and of weights.

        `maps_blocks` says that it allocates 32 MB or more at once. A subject that cannot change its inputs keeps them.
        """
        self.workload.maps_blocks = maps_blocks

    def on_copies_then_new_values(self, variant: int) -> Workload | None:
        """Return the open pass on three sets of inputs: two of copies, then one of other values, if it can."""
        return None

    def activations(self) -> list[Tensor]:
        """Return the inputs of the open pass that, in a model, the call before would just have written."""
        return []

    def changes(self, variant: int, fixed: Sequence[int]) -> list[Change]:
        """Return new values for the open pass's inputs or, in backward, for the gradients that it is given.

        Each `variant` gives other values. `fixed` numbers the inputs that some side cannot draw again.
        """
        return []

    def use_changed_values(self) -> None:
        """Make the next call see the values that were just written into the inputs. A backend may hold copies."""
        if self._copies and self.lowering and self.lowering.lowered.convert:
            self._copies.make()
        self.workload.position = 0

    def fails_only_by_dtype(self, error: BaseException) -> bool:
        """Return whether `open` has raised this error merely because torch lacks a kernel for the run's dtype."""
        return False

    def flags(self) -> list[Flag]:
        """Return the flags of all passes so far, and one more if the calls have changed torch's number of threads."""
        if torch.get_num_threads() != self.settings.threads:
            return [Flag.THREADS_CHANGED, *self._lasting_flags()]
        return self._lasting_flags()

    def note(self, flag: Flag) -> None:
        """Add a flag for the parent to collect."""
        self._flags.append(flag)

    def _lasting_flags(self) -> list[Flag]:
        """Return the flags that outlive the open pass: those that were noted, and the backend's."""
        flags = list(self._flags)
        if self.lowering:
            flags += self.lowering.flags()
        return list(dict.fromkeys(flags))

    # The steps of `open`

    def _begin(self, direction: str) -> None:
        """Start to open a pass, keeping the flags of the one before."""
        self._flags = self._lasting_flags()
        self.direction = direction
        self.lowering = None

    def _note_state(self, state: CallState) -> None:
        """Record what the first call has shown of the state that calls carry over."""
        self.facts.has_state = state.was_changed
        self.facts.rewound = state.names
        self.facts.state_steers_results = state.steers_results
        if state.names:
            self.facts.flags.append(Flag.REWOUND)

    def _note_tf32(self, call: Callable[[], Any]) -> None:
        """Flag the case if the device may compute this call's float32 products in TF32."""
        with self.no_grad():
            if work.may_use_tf32(self.device, call):
                self.facts.flags.append(Flag.TF32)

    def _backward_workload(self, frames: Sequence[Frame | None], record: Callable[[], Frame | None]) -> Workload:
        """Return a workload that runs the autograd engine on these recorded graphs, again and again.

        A CUDA graph of a backward pass is replayed only right after its forward, which `record` then runs again.
        """
        workload = self._make_workload(*backward.engine_call(), [frame for frame in frames if frame])
        if not self.device.replays_graphs():
            return workload
        if self.rotation_calls > 1:
            raise Unsupported(
                "with CUDA graphs, backward cannot be timed for a rotation of shapes; use --sweep or --pass forward"
            )

        def renew() -> None:
            gradients = workload.frames[0][1]
            workload.frames[0] = ()  # frees the last graph before the next is recorded
            torch.compiler.cudagraph_mark_step_begin()
            roots, _, targets = record() or ()
            workload.frames[0] = roots, gradients, targets

        workload.restore = renew
        return workload

    def _turns_to_lower(self) -> int:
        """Return how many of the rotation's calls the backend gets as examples.

        Without repeats, each shape has to be new to a backend that compiles as it goes, so it gets only the first.
        """
        is_lazy = self.direction == "forward" and not self.case.repeat
        return 1 if is_lazy and backends.compiles_on_call(self.settings.backend) else self.rotation_calls

    def _lower(self, function: Callable[..., Any], examples: Sequence[Frame], **fields: Any) -> Lowering:
        """Hand a function to the settings' backend, and keep the result as the open pass's `lowering`."""
        request = backends.LoweringRequest(
            function, examples, self.device.name, mutates=bool(self.facts.mutated), **fields
        )
        self.lowering = Lowering(self.settings.backend, request)
        return self.lowering

    def _for_backend(self, frame: Frame) -> Frame:
        """Return a frame in the form that the backend takes, such as NumPy arrays in place of tensors."""
        return self.lowering.lowered.prepare(frame) if self.lowering else frame

    def _untimed(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for calls that are not timed, in which the backend may compile without being flagged."""
        return self.lowering.untimed() if self.lowering else contextlib.nullcontext()

    def _make_workload(self, function: Callable[..., Any], loop: Loop, frames: list[Frame], **fields: Any) -> Workload:
        """Return a workload on this subject's device, with its rotation and its setting for the caches."""
        cold = self.settings.cache == "cold"
        return Workload(function, loop, frames, self.device, rotation_calls=self.rotation_calls, cold=cold, **fields)

    def _time_first_call(self, discovery_us: float | None = None) -> float:
        """Return the time of the open pass's first call, making that call if it has not been made.

        In an eager forward pass, the call that found the facts was the first, and took `discovery_us`.
        """
        if discovery_us is None or self.lowering or self.direction != "forward":
            with self._untimed():
                return self.workload.time(1)
        self.workload.position = int(self.rotation_calls > 1)  # where that call would have left it
        return discovery_us

    def _describe_opened(self, first_us: float) -> Opened:
        """Return what the parent needs to know of the pass that has just been opened."""
        most_calls = None
        if self.workload.cold:
            most_calls = 1
        elif self.workload.restore or self.workload.rewind:
            most_calls = _MOST_RESTORED_CALLS
        compiled = self.lowering.report() if self.lowering and self.settings.backend != "eager" else None
        return Opened(first_us, self.facts, most_calls, self.rotation_calls, compiled)
