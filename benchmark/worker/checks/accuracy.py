"""How far a pass's results lie from a float64 run of the same call on the same values, and whether they are wrong.

An element is wrong only if rounding cannot explain it. Other right answers show what rounding can do there: eager's
own, eager's in float32, and float64's on inputs moved by one rounding step, which finds steps, kinks and ties.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.backends import Lowered
from benchmark.core.messages import Agreement, Difference
from benchmark.core.vocabulary import Flag
from benchmark.torch_private import map_tensors_of_module
from benchmark.worker.calls import backward, operators, outputs, values
from benchmark.worker.calls.inputs import memory_of
from benchmark.worker.calls.prepared import PreparedCall
from benchmark.worker.calls.program import define
from benchmark.worker.checks.distance import (
    CHUNK,
    allowance,
    chunks,
    difference,
    distance,
    how_far,
    is_inexact,
    output_name,
    tolerance_of,
    worst,
)

Change = Callable[[Tensor, int], Tensor]  # of an input, given its number

_MOST_TURNS = 8  # of a rotation that are checked
_MOST_NUDGES = 12
_NUDGE_STREAM = 307
_TIE = 1e-12  # parts equal integers, and changes no other order
# These round nothing, and return indices last. Another index is right only if it picks an equal value.
_SELECTING = {"argmax", "argmin", "argsort", "cummax", "cummin", "kthvalue", "max", "median", "min", "sort", "topk"}
_MARGIN = 2  # times the distance of another right answer from the reference
COPIES = 8  # times the inputs and outputs, to hold them in float64 beside the others


class Pass(NamedTuple):
    direction: str
    mode: Callable[[], Any]  # of the forward call, also where backward is checked
    lowered: Lowered | None  # None: it is eager
    note: Callable[[Flag], None]


def error(prepared: PreparedCall, checked: Pass) -> Difference:
    """Its `max_error` is the largest absolute difference."""
    last = len(prepared.calls) - 1
    turns = sorted({last * step // (_MOST_TURNS - 1) for step in range(_MOST_TURNS)})
    return worst([_Check(prepared, checked, turn).difference() for turn in turns])


class _Check:
    def __init__(self, prepared: PreparedCall, checked: Pass, turn: int) -> None:
        self.prepared, self.checked, self.turn = prepared, checked, turn
        self.gradients: tuple[Tensor, ...] | None = None
        self.has_random_weights = False
        self.on_integers = not any(map(is_inexact, prepared.inputs[turn])) and not prepared.modules
        self.eager = self._answers(eager=True)

    def difference(self) -> Difference:
        checked, agreement, names = self.checked, self.prepared.facts.agreement, self.prepared.names
        actual = self._answers(eager=False) if checked.lowered else self.eager
        if (form := difference(actual, self.eager, Agreement.SHAPE)).problem or agreement == Agreement.SHAPE:
            return form
        if not actual:
            checked.note(Flag.UNCHECKED)
        if all(rule and rule.exact for rule in map(operators.rule_of, names)):
            return _bitwise(actual, self.eager)
        selects = len(names) == 1 and bool(self.prepared.inputs[self.turn])
        selects = selects and not _SELECTING.isdisjoint(names[0].split(".")) and checked.direction == "forward"
        if selects and _picks_equals(self.prepared.inputs[self.turn][0], actual[-1], self.eager[-1]):
            actual = [*actual[:-1], self.eager[-1]]
        reference = self._reference()
        doubts = [
            _Doubts(*pair, agreement, self.prepared.facts.rounding)
            for pair in zip(actual, reference or self.eager, strict=True)
        ]
        for witnesses in [[self.eager]] if selects else self._witnesses(lambda: sum(map(len, doubts))):
            for witness in filter(None, witnesses):
                for doubt, tensor in zip(doubts, witness, strict=True):
                    doubt.allow_for(tensor)
        wrong = next((number for number, doubt in enumerate(doubts) if len(doubt)), None)
        largest = max((doubt.largest() for doubt in doubts), default=None)
        if wrong is None:
            return Difference(largest, None)
        return Difference(largest, doubts[wrong].problem(wrong, len(doubts), "float64" if reference else "eager"))

    def _reference(self) -> list[Tensor] | None:
        """None where eager has to stand in, which is no loss if all is integers."""
        if self.on_integers and not any(map(is_inexact, self.eager)):
            return None
        found = self._witness(widened(torch.float64))
        kinds = {tensor.dtype for tensor in found or () if is_inexact(tensor)}
        if found is None or (kinds and kinds.isdisjoint({torch.float64, torch.complex128})):
            self.checked.note(Flag.NO_FLOAT64)
            return None
        return found

    def _witnesses(self, in_doubt: Callable[[], int]) -> Iterator[list[list[Tensor] | None]]:
        """Other right answers, cheapest first, for as long as they settle anything."""
        yield [self.eager]
        if in_doubt() and any(t.is_floating_point() and t.itemsize < 4 for t in self.prepared.inputs[self.turn]):
            yield [self._witness(widened(torch.float32))]
        before, fruitless = in_doubt(), 0
        for trial in range(_MOST_NUDGES):
            # A few elements may stay in doubt by chance; many will not.
            if not before or fruitless >= (1 if before > 16 else 4):
                return
            yield [self._witness(_nudged(self.prepared.seed, trial, sign)) for sign in (1, -1)]
            fruitless, before = fruitless + (in_doubt() == before), in_doubt()

    def _witness(self, change: Change) -> list[Tensor] | None:
        """None if the call does not run on the changed inputs, or is then another call."""
        if self.has_random_weights:
            return None
        try:
            found = self._answers(eager=True, change=change)
        except Exception:
            return None
        if [t.shape for t in found] != [t.shape for t in self.eager]:
            return None
        if not self.on_integers:
            return found
        # Integers taken as reals can speak for real results and for indices, but not for integer arithmetic.
        pairs = zip(found, self.eager, strict=True)
        return [new if is_inexact(old) or new.dtype == old.dtype == torch.int64 else old for new, old in pairs]

    def _answers(self, eager: bool, change: Change | None = None) -> list[Tensor]:
        """Forward's results and the inputs that it mutates, or the inputs' gradients."""
        prepared, mutated = self.prepared, self.prepared.facts.mutated or ()
        tensors = [
            change(tensor, number) if change and (self.on_integers or is_inexact(tensor)) else tensor
            for number, tensor in enumerate(prepared.inputs[self.turn])
        ]
        lowered = None if eager else self.checked.lowered
        function, weights = lowered.function if lowered else prepared.function, prepared.weights(self.turn)
        if change and prepared.modules:
            function, weights = _with_changed_weights(prepared, weights, change)
        torch.manual_seed(prepared.seed)  # for the weights of a module
        state = torch.get_rng_state()
        if self.checked.direction == "forward":
            tensors = prepared.tracked(prepared.expendable(tensors))
            frame = prepared.bind(self.turn, tensors)
            self.has_random_weights = not torch.equal(state, torch.get_rng_state())
            with self.checked.mode():
                result = function(*(lowered.prepare(frame) if lowered else frame))
            return outputs.plain([result, *(tensors[number] for number in mutated)])
        grads = prepared.facts.grads or ()
        with self.checked.mode():
            graph = backward.Graph(tensors, grads, mutated, weights)
            frame = prepared.bind(self.turn, graph.inputs)
            self.has_random_weights = not torch.equal(state, torch.get_rng_state())
            results, gradients, targets = graph.frame(function(*frame), prepared.seed) or ((), (), ())
        self.gradients = self.gradients or gradients
        if change:
            gradients = tuple(given.to(result.dtype) for given, result in zip(self.gradients, results, strict=True))
        return outputs.plain(backward.engine_call()[0](results, gradients, targets)[: len(grads) + len(weights)])


def _with_changed_weights(prepared: PreparedCall, weights: list[Tensor], change: Change) -> tuple[Any, list[Tensor]]:
    """The call's function on copies of its modules, and their weights."""
    expression, parameters, names = prepared.program.source
    modules, weights, names = copy.deepcopy((prepared.modules, weights, names))
    numbers = itertools.count(len(prepared.specs[0]))
    for module in modules:
        map_tensors_of_module(module, lambda tensor: change(tensor, next(numbers)) if is_inexact(tensor) else tensor)
    return define(expression, parameters, names)[0], weights


def widened(dtype: torch.dtype) -> Change:
    def change(tensor: Tensor, number: int) -> Tensor:
        wide = dtype.to_complex() if tensor.is_complex() else dtype
        if tensor.layout != torch.strided:
            return tensor.to(wide, copy=True)
        return memory_of(tensor).to(wide, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return change


def _nudged(seed: int, trial: int, sign: int) -> Change:
    def change(tensor: Tensor, number: int) -> Tensor:
        wide = widened(torch.float64)(tensor, number)
        if wide.layout == torch.strided:
            memory = memory_of(wide)
            noise = values.noise(len(memory), seed, _NUDGE_STREAM + 31 * trial + number).to(memory.device).double()
            step = (2 * noise - 1) * sign
            memory.mul_(
                1 + (step * _MARGIN * torch.finfo(tensor.dtype).eps if is_inexact(tensor) else (1 + step) * _TIE)
            )
        return wide

    return change


def _picks_equals(tensor: Tensor, indices: Tensor, expected: Tensor) -> bool:
    """Whether the indices differ only among ties, along some dimension of the tensor or in its flat form."""
    if indices.dtype != torch.int64:
        return False
    (data,) = outputs.plain(tensor)
    for source, dim in [(data.flatten(), 0), *((data, dim) for dim in range(data.dim()))]:
        with contextlib.suppress(RuntimeError, IndexError):
            got, wanted = (
                source.gather(dim, index if index.dim() == source.dim() else index.unsqueeze(dim))
                for index in (indices, expected)
            )
            if not distance(got.double(), wanted.double()).any():
                return True
    return False


def _bitwise(actual: list[Tensor], expected: list[Tensor]) -> Difference:
    def bits(tensor: Tensor) -> Tensor:
        flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
        return flat.view(torch.uint8).reshape(-1, tensor.itemsize)

    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got is not wanted and not torch.equal(bits(got), bits(wanted)):
            differing = (bits(got) != bits(wanted)).any(1) & ~(got.isnan() & wanted.isnan()).reshape(-1)
            if wrong := int(differing.sum()):
                name, count = output_name(number, len(actual)), f"{wrong:,} of {got.numel():,} elements"
                problem = f"{name} is not bit-identical to eager's, in {count}"
                return Difference(difference(actual, expected).max_error, problem)
    return Difference(0.0, None)


class _Doubts:
    """The elements of one output that lie further from the reference than its dtype's tolerance."""

    def __init__(self, actual: Tensor, reference: Tensor, agreement: Agreement, rounding: str | None) -> None:
        if (tolerance := tolerance_of(actual.dtype, agreement)) and rounding:
            tolerance = max(tolerance, tolerance_of(getattr(torch, rounding), agreement))
        self._count, self._is_exact = actual.numel(), not tolerance
        self._magnitudes = agreement == Agreement.MAGNITUDES and not self._is_exact
        self._wide = torch.complex128 if actual.is_complex() else torch.float64 if tolerance else torch.int64
        # Below this a dtype loses digits, or a kernel may flush to zero.
        least = torch.finfo(actual.dtype).smallest_normal * tolerance if tolerance else 0
        self._settled = 0.0  # the largest error of the elements that are not in doubt
        found: list[tuple[Tensor, ...]] = []
        for number, (ours, theirs) in enumerate(chunks(actual, reference)):
            wanted = self._plain(theirs)
            error, allowed = distance(self._plain(ours), wanted, wanted.dtype), allowance(wanted, tolerance) + least
            far = error > allowed
            self._settle(error[~far])
            found.append((far.nonzero()[:, 0] + number * CHUNK, wanted[far], error[far], allowed[far]))
        self._places, self._wanted, self._distance, self._allowed = map(torch.cat, zip(*found, strict=True))

    def __len__(self) -> int:
        return len(self._places)

    def _plain(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._wide).abs() if self._magnitudes else tensor.to(self._wide)

    def _settle(self, distances: Tensor) -> None:
        self._settled = max(self._settled, float(distances.max()) if len(distances) else 0)

    def allow_for(self, witness: Tensor) -> None:
        """Clears the elements at which another right answer strays as far. Any index will do where it has another."""
        if not len(self):
            return
        strays = distance(self._plain(witness.reshape(-1)[self._places]), self._wanted, self._wanted.dtype)
        cleared = strays > 0 if self._is_exact else self._distance <= self._allowed + _MARGIN * strays
        if not self._is_exact:
            self._settle(self._distance[cleared])
        kept = [tensor[~cleared] for tensor in (self._places, self._wanted, self._distance, self._allowed)]
        self._places, self._wanted, self._distance, self._allowed = kept

    def largest(self) -> float:
        return max(self._settled, float(self._distance.max()) if len(self) else 0)

    def problem(self, number: int, count: int, reference: str) -> str:
        name, size = output_name(number, count), how_far(float(self._distance.max()))
        return f"{name} differs from {reference} {size}, in {len(self):,} of {self._count:,} elements"
