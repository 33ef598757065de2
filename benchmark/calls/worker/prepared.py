"""The calls of a case made ready to run: their function and their inputs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from benchmark.base.errors import TooLarge, Unsupported
from benchmark.base.settings import Settings
from benchmark.base.units import format_bytes
from benchmark.base.worker.torch_private import is_view
from benchmark.calls.forms import CallForm
from benchmark.calls.tensor_spec import T, storage_bytes, strides_of
from benchmark.calls.tree import Call, rotation_text, tensors_of, walk, with_tensors
from benchmark.calls.worker import backward, inputs, operators
from benchmark.calls.worker.outputs import tensors_in
from benchmark.calls.worker.program import Frame, Input, Program, define
from benchmark.calls.worker.resolve import resolve
from benchmark.calls.worker.set_up import SetUp
from benchmark.process.messages import CaseFacts
from benchmark.process.worker import heap
from benchmark.process.worker.devices import Device, device_for
from benchmark.process.worker.loading import TENSORS

# Sides in one process share equal inputs, so that where those lie in memory cannot favour one.
_shared: weakref.WeakValueDictionary[tuple[Any, ...], Tensor] = weakref.WeakValueDictionary()

# Below this a case is not worth the estimate; one that is wrong about it meets the process's own limit.
_NOTABLE_BYTES = 2**28
_USABLE_SHARE = 0.9


def stop_sharing() -> None:
    """Calls that are prepared from now on get inputs of their own."""
    _shared.clear()


class PreparedCall:
    convert: Callable[[Tensor], Any] | None = None  # what each input passes through on its way into a frame

    def __init__(self, calls: Sequence[Call], settings: Settings, seed: int, facts: CaseFacts) -> None:
        is_function = calls[0].form is CallForm.FUNCTION
        if is_function and operators.find(calls[0].op) is None:
            raise Unsupported(f"torch {torch.__version__} has no {calls[0].op}")
        self.seed, self.facts, self._settings = seed, facts, settings
        self._device = device_for(str(settings.device))
        self.calls = [resolve(call, settings) for call in calls]
        written = sum(storage_bytes(spec) for call in self.calls if call.lets for spec in tensors_of(call))
        _require_free(written, self._device, "the set-up")
        self._set_ups = [SetUp(call, settings, seed) for call in self.calls]
        self.specs = [one.specs for one in self._set_ups]
        self.modules = list(dict.fromkeys(module for one in self._set_ups for module in one.modules))
        self.names = [node.op for node in walk(self._set_ups[0].timed) if isinstance(node, Call)]  # of its operators
        self.program = program = Program([one.timed for one in self._set_ups])
        self.rule = operators.rule_of(self.calls[0].op) if is_function else None
        if self.rule and self.rule.unavailable and (reason := self.rule.unavailable(self._device.type)):
            raise Unsupported(reason)
        self.has_setup = bool(self.rule and self.rule.setup)
        self.has_state = self.has_setup or bool(self.modules)
        self.function, self.loop = (
            define("step()", ["step"], {}) if self.has_setup else (program.function, program.loop)
        )
        self.require_memory(copies=1, what="the case")

    @cached_property
    def inputs(self) -> list[list[Tensor]]:
        """For each call of the rotation. Nothing writes to these once the call's mutations are known."""
        return [[self._input(turn, number) for number in range(len(specs))] for turn, specs in enumerate(self.specs)]

    def _input(self, turn: int, number: int, built: Tensor | None = None) -> Tensor:
        spec, made = self.specs[turn][number]._with(grad=None), self._set_ups[turn]
        key = (spec, self._device.name, self.seed, number, made.origins.get(number))
        tensor = built if self.facts.mutated is None else _shared.get(key, built)
        if tensor is None:
            tensor = made.tensors[number] if number in made.tensors else inputs.build(*key[:4])
        return tensor if self.facts.mutated is None else _shared.setdefault(key, tensor)

    def share_inputs(self) -> None:
        """Once the first call has shown what it mutates. Those inputs are built again."""
        if not self._set_ups[0].tensors.keys().isdisjoint(self.facts.mutated or ()):
            self._set_ups[0].tensors = SetUp(self.calls[0], self._settings, self.seed).tensors
        for number in self.facts.mutated or ():
            self.inputs[0][number] = torch.empty(0)
            _require_free(2 * storage_bytes(self.specs[0][number]), self._device, "restoring the input")
            self.inputs[0][number] = self._input(0, number)
        for turn, tensors in enumerate(self.inputs):
            tensors[:] = [self._input(turn, number, built) for number, built in enumerate(tensors)]

    def input_names(self) -> tuple[str, ...]:
        made = self._set_ups[0]
        return tuple(
            f"input {number}" if number < len(tensors_of(self.calls[0])) else made.origins[number].rpartition(" ")[0]
            for number in range(len(made.specs))
        )

    def fixed_inputs(self) -> tuple[int, ...]:
        """Those that `drawn_again` cannot serve."""
        return tuple(
            number
            for number, spec in enumerate(self.specs[0])
            if any(number in made.consumed or number in made.tensors for made in self._set_ups)
            or spec.values in TENSORS
            or self.inputs[0][number].layout != torch.strided
        )

    def consumed_inputs(self) -> set[int]:
        """Those that something else was made from."""
        return self._set_ups[0].consumed

    def timed_inputs(self) -> list[int]:
        """Those that the timed part names."""
        return sorted({node.number for node in walk(self._set_ups[0].timed) if isinstance(node, Input)})

    def drawn_again(self, turn: int, number: int, variant: int) -> Tensor:
        """An input with other values from the same domain."""
        return inputs.build(self.specs[turn][number], self._device.name, self.seed, inputs.stream_of(number, variant))

    def made_again(self, turn: int, variant: int) -> dict[int, Tensor]:
        """Return the inputs that the set-up makes or consumes, by number, from another set of values."""
        made = self._set_ups[turn]
        if not (made.tensors or made.consumed):
            return {}
        again = SetUp(self.calls[turn], self._settings, self.seed, variant)
        return {number: self.drawn_again(turn, number, variant) for number in made.consumed} | again.tensors

    def weights(self, turn: int) -> list[Tensor]:
        """Of its modules, those that get a gradient."""
        found = (weight for module in self._set_ups[turn].modules for weight in module.parameters())
        return [weight for weight in dict.fromkeys(found) if weight.requires_grad]

    def made_inputs(self, numbers: Sequence[int]) -> tuple[str, ...]:
        """Those among them that the set-up made, as text."""
        return tuple(self._set_ups[0].origins[number] for number in numbers if number in self._set_ups[0].origins)

    def require_memory(self, copies: int, what: str) -> None:
        """`copies`: how many times the size of the inputs and outputs."""
        size = sum(storage_bytes(spec) for specs in self.specs for spec in specs)
        if size * copies >= _NOTABLE_BYTES:
            results = _output_bytes(self.specs[0], lambda meta: self.function(*self.bind(0, meta)))
            _require_free(copies * (size + results), self._device, what)

    def bind(self, turn: int, tensors: Sequence[Tensor]) -> Frame:
        frame = self.program.frame(turn, [*map(self.convert, tensors)] if self.convert else tensors)
        return (self.program.function(*frame),) if self.has_setup else frame

    def expendable(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The inputs, with a copy for each that the call mutates."""
        mutated = self.facts.mutated or ()
        return [inputs.duplicate(tensor) if number in mutated else tensor for number, tensor in enumerate(tensors)]

    def tracked(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The inputs as forward gets them: under `record`, some require a gradient."""
        grads = self.facts.grads or () if self._settings.grad_mode == "record" else ()
        with torch.enable_grad():
            return [
                backward.tracked(tensor, number in (self.facts.mutated or ())) if number in grads else tensor
                for number, tensor in enumerate(tensors)
            ]

    def resolved(self) -> str:
        grads = self.facts.grads or ()
        specs = ([spec._with(grad=n in grads) for n, spec in enumerate(turn)] for turn in self.specs)
        return rotation_text([with_tensors(*pair) for pair in zip(self.calls, specs, strict=True)])


def _require_free(needed: int, device: Device, what: str) -> None:
    """Refuses what cannot fit, before it allocates."""
    if needed < _NOTABLE_BYTES:
        return
    heap.return_pages()
    free = device.free_bytes()
    if free is not None and needed > free * _USABLE_SHARE:
        raise TooLarge(f"{what} needs {format_bytes(needed)} of memory, and {format_bytes(free)} is free")


def _output_bytes(specs: Sequence[T], run: Callable[[list[torch.Tensor]], Any]) -> int:
    """By running the call on tensors that have no data; failing that, the size of the largest input."""
    try:
        blanks = [
            torch.empty_strided(spec.shape, strides_of(spec), dtype=inputs.torch_dtype(spec.dtype), device="meta")
            for spec in specs
        ]
        with torch.no_grad():
            outputs = tensors_in(run(blanks))
    except Exception:
        return max(map(storage_bytes, specs), default=0)
    return sum(output.nbytes for output in outputs if not is_view(output) and not any(output is t for t in blanks))
