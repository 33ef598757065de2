"""The calls of a case made ready to run: their compiled function, their timed loop and their inputs."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from benchmark.base.dtypes import dtype_of
from benchmark.base.errors import TooLarge, Unsupported
from benchmark.base.settings import Settings
from benchmark.base.units import format_bytes
from benchmark.base.worker.torch_private import is_view
from benchmark.calls.forms import CallForm
from benchmark.calls.tensor_spec import T, storage_bytes, strides_of
from benchmark.calls.tree import Call, rotation_text, tensors_of, walk, with_tensors
from benchmark.calls.worker import backward, inputs, operators
from benchmark.calls.worker.outputs import tensors_in
from benchmark.calls.worker.program import Frame, Input, Program, Ready, define
from benchmark.calls.worker.resolve import resolve
from benchmark.calls.worker.set_up import SetUp
from benchmark.calls.worker.state import CallState
from benchmark.process.messages import CaseFacts
from benchmark.process.worker import heap
from benchmark.process.worker.devices import Device, device_for
from benchmark.process.worker.loading import TENSORS

# Sides in one process share equal inputs, so that where those lie in memory cannot favour one.
_shared: weakref.WeakValueDictionary[tuple[Any, ...], Tensor] = weakref.WeakValueDictionary()

# Below this a case is not worth the estimate; one that is wrong about it meets the process's own limit.
_NOTABLE_BYTES = 2**28
_USABLE_SHARE = 0.9  # of the free memory; the rest is left for what the estimate misses


def stop_sharing() -> None:
    """Give the calls that are prepared from now on inputs of their own."""
    _shared.clear()


class PreparedCall:
    """The calls of one case, ready to run: `function(*bind(turn, inputs[turn]))` makes one of them.

    `turn` is a call's place in the rotation, and so 0 for a single call. An input's `number` is its place in
    `specs[turn]`: first the call's own `T`s, and then the tensors that its lets have made.
    """

    convert: Callable[[Tensor], Any] | None = None  # what each input passes through on its way into a frame

    def __init__(self, calls: Sequence[Call], settings: Settings, seed: int, facts: CaseFacts) -> None:
        is_function = calls[0].form is CallForm.FUNCTION
        if is_function and operators.find(calls[0].op) is None:
            raise Unsupported(f"torch {torch.__version__} has no {calls[0].op}")
        self.seed = seed
        self.facts = facts
        self._settings = settings
        self._device = device_for(str(settings.device))
        self.calls = [resolve(call, settings) for call in calls]
        set_up_bytes = sum(storage_bytes(spec) for call in self.calls if call.lets for spec in tensors_of(call))
        _require_free(set_up_bytes, self._device, "the set-up")
        self._set_ups = [SetUp(call, settings, seed) for call in self.calls]
        self.specs = [set_up.specs for set_up in self._set_ups]
        self.modules = list(dict.fromkeys(module for set_up in self._set_ups for module in set_up.modules))
        self.names = [node.op for node in walk(self._set_ups[0].timed) if isinstance(node, Call)]  # of its operators
        self.program = Program([set_up.timed for set_up in self._set_ups])
        self.rule = operators.rule_of(self.calls[0].op) if is_function else None
        if self.rule and self.rule.unavailable and (reason := self.rule.unavailable(self._device.type)):
            raise Unsupported(reason)
        self.has_setup = bool(self.rule and self.rule.setup)
        self.has_state = self.has_setup or bool(self.modules)
        self.function, self.loop = self.program.function, self.program.loop
        if self.has_setup:  # the rule's function only builds what is timed, and `bind` puts that in the frame
            self.function, self.loop = define("step()", ["step"], {})
        self.require_memory(copies=1, what="the case")

    @cached_property
    def state(self) -> CallState:
        """What the call carries over in the user's functions and objects. Torch's own operators have no such state."""
        nodes = [node for call in self.calls for node in walk(call) if isinstance(node, Call)]
        if self.has_setup or not any(operators.is_users(node.op) for node in nodes):
            return CallState([])
        return CallState(self.roots)

    @property
    def roots(self) -> list[Any]:
        """The functions and objects that the call uses, apart from its inputs."""
        made = [node.value for set_up in self._set_ups for node in walk(set_up.timed) if isinstance(node, Ready)]
        return [*self.program.source[2].values(), *made]

    def call_on_copies(self) -> Any:
        """Make the first call of the rotation, on copies of the inputs that it mutates, and return its result."""
        return self.function(*self.bind(0, self.expendable(self.inputs[0])))

    @cached_property
    def inputs(self) -> list[list[Tensor]]:
        """The inputs of each call of the rotation. Nothing writes to these once the call's mutations are known."""
        return [[self._input(turn, number) for number in range(len(specs))] for turn, specs in enumerate(self.specs)]

    def _input(self, turn: int, number: int, built: Tensor | None = None) -> Tensor:
        """Return an input: the one that another side shares, else `built`, else a new one.

        Nothing is shared until the first call has shown which inputs it mutates.
        """
        spec = self.specs[turn][number]._with(grad=None)
        set_up = self._set_ups[turn]
        can_share = self.facts.mutated is not None
        key = (spec, self._device.name, self.seed, number, set_up.origins.get(number))
        tensor = _shared.get(key, built) if can_share else built
        if tensor is None:
            tensor = set_up.tensors.get(number)
        if tensor is None:
            tensor = inputs.build(spec, self._device.name, self.seed, number)
        return _shared.setdefault(key, tensor) if can_share else tensor

    def share_inputs(self) -> None:
        """Share the inputs with other sides, once the first call has shown what it mutates.

        The inputs that it has mutated are built again first.
        """
        if not self._set_ups[0].tensors.keys().isdisjoint(self.facts.mutated or ()):
            self._set_ups[0].tensors = SetUp(self.calls[0], self._settings, self.seed).tensors
        for number in self.facts.mutated or ():
            self.inputs[0][number] = torch.empty(0)
            _require_free(2 * storage_bytes(self.specs[0][number]), self._device, "restoring the input")
            self.inputs[0][number] = self._input(0, number)
        for turn, tensors in enumerate(self.inputs):
            tensors[:] = [self._input(turn, number, built) for number, built in enumerate(tensors)]

    def input_names(self) -> tuple[str, ...]:
        """Return what to call each input in a message: `input 0`, or the text of the let that made it."""
        set_up = self._set_ups[0]
        return tuple(
            f"input {number}" if number < len(tensors_of(self.calls[0])) else set_up.origins[number].rpartition(" ")[0]
            for number in range(len(set_up.specs))
        )

    def fixed_inputs(self) -> tuple[int, ...]:
        """Return the numbers of the inputs that `drawn_again` cannot give other values."""
        return tuple(
            number
            for number, spec in enumerate(self.specs[0])
            if any(number in set_up.consumed or number in set_up.tensors for set_up in self._set_ups)
            or spec.values in TENSORS
            or self.inputs[0][number].layout != torch.strided
        )

    def consumed_inputs(self) -> set[int]:
        """Return the numbers of the inputs from which the set-up made something else."""
        return self._set_ups[0].consumed

    def timed_inputs(self) -> list[int]:
        """Return the numbers of the inputs that the timed part uses."""
        return sorted({node.number for node in walk(self._set_ups[0].timed) if isinstance(node, Input)})

    def drawn_again(self, turn: int, number: int, variant: int) -> Tensor:
        """Return an input with other values from the same domain."""
        return inputs.build(self.specs[turn][number], self._device.name, self.seed, inputs.stream_of(number, variant))

    def made_again(self, turn: int, variant: int) -> dict[int, Tensor]:
        """Return the inputs that the set-up makes or consumes, by number, from another set of values."""
        set_up = self._set_ups[turn]
        if not (set_up.tensors or set_up.consumed):
            return {}
        again = SetUp(self.calls[turn], self._settings, self.seed, variant)
        return {number: self.drawn_again(turn, number, variant) for number in set_up.consumed} | again.tensors

    @property
    def refuses_gradients(self) -> bool:
        """Whether the call is an operator of the catalogue whose floating inputs all have `grad=False`."""
        floating = [spec for spec in self.specs[0] if dtype_of(spec.dtype).kind in ("float", "complex")]
        is_plain = self.rule is not None and not self.has_state and not any(map(operators.is_users, self.names))
        return is_plain and bool(floating) and all(spec.grad is False for spec in floating)

    def weights(self, turn: int) -> list[Tensor]:
        """Return the parameters of the call's modules that get a gradient."""
        weights = (weight for module in self._set_ups[turn].modules for weight in module.parameters())
        return [weight for weight in dict.fromkeys(weights) if weight.requires_grad]

    def made_inputs(self, numbers: Sequence[int]) -> tuple[str, ...]:
        """Return, as text, the origin of each of these inputs that the set-up made."""
        return tuple(self._set_ups[0].origins[number] for number in numbers if number in self._set_ups[0].origins)

    def require_memory(self, copies: int, what: str) -> None:
        """Raise `TooLarge` unless `copies` times the inputs and outputs fit in the free memory."""
        size = sum(storage_bytes(spec) for specs in self.specs for spec in specs)
        if size * copies >= _NOTABLE_BYTES:
            _require_free(copies * (size + self._allocated_bytes()), self._device, what)

    def _allocated_bytes(self) -> int:
        """Estimate what a call allocates: by its rule's formula, or else as the size of its outputs."""
        if self.rule and self.rule.memory:
            with contextlib.suppress(LookupError, AttributeError, TypeError):  # arguments that it does not foresee
                return self.rule.memory(self.calls[0])
        return _output_bytes(self.specs[0], lambda meta: self.function(*self.bind(0, meta)))

    def bind(self, turn: int, tensors: Sequence[Tensor]) -> Frame:
        """Return the frame that makes call number `turn` on these inputs: the arguments of `function`."""
        frame = self.program.frame(turn, [*map(self.convert, tensors)] if self.convert else tensors)
        return (self.program.function(*frame),) if self.has_setup else frame

    def expendable(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the inputs, with a copy for each that the call mutates."""
        mutated = self.facts.mutated or ()
        return [inputs.duplicate(tensor) if number in mutated else tensor for number, tensor in enumerate(tensors)]

    def tracked(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the inputs as forward gets them: under the grad mode `record`, some require a gradient."""
        grads = self.facts.grads or () if self._settings.grad_mode == "record" else ()
        with torch.enable_grad():
            return [
                backward.tracked(tensor, number in (self.facts.mutated or ())) if number in grads else tensor
                for number, tensor in enumerate(tensors)
            ]

    def resolved(self) -> str:
        """Return the case's text with every dtype, range of values and `grad` filled in."""
        grads = self.facts.grads or ()
        specs = ([spec._with(grad=n in grads) for n, spec in enumerate(turn)] for turn in self.specs)
        return rotation_text([with_tensors(*pair) for pair in zip(self.calls, specs, strict=True)])


def _require_free(needed: int, device: Device, what: str) -> None:
    """Raise `TooLarge` if `needed` bytes do not fit on the device. `what` says what needs them."""
    if needed < _NOTABLE_BYTES:
        return
    heap.return_pages()
    free = device.free_bytes()
    if free is not None and needed > free * _USABLE_SHARE:
        raise TooLarge(f"{what} needs {format_bytes(needed)} of memory, and {format_bytes(free)} is free")


def _output_bytes(specs: Sequence[T], run: Callable[[list[torch.Tensor]], Any]) -> int:
    """Estimate the size of a call's outputs by running it on meta tensors, or else as that of its largest input."""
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
