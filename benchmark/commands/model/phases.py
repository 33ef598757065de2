"""Splits a step into its phases, and into totals that add up to its time without the profiler.

The profiler makes a step longer, by about the same time for each event that it records. So the difference between a
profiled and an unprofiled step is taken off each part by its number of events. Say that a step takes 10 ms, and 12 ms
under the profiler, and that the optimizer has a quarter of the events: its 4 ms become 3.5 ms. A difference that the
events cannot explain is the machine's noise, and is taken off all parts in proportion.

Two stretches of a training step need no such estimate, since a clock has timed them in the unprofiled steps: loading
data, and on a CPU the optimizer's `step()`. They are taken out of both steps before the rest is split.

The totals thus add up by construction. Each keeps its time under the profiler beside it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from benchmark.analysis.stats import tidy
from benchmark.base.settings import PASSES
from benchmark.dumps.attribution import Attribution
from benchmark.dumps.events import Column, Events
from benchmark.dumps.intervals import surrounding
from benchmark.dumps.steps import PHASES, phases_of
from benchmark.models.cases import BACKWARD_LABEL, CLOSURE_LABEL, OPTIMIZER_LABEL
from benchmark.models.step_times import StepTime
from benchmark.process.messages import OperatorCall
from benchmark.results.rows.profile import PhaseTotal

Shape = tuple[int, ...]

LOADING = "loading data"
OUTSIDE = "outside operators"

_OPTIMIZER = PHASES.index("optimizer")
_ORDER = (*PASSES, *PHASES)
_LEAST_KEPT = 0.5  # of a part's profiled time; one with many very short events would else be corrected to nothing
_MOST_EVENT_US = 5.0  # recording an event costs about a microsecond; what is far beyond that has another cause
# The operators with which a hand-written update ends: those that work in place, and a subtraction into a new tensor.
_UPDATES = re.compile(
    r"aten::(?!(?:detach|requires_grad|normal|uniform|random|bernoulli|squeeze|unsqueeze)_)(\w+_|sub)"
)


class OptimizerSteps(NamedTuple):
    """What optimizers' steps hold under the profiler, without their closures."""

    length_us: float = 0.0
    operators_us: float = 0.0


def _labels(events: Events, name: str) -> Column:
    return np.flatnonzero(events.named(name.__eq__))


def _is_inside(events: Events, spans: Column, label: str) -> Column:
    labels = _labels(events, label)
    return surrounding(events, labels, spans) >= 0 if len(labels) else np.zeros(len(spans), bool)


def _is_optimizers_own(events: Events, attribution: Attribution) -> Column:
    """Return whether each span lies in an optimizer's step, and not in its closure."""
    spans = attribution.spans
    return _is_inside(events, spans, OPTIMIZER_LABEL) & ~_is_inside(events, spans, CLOSURE_LABEL)


def optimizer_steps(events: Events, attribution: Attribution) -> OptimizerSteps:
    """Return the profiled time of the stretches that the optimizers' clock covers."""
    steps_ns, closures_ns = (events.length(_labels(events, name)).sum() for name in (OPTIMIZER_LABEL, CLOSURE_LABEL))
    operators_ns = events.length(attribution.spans[_is_optimizers_own(events, attribution)]).sum()
    return OptimizerSteps(float(steps_ns - closures_ns) / 1000, float(operators_ns) / 1000)


def extend_backward(events: Events, attribution: Attribution) -> None:
    """Count all that `backward()` does as backward, also outside autograd's nodes, as when DDP copies its buckets."""
    attribution.backward[_is_inside(events, attribution.spans, BACKWARD_LABEL)] = True


def training_phases(events: Events, attribution: Attribution, begins_with_update: bool) -> Column:
    """Return the index into PHASES of each span of a whole training step, or -1.

    The optimizer's phase is its step without its closure, and what leads there from backward, such as clipping the
    gradients. Without an optimizer, it is the hand-written update that follows backward.
    """
    spans = attribution.spans
    phase = phases_of(events, attribution)
    in_optimizer = _is_inside(events, spans, OPTIMIZER_LABEL)
    is_own_work = _is_optimizers_own(events, attribution) & ~attribution.backward
    phase[is_own_work] = _OPTIMIZER
    ends_update = is_own_work if in_optimizer.any() else events.named(_UPDATES.fullmatch, spans)
    is_forward = np.isin(spans, attribution.forward[attribution.backward])
    since_backward: list[int] | None = [] if begins_with_update else None  # None once a forward pass has begun
    for span in np.argsort(events.start[spans], kind="stable").tolist():
        if attribution.backward[span]:
            since_backward = []
        elif is_forward[span] or (in_optimizer[span] and not is_own_work[span]):
            since_backward = None
        elif since_backward is not None:
            since_backward.append(span)
            if ends_update[span]:
                phase[since_backward] = _OPTIMIZER
                since_backward = []
    return phase


def remove_evaluations(
    phase: Column, events: Events, attribution: Attribution, calls: Sequence[OperatorCall], weight_shapes: Set[Shape]
) -> None:
    """Take the optimizer's phase from what only happens to run between backward and its step, such as a metric.

    That is any call inside a model, or on a matrix that has no weight's sizes. `Events.inputs` points into `calls`.
    """
    spans = attribution.spans
    in_optimizer = _is_inside(events, spans, OPTIMIZER_LABEL)
    if not in_optimizer.any():  # a hand-written update may compute anything
        return
    weight_sizes = set(map(_sizes, weight_shapes))
    for span in np.flatnonzero((phase == _OPTIMIZER) & ~in_optimizer).tolist():
        call = calls[events.inputs[spans[span]]]
        other_sizes = set(map(_sizes, _tensor_shapes(call))) - weight_sizes
        if call.place.module or any(len(sizes) > 1 for sizes in other_sizes):
            phase[span] = -1


def _sizes(shape: Shape) -> Shape:
    """Return what a transposed or squeezed view keeps of a shape."""
    return tuple(sorted(size for size in shape if size > 1))


def add_later_updates(
    phase: Column, events: Events, attribution: Attribution, calls: Sequence[OperatorCall], weight_shapes: Set[Shape]
) -> None:
    """Give the optimizer's phase to what goes on with the weights after it, such as a moving average or a clamp.

    Such spans follow it without a break, take only scalars and tensors of the weights' shapes, and end with an update.
    `Events.inputs` points into `calls`.
    """
    spans = attribution.spans
    is_pass = attribution.backward | np.isin(spans, attribution.forward[attribution.backward])
    is_update = events.named(_UPDATES.fullmatch, spans)
    in_order = np.argsort(events.start[spans], kind="stable").tolist()
    since_update: list[int] | None = None  # None once other work has begun
    for span in in_order * 2:  # a traced step ends with its optimizer, so what follows that is at its start
        shapes = _tensor_shapes(calls[events.inputs[spans[span]]])
        if phase[span] == _OPTIMIZER:
            since_update = []
        elif is_pass[span] or not shapes <= weight_shapes:
            since_update = None
        elif since_update is not None:
            since_update.append(span)
            if is_update[span] and shapes:
                phase[since_update] = _OPTIMIZER
                since_update = []


def _tensor_shapes(call: OperatorCall) -> set[Shape]:
    """Return the shapes of a call's tensors that have dimensions, including those in lists."""
    of_arguments = [shape if shape and isinstance(shape[0], list) else [shape] for shape in call.shapes]
    return {tuple(shape) for listed in of_arguments for shape in listed if shape}


def part_name(phase: str | None, direction: str) -> str:
    """Return the total that one pass of a row counts in: its phase, or else the pass."""
    return phase or direction


def events_by_part(events: Events, attribution: Attribution, phase: Column) -> Counter[str]:
    """Count the events whose recording has slowed each part, outside the optimizers' steps.

    Half the cost of an outermost event lies outside it.
    """
    inner = attribution.outermost[attribution.outermost >= 0]
    counts = np.bincount(np.searchsorted(attribution.spans, inner), minlength=len(attribution.spans)) - 0.5
    is_counted = ~_is_optimizers_own(events, attribution)
    by_part: Counter[str] = Counter({OUTSIDE: is_counted.sum() / 2})
    for number, name in [(-1, None), *enumerate(PHASES)]:
        for is_backward, direction in enumerate(PASSES):
            is_of_part = (phase == number) & (attribution.backward == is_backward)
            by_part[part_name(name, direction)] += counts[is_of_part & is_counted].sum()
    return by_part


def phase_totals(
    operators_us: Mapping[str, float],
    events: Mapping[str, float],
    step: StepTime,
    profiled_us: float | None,
    profiled_optimizer: OptimizerSteps | None = None,
) -> list[PhaseTotal]:
    """Return the parts of an unprofiled step.

    `operators_us` and `events` are by part, under the profiler. `profiled_us` is the length of a profiled step without
    loading. It is None for an accelerator's kernels, which the profiler does not slow: the rest is then idle time.
    """
    profiled = {name: operators_us[name] for name in _ORDER if name in operators_us}
    busy_us = sum(profiled.values())
    if profiled_us is None:
        clocked = {LOADING: min(step.loading_us, max(step.wall_us - busy_us, 0))}
        times = profiled | {OUTSIDE: max(step.wall_us - clocked[LOADING] - busy_us, 0)}
    else:
        optimizer = profiled_optimizer or OptimizerSteps()
        clocked = {"optimizer": step.optimizer_us, LOADING: step.loading_us}
        profiled[OUTSIDE] = max(profiled_us - busy_us - (optimizer.length_us - optimizer.operators_us), 0)
        rest = dict(profiled)
        if "optimizer" in rest:
            rest["optimizer"] = max(rest["optimizer"] - optimizer.operators_us, 0)
        times = _without_overhead(rest, events, step.wall_us - sum(clocked.values()))
    scale = max(step.wall_us - sum(clocked.values()), 0) / (sum(times.values()) or 1)
    times = {
        name: times.get(name, 0) * scale + clocked.get(name, 0)
        for name in (*_ORDER, OUTSIDE, LOADING)
        if name in times or clocked.get(name)
    }
    return [
        PhaseTotal(
            name=name,
            wall_us=tidy(time),
            share=tidy(time / step.wall_us),
            profiled_us=tidy(profiled[name]) if name in profiled else None,
        )
        for name, time in times.items()
    ]


def _without_overhead(profiled: Mapping[str, float], events: Mapping[str, float], wall_us: float) -> dict[str, float]:
    """Take what the profiler has added to `wall_us` off the parts, as far as their events explain it."""
    added_us = max(sum(profiled.values()) - wall_us, 0)
    event_us = min(added_us / max(sum(events.values()), 1), _MOST_EVENT_US)
    return {name: max(time - event_us * events.get(name, 0), time * _LEAST_KEPT) for name, time in profiled.items()}
