"""A rung in a worker: the plain call, with one layer added or taken away."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from benchmark.base.errors import Unsupported
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Agreement
from benchmark.base.worker import torch_private
from benchmark.calls.worker import outputs
from benchmark.calls.worker.program import define
from benchmark.commands.overhead.rungs import USER_RUNGS, RungCase
from benchmark.commands.overhead.worker.layers import LAYERS, CallLayer, CallSource, user_layer
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.process.messages import CaseFacts, Opened


class RungSubject(CallSubject):
    """One rung of a case, ready to be timed.

    `CallSubject` builds the inputs, restores those that the call mutates and lowers it; this changes the loop.
    """

    def __init__(self, case: RungCase, settings: Settings, seed: int, facts: CaseFacts | None = None) -> None:
        # As in a program that sets no mode: autograd is on, and no input asks for a gradient.
        sets_no_mode = settings.grad_mode == "off" and case.rung != "no_grad"
        super().__init__(case, replace(settings, grad_mode="record") if sets_no_mode else settings, seed, facts)
        self.rung, self._records = case.rung, settings.grad_mode == "record"
        if sets_no_mode:
            self.facts.grads = ()

    def open(self, direction: str) -> Opened | None:
        """Prepare the plain forward call, and apply the rung's layer to it."""
        opened = super().open("forward")
        assert opened is not None
        if self._records and not self.facts.grads:
            raise Unsupported("it has no gradient")
        layer = self._choose_layer()
        self.facts.runs_users_code |= self.rung in USER_RUNGS
        if layer.tensor is not None:
            self._require_shared_memory(layer.tensor)
            self.prepared.convert = layer.tensor
            self._open_forward(discovery_us=0.0)
        if layer.form is not None:
            function, loop = define(*layer.form.source())
            self.workload = replace(self.workload, function=function, loop=loop)
        if layer.context is not None:
            self.workload = replace(self.workload, mode=layer.context)
        if layer.rounds and self.facts.agreement == Agreement.VALUES:
            self.facts.agreement = Agreement.ROUNDED
        return opened._replace(first_us=self.workload.time(1))

    def _choose_layer(self) -> CallLayer:
        """Return the rung's layer. It is empty for the plain call, and for a rung that is only a setting."""
        if self.rung not in LAYERS and self.rung not in USER_RUNGS:
            return CallLayer()
        form = CallSource.of(self.prepared, self.case.op, self.workload)
        return LAYERS[self.rung](form) if self.rung in LAYERS else user_layer(USER_RUNGS[self.rung], form)

    def _require_shared_memory(self, convert: Callable[[Tensor], object]) -> None:
        """Refuse a conversion that copies a mutated input, since such an input is restored through its memory."""
        for number in self.facts.mutated or ():
            original = self.prepared.inputs[0][number]
            converted = convert(original)
            if not isinstance(converted, Tensor) or converted.data_ptr() != original.data_ptr():
                raise Unsupported("the call writes to an input, which cannot be restored once it is converted")

    def outputs(self) -> list[Tensor]:
        """Return the call's outputs as plain tensors, so that they can be compared with the plain call's."""
        tensors = super().outputs()
        with torch_private.without_subclass_hooks():
            return outputs.plain([tensor.as_subclass(Tensor) if _is_thin(tensor) else tensor for tensor in tensors])


def _is_thin(tensor: Tensor) -> bool:
    """Return whether a tensor is of a subclass that holds its own data, unlike one that wraps and dispatches."""
    return type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
