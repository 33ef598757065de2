"""A function that does a whole training step, in a worker. It is timed as one pass, with gradients on.

A step moves its weights and its optimizer's state, and thousands of steps on one batch would drive those to values that
no training has, such as denormal numbers. So every slice starts from the state after the first step, and whenever the
subject is not running, the state is as it was found. Two sides can therefore share one model.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmark.base.errors import Unsupported, UsageError
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Flag
from benchmark.calls.cases import Case
from benchmark.calls.worker import outputs
from benchmark.calls.worker.inputs import duplicate
from benchmark.calls.worker.mutation import Copies, MutationWatch
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.calls.worker.program import Frame, calling
from benchmark.calls.worker.snapshot import Snapshot
from benchmark.correctness.worker import updates
from benchmark.measure.worker.subjects.base import Subject
from benchmark.measure.worker.timer import Workload
from benchmark.models.worker.training import StepWatch, leaves_of, weights_of, wrapped
from benchmark.process.messages import CaseFacts, Difference, Opened

_MOST_CALLS = 32  # in a slice
_COMPARED_STEPS = 3  # so that momentum shows
_PERTURBED_RUNS = 2
_ROUNDINGS = 2  # by which a perturbed run's weights are off


@dataclass
class _ScheduledWorkload(Workload):
    """Steps under a schedule that refuses to go past its end. A longer series of them starts over before that."""

    steps_left: int = 1  # in the schedule, after the first step

    def _times_us(self, calls: int, singly: bool) -> list[float]:
        times_us = []
        for made in range(0, calls, self.steps_left):
            times_us += super()._times_us(min(self.steps_left, calls - made), singly)
        return times_us


class _FirstStep(StepWatch):
    """Learns from a step which tensors it trains, and takes a snapshot of each before it changes."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[int, Tensor] = {}  # by id
        self.optimizers: list[Optimizer] = []
        self.snapshots: list[Snapshot] = []
        self.steps_left: list[int] = []  # in each schedule that has an end

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            super().watching(),
            wrapped(torch.autograd, "backward", self._see),
            wrapped(torch.autograd, "grad", self._see),
            wrapped(OneCycleLR, "get_lr", self._see_schedule),
        ):
            yield

    def _see_schedule(self, original: Any, schedule: OneCycleLR) -> Any:
        """Note how many steps a schedule has left, and return its learning rates."""
        self.steps_left.append(schedule.total_steps - schedule.last_epoch)
        return original(schedule)

    def _see(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Note the leaves of a backward pass, and then run it."""
        new = [leaf for leaf in leaves_of(outputs.tensors_in(args[:1] or kwargs)) if id(leaf) not in self.weights]
        self.weights |= {id(leaf): leaf for leaf in new}
        self.snapshots.append(Snapshot(new, is_complete=True, trains=True))
        return original(*args, **kwargs)

    def before_optimizer(self, optimizer: Optimizer) -> None:
        if not any(optimizer is known for known in self.optimizers):
            self.optimizers.append(optimizer)
            self.snapshots.append(Snapshot([optimizer], is_complete=True))


class StepSubject(Subject[Case]):
    """A call that runs backward by itself, and usually an optimizer. Its only pass goes by the name forward."""

    def __init__(self, case: Case, settings: Settings, seed: int, facts: CaseFacts | None = None) -> None:
        super().__init__(case, settings, seed, replace(facts or CaseFacts(), is_step=True, runs_users_code=True))
        if settings.backend != "eager":
            raise Unsupported("a whole training step takes no backend; call torch.compile on its model yourself")
        self.prepared = PreparedCall(case.calls, settings, seed, self.facts)
        self.rotation_calls = len(case.calls)
        self.facts.resolved = self.prepared.resolved()
        self._as_found: list[Snapshot] = []
        self._after_first: Snapshot | None = None
        self._weights: list[Tensor] = []
        # The other tensors that steps move, such as a moving average or a norm's statistics.
        self._followers: list[Tensor] | None = None
        self._steps_left: int | None = None  # after the first, if a schedule limits them

    def open(self, direction: str) -> Opened | None:
        if direction == "backward":
            return None
        self._begin(direction)
        first_us = self._make_first_step() if self._after_first is None else None
        mutated = self.facts.mutated or ()
        self._copies = Copies(self.prepared.inputs, mutated, self._bind, single=False, renew=self.facts.reshaped)
        self.workload = self._make_workload(
            self.prepared.function,
            self.prepared.loop,
            self._copies.frames,
            mode=self._from_second_step,
            restore=self._copies.restore if mutated else None,
        )
        if self._steps_left:
            self.workload = _ScheduledWorkload(**vars(self.workload), steps_left=self._steps_left)
        return self._describe_opened(self._time_first_call(first_us))._replace(most_calls=self._most_calls)

    @property
    def _most_calls(self) -> int:
        return 1 if self.workload.cold else max(_MOST_CALLS, self.rotation_calls)

    def _bind(self, turn: int, tensors: Sequence[Tensor]) -> Frame:
        """Return the arguments of one turn. An input requires a gradient only if its call says so."""
        specs = self.prepared.specs[turn]
        pairs = zip(tensors, specs, strict=True)
        return self.prepared.bind(turn, [t.detach().requires_grad_() if spec.grad else t for t, spec in pairs])

    def _fresh_frame(self) -> Frame:
        return self._bind(0, [duplicate(tensor) for tensor in self.prepared.inputs[0]])

    def _make_first_step(self) -> float:
        """Make the first step, learn what it changes, and put that back. Return its time in microseconds."""
        facts, first = self.facts, _FirstStep()
        tensors = [duplicate(tensor) for tensor in self.prepared.inputs[0]]
        frame = self._bind(0, tensors)
        roots = self.prepared.roots
        first.snapshots.append(Snapshot(roots, self.prepared.inputs[0], is_complete=True, trains=True))
        self._as_found = first.snapshots
        inputs = MutationWatch(tensors)
        results = []

        def call(*arguments: Any) -> None:
            results.append(self.prepared.function(*arguments))

        try:
            with first.watching():
                first_us = self._make_workload(call, calling(call, len(frame)), [frame], mode=self.recording).time(1)
            _require_gradients(first)
            self._steps_left = min(first.steps_left, default=None)
            given = {id(tensor) for tensor in outputs.tensors_in(frame)}
            trained = {id(weight): weight for optimizer in first.optimizers for weight in weights_of(optimizer)}
            self._weights = [weight for key, weight in (trained | first.weights).items() if key not in given]
            roots = [*roots, *first.optimizers, *self._weights]
            self._after_first = Snapshot(roots, self.prepared.inputs[0], is_complete=True, trains=True)
        finally:
            self._put_back()
        if facts.mutated is None:
            facts.mutated, facts.reshaped = inputs.mutated(), inputs.reshaped()
            facts.inputs = self.prepared.input_names()
            facts.flags.append(Flag.WHOLE_STEP)
            if self.settings.dtype != "float32" and all(weight.dtype == torch.float32 for weight in self._weights):
                facts.flags.append(Flag.UNCONVERTED)
            if not outputs.is_finite(results):
                facts.flags.append(Flag.NOT_FINITE)
            self._note_tf32(self._step_and_put_back)
        return first_us

    def _step_and_put_back(self) -> None:
        with self._from_second_step():
            self.prepared.function(*self._fresh_frame())

    def _put_back(self) -> None:
        """Restore the state as it was found. The earliest snapshot of a variable counts, so it comes last."""
        for snapshot in reversed(self._as_found):
            snapshot.restore()

    @contextlib.contextmanager
    def _from_second_step(self) -> Iterator[None]:
        """Run the block with gradients on, from the state after the first step, which has set the optimizer up."""
        assert self._after_first is not None
        self._after_first.restore()
        try:
            with self.recording():
                yield
        finally:
            self._put_back()

    def outputs(self) -> list[Tensor]:
        return self._outcome().flattened()

    def _outcome(self, perturbation: float = 0.0, variant: int = 0) -> updates.Outcome:
        """Make a few steps from the state as it was found, with each weight off by about this share of itself."""
        python_state = random.getstate()
        accelerators = [] if self.device.type == "cpu" else [torch.device(self.device.name)]
        try:
            with torch.random.fork_rng(accelerators, device_type=self.device.type if accelerators else "cuda"):
                possible = self._possible_followers() if self._followers is None else []
                self._perturb(perturbation, variant)
                before = [weight.detach().clone() for weight in self._weights]
                results, rate_factors = self._make_compared_steps()
            changes = [weight.detach() - old for weight, old in zip(self._weights, before, strict=True)]
            if not any(change.any() for change in changes):
                changes = [_gradient_of(weight) for weight in self._weights]
            successors = self._successors()
            if self._followers is None:
                self._followers = [tensor for tensor in possible if id(tensor) in successors]
            moved = [successors.get(id(tensor), tensor).detach().clone() for tensor in self._followers]
        finally:
            random.setstate(python_state)
            self._put_back()
        found = [tensor.detach().clone() for tensor in self._followers]
        changes += [new - old for new, old in zip(moved, found, strict=True)]
        return updates.Outcome(before + found, changes, results, rate_factors)

    def _possible_followers(self) -> list[Tensor]:
        """Return the floating tensors that are not trained, and that another step has to move as this one does.

        They are the parameters and buffers of modules, and any tensor that lies near a weight, as its average does.
        An optimizer's state is not among them, so a hand-written optimizer can be compared with one of torch's.
        """
        found = self._as_found[0]
        trained = {id(weight) for weight in self._weights}
        held = {id(t) for module in found.modules for t in (*module.parameters(False), *module.buffers(False))}
        others = [tensor for tensor in found.tensors if tensor.is_floating_point() and id(tensor) not in trained]
        averages = updates.ids_of_averages(others, found.containers, self._weights)
        return [tensor for tensor in others if id(tensor) in held or id(tensor) in averages]

    def _successors(self) -> dict[int, Tensor]:
        """Return the present form of each tensor that has been written to or replaced, by the id of the one found."""
        successors: dict[int, Tensor] = {}
        for change in self._as_found[0].changes():
            old, new = outputs.tensors_in(change.old), outputs.tensors_in(change.new)
            if len(old) == len(new):
                pairs = zip(old, new, strict=True)
                is_write = change.old is change.new
                successors |= {id(a): b for a, b in pairs if a.shape == b.shape and (is_write or a is not b)}
        return successors

    def _make_compared_steps(self) -> tuple[list[Tensor], Tensor]:
        """Make the steps from one seed, and return their results and `Outcome.rate_factors`."""
        rates: list[list[float]] = []  # of each step, for each group of each optimizer

        def note_rates(optimizer: Optimizer, *_: Any) -> None:
            rates[-1] += [group["lr"] for group in optimizer.param_groups if type(group.get("lr")) is float]

        torch.manual_seed(self.seed)
        random.seed(self.seed)
        results = []
        for _ in range(_COMPARED_STEPS):
            rates.append([])
            with self.recording(), register_optimizer_step_pre_hook(note_rates):
                result = self.prepared.function(*self._fresh_frame())
            results += [tensor.detach().clone() for tensor in outputs.plain(result)]
        factors = [last / first for first, last in zip(rates[0], rates[-1], strict=False) if first]
        return results, torch.tensor([min(factors), max(factors)] if factors else [], dtype=torch.float64)

    def _perturb(self, share: float, variant: int) -> None:
        if not share:
            return
        torch.manual_seed(variant)
        with torch.no_grad():
            for weight in self._weights:
                weight.add_(weight * torch.randn_like(weight), alpha=share)

    def difference_from(self, actual: Sequence[Tensor], rounding: Sequence[str]) -> Difference:
        """Judge another step's outputs against this one's. `rounding` names the dtypes that either computes in."""
        reference, candidate = self._outcome(), updates.Outcome.unflattened(actual)
        dtypes = [getattr(torch, name) for name in rounding]
        dtypes += [weight.dtype for weight in (*reference.before, *candidate.before)]
        epsilon = max(torch.finfo(dtype).eps for dtype in (torch.float64, *dtypes))
        if updates.are_identical(reference, candidate):
            return Difference(0.0, None)
        perturbed = [self._outcome(_ROUNDINGS * epsilon, variant) for variant in range(_PERTURBED_RUNS)]
        difference = updates.difference(reference, perturbed, candidate, epsilon)
        if difference.problem and self._draws_random_numbers():
            hint = "; if they only draw their random numbers differently, turn dropout off or pass --no-check"
            return difference._replace(problem=difference.problem + hint)
        return difference

    def _draws_random_numbers(self) -> bool:
        state = self.device.random_state()
        self._step_and_put_back()
        return self.device.has_drawn_since(state)


def _gradient_of(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight) if weight.grad is None else weight.grad.detach().to_dense().clone()


def _require_gradients(first: _FirstStep) -> None:
    """Raise `UsageError` if an optimizer holds none of the weights that backward has reached, and so did nothing."""
    for optimizer in first.optimizers:
        if not any(id(weight) in first.weights or weight.grad is not None for weight in weights_of(optimizer)):
            raise UsageError(
                f"the step's {type(optimizer).__name__} holds other weights than its model, so it updates nothing;"
                " make both in one file, and pass that with --load"
            )
