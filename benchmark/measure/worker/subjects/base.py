"""What the serve loop asks of a subject, and what all subjects do alike."""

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
from benchmark.correctness.worker.perturbations import Alteration
from benchmark.measure.worker.limits import work
from benchmark.measure.worker.timer import Workload
from benchmark.process.messages import CaseFacts, Compiled, Difference, Opened
from benchmark.process.worker.devices import device_for
from benchmark.process.worker.loading import MODULES
from benchmark.process.worker.process_state import forward_mode

CaseType = TypeVar("CaseType", bound=Case)

_MOST_RESTORED_CALLS = 128


class Change(NamedTuple):
    """New values for one input of the open pass."""

    name: str
    memory: Tensor
    values: Tensor
    is_lasting: bool  # they are as valid as the old ones, and every side gets the same

    @classmethod
    def perturbations(cls, name: str, tensor: Tensor, seed: int, variant: int) -> list[Change]:
        """For an input that cannot be drawn again."""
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
        source = self.lowered.source
        return define(*source)[1] if source else calling(self.lowered.function, arguments)

    def report(self) -> Compiled:
        return Compiled(self._compile_us, self.lowered.cached, dict(self.lowered.options))

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """What compiles in here has spoilt no timing."""
        self._flags = self.flags()
        try:
            yield
        finally:
            self._compilations = self.lowered.compilations()

    def flags(self) -> list[Flag]:
        recompiled = [Flag.RECOMPILE] if self.lowered.compilations() > self._compilations else []
        return list(dict.fromkeys(self._flags + recompiled))


class Subject(ABC, Generic[CaseType]):
    """A case in a worker. One of its passes is open at a time."""

    workload: Workload  # of the open pass
    lowering: Lowering | None = None  # of the open pass; None where it runs as it is written
    _copies: Copies | None = None  # the frames of an open forward pass
    direction = "forward"
    turns = 1  # the calls of one rotation

    def __init__(self, case: CaseType, settings: Settings, seed: int, facts: CaseFacts | None = None) -> None:
        assert settings.device is not None
        self.case, self.settings, self.seed = case, settings, seed
        self.facts = facts or CaseFacts(resolved=case.text)
        self.device = device_for(settings.device)
        self.grad_mode = forward_mode(settings, settings.grad_mode)
        self.no_grad, self.recording = forward_mode(settings, "off"), forward_mode(settings, "record")
        self._flags: list[Flag] = []

    @classmethod
    def identify(cls, case: CaseType) -> CaseType:
        """The case under its canonical name. Raises UsageError for a wrong name, before any timing."""
        return case

    @abstractmethod
    def open(self, direction: str) -> Opened | None:
        """Sets `workload` and runs it once. None: there is no such pass."""

    @abstractmethod
    def outputs(self) -> list[Tensor]:
        """What two sides must agree on."""

    def eager_outputs(self, alter: Alteration | None) -> list[Tensor]:
        """Return what `outputs` gives in eager mode, on altered inputs and weights. It may raise."""
        raise NotImplementedError

    def error(self) -> Difference:
        """Of the open pass, against float64."""
        self.note(Flag.UNCHECKED)
        return Difference(None, None)

    def work(self) -> Work | None:
        """Of the open pass, in its eager form. None if it cannot be counted."""
        return None

    def adapt(self, maps_blocks: bool, value_sets: int, weight_sets: int) -> None:
        """Set the open pass up for how it behaves. A subject that cannot change its inputs keeps them."""
        self.workload.maps_blocks = maps_blocks

    def on_copies_then_new_values(self, variant: int) -> Workload | None:
        """Return the open pass on three sets of inputs: two of copies, then one of other values, if it can."""
        return None

    def activations(self) -> list[Tensor]:
        """Return the inputs of the open pass that, in a model, the call before would just have written."""
        return []

    def changes(self, variant: int, fixed: Sequence[int]) -> list[Change]:
        """Other values for the open pass: for its inputs or, in backward, for the gradients that it is given."""
        return []

    def use_changed_values(self) -> None:
        """Once they are written. A backend's arrays may be copies."""
        if self._copies and self.lowering and self.lowering.lowered.convert:
            self._copies.make()
        self.workload.position = 0

    def fails_only_by_dtype(self, error: BaseException) -> bool:
        """Asked once `open` has failed: whether torch merely lacks a kernel for the run's dtype."""
        return False

    def flags(self) -> list[Flag]:
        changed = [Flag.THREADS_CHANGED] if torch.get_num_threads() != self.settings.threads else []
        return changed + self._lasting_flags()

    def note(self, flag: Flag) -> None:
        self._flags.append(flag)

    def _lasting_flags(self) -> list[Flag]:
        return list(dict.fromkeys(self._flags + (self.lowering.flags() if self.lowering else [])))

    # The steps of `open`

    def _begin(self, direction: str) -> None:
        self._flags = self._lasting_flags()
        self.direction, self.lowering = direction, None

    def _note_tf32(self, call: Callable[[], Any]) -> None:
        with self.no_grad():
            self.facts.flags += [Flag.TF32] if work.may_use_tf32(self.device, call) else []

    def _backward(self, frames: Sequence[Frame | None], record: Callable[[], Frame | None]) -> Workload:
        """A CUDA graph of a backward pass is replayed only right after its forward, which `record` runs again."""
        workload = self._workload(*backward.engine_call(), [frame for frame in frames if frame])
        if not self.device.replays_graphs():
            return workload
        if self.turns > 1:
            raise Unsupported("CUDA graphs cannot keep the forward passes of a rotation; use --sweep or --pass forward")

        def renew() -> None:
            gradients, workload.frames[0] = workload.frames[0][1], ()
            torch.compiler.cudagraph_mark_step_begin()
            roots, _, targets = record() or ()
            workload.frames[0] = roots, gradients, targets

        workload.restore = renew
        return workload

    def _turns_to_lower(self) -> int:
        """Without repeats each shape has to be new to a backend that compiles as it goes."""
        is_lazy = self.direction == "forward" and not self.case.repeat
        return 1 if is_lazy and backends.compiles_on_call(self.settings.backend) else self.turns

    def _lower(self, function: Callable[..., Any], examples: Sequence[Frame], **fields: Any) -> Lowering:
        request = backends.LoweringRequest(
            function, examples, self.device.name, mutates=bool(self.facts.mutated), **fields
        )
        self.lowering = Lowering(self.settings.backend, request)
        return self.lowering

    def _converted(self, frame: Frame) -> Frame:
        return self.lowering.lowered.prepare(frame) if self.lowering else frame

    def _untimed(self) -> contextlib.AbstractContextManager[None]:
        return self.lowering.untimed() if self.lowering else contextlib.nullcontext()

    def _workload(self, function: Callable[..., Any], loop: Loop, frames: list[Frame], **fields: Any) -> Workload:
        cold = self.settings.cache == "cold"
        return Workload(function, loop, frames, self.device, turns=self.turns, cold=cold, **fields)

    def _run_once(self, discovery_us: float | None = None) -> float:
        """The time of the first call. In an eager forward pass, the call that found the facts was the first."""
        if discovery_us is None or self.lowering or self.direction != "forward":
            with self._untimed():
                return self.workload.time(1)
        self.workload.position = int(self.turns > 1)  # where that call would have left it
        return discovery_us

    def _opened(self, first_us: float) -> Opened:
        most = 1 if self.workload.cold else _MOST_RESTORED_CALLS if self.workload.restore else None
        compiled = self.lowering.report() if self.lowering and self.settings.backend != "eager" else None
        return Opened(first_us, self.facts, most, self.turns, compiled)
