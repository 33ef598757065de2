"""Runs calls on equal inputs, to see whether they agree and roughly how long they take."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmark.base.errors import describe
from benchmark.base.settings import Settings
from benchmark.calls.tree import Call, tensors_of, with_tensors
from benchmark.calls.worker import outputs, resolve
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.calls.worker.program import calling
from benchmark.correctness.worker.accuracy import FreshPass
from benchmark.correctness.worker.expected import Expected
from benchmark.measure.worker.limits import work
from benchmark.process.messages import CaseFacts
from benchmark.process.worker import process_state
from benchmark.process.worker.devices import device_for

_SECONDS_BY_TURN = (0.3, 0.15, 0.02, 0.02, 0.02, 0.02, 0)  # spent so far, with which another turn is still taken


class Original:
    def __init__(self, call: Call, settings: Settings, seed: int) -> None:
        self.call, self.settings, self.seed = call, settings, seed
        self.specs = tensors_of(resolve.resolve(call, settings))
        self.device = device_for(str(settings.device))
        self.has_setup = (prepared := self.prepared(call)).has_setup
        self._own = self._bound(prepared)
        self._latest: tuple[Call, tuple[Callable[[], Any], Any]] | None = None
        self.objection: str | None = None  # to the last call that was tried in vain
        self.result = self._own()
        rounding = settings.rounding or ("float16" if work.may_use_tf32(self.device, self._own) else None)
        eager = FreshPass(prepared, "forward", process_state.forward_mode(settings, "off")).answers
        self._expected = Expected(outputs.plain(self.result), eager, rounding=[rounding])
        self._coarsely_expected = Expected(outputs.plain(self.result), eager, rounding=["bfloat16"])

    def prepared(self, call: Call) -> PreparedCall:
        """On the original's own tensors."""
        return PreparedCall([with_tensors(call, self.specs)], self.settings, self.seed, CaseFacts(mutated=()))

    def _bound(self, prepared: PreparedCall) -> Callable[[], Any]:
        frame, mode = prepared.bind(0, prepared.inputs[0]), process_state.forward_mode(self.settings, "off")

        def run() -> Any:
            with mode():
                return prepared.function(*frame)

        return run

    def agrees(self, result: Any, is_coarse: bool = False) -> bool:
        expected = self._coarsely_expected if is_coarse else self._expected
        return not expected.difference(outputs.plain(result)).problem

    @property
    def is_steady(self) -> bool:
        """Neither random, nor writing to its inputs."""
        return self.agrees(self._own())

    def tried(self, call: Call, is_coarse: bool = False) -> tuple[Callable[[], Any], Any] | None:
        """The call as a function, and its result, if that agrees. Asking again at once costs nothing."""
        if self._latest and self._latest[0] is call:
            return self._latest[1]
        try:
            with warnings.catch_warnings(action="error"):
                function = self._bound(self.prepared(call))
                if self.agrees(result := function(), is_coarse):
                    self._latest = call, (function, result)
                    return function, result
            self.objection = "it gives other values"
        except Exception as error:  # it is only a guess
            self.objection = describe(error)
        return None

    def on_its_values(self, call: Call) -> Call:
        """Return the call with the original's ranges of values written out, where its own operators have others."""
        written, own = tensors_of(call), tensors_of(resolve.resolve(call, self.settings))
        for number, spec in enumerate(self.specs):
            if own[number].values != spec.values:
                written[number] = written[number]._with(values=spec.values)
        return with_tensors(call, written)

    def agrees_on_copies(self, call: Call) -> bool:
        """Return whether a call that may write to its inputs gives the original's result."""
        try:
            with warnings.catch_warnings(action="error"):
                return self.agrees(self._bound(PreparedCall([call], self.settings, self.seed, CaseFacts()))())
        except Exception:  # it is only a guess
            return False

    def has_strides_of(self, result: Any) -> bool:
        return [*map(_strides, outputs.tensors_in(result))] == [*map(_strides, outputs.tensors_in(self.result))]

    def rough_ratio(self, function: Callable[[], Any]) -> float:
        least, spent = [math.inf, math.inf], 0.0
        for most in _SECONDS_BY_TURN:
            for side, one in enumerate((self._own, function)):
                seconds = calling(one, 0)([()], time.perf_counter, self.device.wait)
                least[side], spent = min(least[side], seconds), spent + seconds
            if spent > most:
                break
        return least[1] / least[0]


def _strides(tensor: Tensor) -> list[int]:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1] if is_dense else []
