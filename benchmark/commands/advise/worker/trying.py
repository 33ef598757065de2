"""Runs a call and the guesses for it on equal inputs, to see whether they agree and roughly how long they take."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.base.errors import describe
from benchmark.base.settings import Settings
from benchmark.calls.tree import Call, tensors_of, with_tensors
from benchmark.calls.worker import outputs, resolve
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.calls.worker.program import calling
from benchmark.calls.worker.state import rewind_all
from benchmark.correctness.worker.accuracy import FreshPass
from benchmark.correctness.worker.distance import is_inexact
from benchmark.correctness.worker.expected import Expected
from benchmark.measure.worker.limits import work
from benchmark.process.messages import CaseFacts
from benchmark.process.worker import process_state
from benchmark.process.worker.devices import device_for

# A rough timing calls both sides once for each of these, and stops early when it has taken more seconds than that.
# So slow calls run once or twice, and quick ones seven times.
_SECONDS_AFTER_EACH_PAIR = (0.3, 0.15, 0.02, 0.02, 0.02, 0.02, 0)


class Equivalent(NamedTuple):
    """A guess that has given the original's values."""

    function: Callable[[], Any]  # runs it again
    result: Any


class Original:
    """The call to be replaced, with its inputs and its result, against which guesses are tried."""

    def __init__(self, call: Call, settings: Settings, seed: int) -> None:
        self.call = call
        self.settings = settings
        self.seed = seed
        self.specs = tensors_of(resolve.resolve(call, settings))
        self.device = device_for(str(settings.device))
        self.objection: str | None = None  # why the latest guess that failed did so
        self._latest: tuple[Call, Equivalent] | None = None  # the latest that agreed

        prepared = self.prepared(call)
        self.has_setup = prepared.has_setup
        self._run = self._as_function(prepared)
        with prepared.state.watching(self._run, prepared.inputs[0]):
            self.result = self._run()

        rounding = settings.rounding
        if not rounding and work.may_use_tf32(self.device, self._run):
            rounding = "float16"  # which has as many digits as TF32
        eager = FreshPass(prepared, "forward", process_state.forward_mode(settings, "off")).answers
        self._expected = Expected(outputs.plain(self.result), eager, rounding=[rounding])
        self._coarsely_expected = Expected(outputs.plain(self.result), eager, rounding=["bfloat16"])

    def prepared(self, call: Call) -> PreparedCall:
        """Return a call ready to run on the original's own tensors."""
        return PreparedCall([with_tensors(call, self.specs)], self.settings, self.seed, CaseFacts(mutated=()))

    def _as_function(self, prepared: PreparedCall) -> Callable[[], Any]:
        """Return a function that runs the call on its first set of inputs, without gradients."""
        arguments = prepared.bind(0, prepared.inputs[0])
        mode = process_state.forward_mode(self.settings, "off")

        def run() -> Any:
            rewind_all()
            with mode():
                return prepared.function(*arguments)

        return run

    def agrees(self, result: Any, is_coarse: bool = False) -> bool:
        """Return whether a result equals the original's within rounding. With `is_coarse`, that is bfloat16's.

        Indices are not a little off, so no coarse rounding excuses them.
        """
        tensors = outputs.plain(result)
        if (self._coarsely_expected if is_coarse else self._expected).difference(tensors).problem:
            return False
        pairs = zip(tensors, outputs.plain(self.result), strict=True)
        return not is_coarse or all(is_inexact(tensor) or torch.equal(tensor, original) for tensor, original in pairs)

    @property
    def is_steady(self) -> bool:
        """Whether a second run gives the same result, so that the call is neither random nor writes to its inputs."""
        return self.agrees(self._run())

    def tried(self, call: Call, is_coarse: bool = False) -> Equivalent | None:
        """Run a guess. Return None if it raises, warns or gives other values, and keep the reason as `objection`.

        To try the same guess again at once costs nothing.
        """
        if self._latest and self._latest[0] is call:
            return self._latest[1]
        try:
            with warnings.catch_warnings(action="error"):
                function = self._as_function(self.prepared(call))
                result = function()
                if self.agrees(result, is_coarse):
                    self._latest = call, Equivalent(function, result)
                    return self._latest[1]
            self.objection = "it gives other values"
        except Exception as error:  # it is only a guess
            self.objection = describe(error)
        return None

    def on_its_values(self, call: Call) -> Call:
        """Return the call with the original's ranges of values written out, where its own operators have others."""
        written = tensors_of(call)
        resolved = tensors_of(resolve.resolve(call, self.settings))
        for number, spec in enumerate(self.specs):
            if resolved[number].values != spec.values:
                written[number] = written[number]._with(values=spec.values)
        return with_tensors(call, written)

    def agrees_on_copies(self, call: Call) -> bool:
        """Return whether a call that may write to its inputs gives the original's result."""
        try:
            with warnings.catch_warnings(action="error"):
                return self.agrees(self._as_function(PreparedCall([call], self.settings, self.seed, CaseFacts()))())
        except Exception:  # it is only a guess
            return False

    def has_strides_of(self, result: Any) -> bool:
        """Return whether each tensor of a result is laid out as the original's is, but for the gaps of a slice."""
        tensors, originals = outputs.tensors_in(result), outputs.tensors_in(self.result)
        return len(tensors) == len(originals) and all(map(_is_laid_out_like, tensors, originals))

    def rough_ratio(self, function: Callable[[], Any]) -> float:
        """Return a function's least time over the original's, from a few alternating calls."""
        least = [math.inf, math.inf]
        spent = 0.0
        for most_seconds in _SECONDS_AFTER_EACH_PAIR:
            for side, run in enumerate((self._run, function)):
                seconds = calling(run, 0)([()], time.perf_counter, self.device.wait)
                least[side] = min(least[side], seconds)
                spent += seconds
            if spent > most_seconds:
                break
        return least[1] / least[0]


def _is_laid_out_like(tensor: Tensor, original: Tensor) -> bool:
    """Return whether a tensor has the original's strides, or is contiguous where that is a slice of such a tensor."""
    strides = _strides(original)
    is_in_order = strides == sorted(strides, reverse=True) and 0 not in strides
    return _strides(tensor) == strides or bool(strides and is_in_order and _strides(tensor) and tensor.is_contiguous())


def _strides(tensor: Tensor) -> list[int]:
    """Return the strides that matter: those of a dense tensor's axes with more than one element."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return []
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
