"""Profiles whole training steps: those of a running script, or of a function that does one.

After a warm-up there are four stages, each on steps of its own:

    1. time consecutive steps without the profiler
    2. profile some steps, for the operators' times
    3. profile one with shapes and places
    4. profile one while its work is counted

The timing comes first and in one piece. Reading a profile pauses the loop, in which a loader's workers would get ahead
and hide the wait for data. A script that ends too soon is run again for the stages that are left.
"""

from __future__ import annotations

import contextlib
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from benchmark.base.errors import UsageError
from benchmark.base.units import format_bytes
from benchmark.base.worker import torch_private
from benchmark.commands.model.worker.tracer import Tracer, operator_names
from benchmark.models.step_times import ordinary, typical_us
from benchmark.models.worker.models import has_unaligned_weights, module_names
from benchmark.models.worker.script_processes import rank_count
from benchmark.models.worker.scripts import ScriptEnded, Steps, Training, run_function, run_script
from benchmark.models.worker.training import weights_of
from benchmark.process.messages import ModelProfile, ProfileOptions, StepTrace, TrainingFacts
from benchmark.process.requests import ProfileScript
from benchmark.process.worker import heap, host
from benchmark.process.worker.devices import device_for

_TIMING_SECONDS = 3.0
_LEAST_TIMED = 3  # so that a step with an evaluation in it stands out
_MOST_TIMED = 200
_TRACING_US = 2e6
_LEAST_TRACED = 2  # after the first
_MOST_TRACED = 15
# A step with more events than this is profiled once, and without shapes: each event takes about a kilobyte.
_MOST_EVENTS = 300_000
_PROFILE_BYTES_A_NODE = 30_000  # about ten events, forward and backward, in the profiler and in two processes
_DESCRIBING_TRIES = 2  # the first may fall on a step that logs or evaluates
_WARMING_SHARE = 1 / 3  # of the steps of a short script


def profile_function(step: Callable[[], Any], sampling: ProfileOptions) -> ModelProfile:
    """Profile a function that does a whole step."""
    return run_function(step, lambda training: _Stages(training, sampling.runs, sampling.warmup, None).run())


def profile_script(request: ProfileScript, reply: Callable[[Any], NoReturn]) -> NoReturn:
    """Profile a script's steps, and pass the `ModelProfile` to `reply`."""
    run_script(
        request.case,
        request.settings,
        lambda script: _Stages(script, request.sampling.runs, request.sampling.warmup, request.begun).run(),
        reply,
    )


class _Stages:
    """The driver of one run. `begun` is what earlier runs of a short script have measured."""

    def __init__(self, training: Training, runs: int | None, warmup: int | None, begun: ModelProfile | None) -> None:
        self._training = training
        self._runs = runs
        self._warmup = warmup
        self._profile = begun or ModelProfile(1)
        self._facts = self._profile.training = self._profile.training or TrainingFacts()
        self._has_traced = False

    def run(self) -> Steps[ModelProfile]:
        """Go through the stages that are left, for as long as the steps last, and return the profile."""
        facts, training = self._facts, self._training
        stages = [self._time, self._trace, self._describe, self._count_work]
        try:
            yield from self._warm_up()
            while facts.stages_done < len(stages) and self._steps_left > 0:
                yield from stages[facts.stages_done]()
                facts.stages_done = len(stages) if facts.is_too_long else facts.stages_done + 1
        except ScriptEnded as ended:
            if ended.is_failure or training.steps < 2:
                raise
            facts.script_steps = training.steps
        facts.is_complete = facts.stages_done == len(stages)
        facts.device = str(training.device)
        facts.is_as_under_torchrun = training.is_as_under_torchrun
        facts.threads = torch.get_num_threads()
        facts.begins_with_update = training.ends_with_backward
        facts.spared_files = list(dict.fromkeys([*facts.spared_files, *training.spared_files]))
        return self._profile

    @property
    def _steps_left(self) -> float:
        """How many more steps a stage can count on. One passes unprofiled between two sessions of the profiler."""
        if self._facts.script_steps is None:
            return math.inf
        return self._facts.script_steps - self._training.steps - self._has_traced

    def _warm_up(self) -> Steps[None]:
        length = self._facts.script_steps
        if length is None:
            yield from self._training.warm_up(self._warmup)
        elif self._warmup is None:
            yield from self._training.warm_up(int(length * _WARMING_SHARE))
        else:
            yield from self._training.warm_up(self._warmup)

    def _time(self) -> Steps[None]:
        least = int(min(self._runs or _LEAST_TIMED, self._steps_left))
        most = int(min(self._runs or _MOST_TIMED, self._steps_left))
        nodes_before = torch_private.autograd_nodes_made()
        self._facts.times = yield from self._training.time_steps(least, _TIMING_SECONDS, most)
        _require_room_to_profile((torch_private.autograd_nodes_made() - nodes_before) // len(self._facts.times))
        self._facts.ranks = rank_count()
        counted = ordinary(self._facts.times)
        self._profile.wall_us = [step.wall_us for step in counted]
        page_faults = statistics.fmean(step.page_faults for step in counted)
        if page_faults and self._training.device.type == "cpu":
            self._profile.page_fault_us = page_faults * heap.page_fault_us()

    def _trace(self) -> Steps[None]:
        """Profile one step, to see how large a trace is, and then as many more as there is time and room for."""
        traces = yield from self._traced(1)
        events = len(traces[0].records)
        self._facts.is_too_long = events > _MOST_EVENTS
        wanted = min(max(_TRACING_US / typical_us(self._facts.times), _LEAST_TRACED), _MOST_TRACED)
        more = int(min(self._runs - 1 if self._runs else wanted, _MOST_EVENTS / events, self._steps_left))
        if more > 0:
            traces += yield from self._traced(more)
        self._profile.traces = traces

    def _describe(self) -> Steps[None]:
        """Give the traces the shapes and places of a step with the same operators.

        If the steps differ too much for that, traces that have their own shapes take their place.
        """
        profile = self._profile
        models = self._training.modules
        profile.has_unaligned_weights = any(map(has_unaligned_weights, models))
        self._facts.weight_shapes = _weight_shapes(models, self._training.optimizers)
        paths = _module_paths(models)
        names = [operator_names(trace) for trace in profile.traces]
        counts = Counter(names)
        described: list[StepTrace] = []
        while len(described) < _DESCRIBING_TRIES and self._steps_left > 0:
            described += yield from self._traced(1, shapes=True, module_names=paths)
            usual = operator_names(described[-1])
            if counts[usual] >= len(names) / 2:
                alike = [trace for trace, own in zip(profile.traces, names, strict=True) if own == usual]
                profile.traces = [trace._replace(calls=described[-1].calls) for trace in alike]
                return
        profile.varies = True
        count = int(min(len(names), self._steps_left))
        if count > 0:
            described = yield from self._traced(count, shapes=True, module_names=paths)
        profile.traces = described

    def _count_work(self) -> Steps[None]:
        paths = _module_paths(self._training.modules)
        (self._profile.work,) = yield from self._traced(1, shapes=True, module_names=paths, work=True)

    def _traced(self, count: int, **options: Any) -> Steps[list[StepTrace]]:
        """Profile the next steps in one session, with the options of `Tracer`."""
        training = self._training
        if self._has_traced:
            yield  # a label of the last session that is still open must end before the next one starts
        self._has_traced = True
        device = device_for(str(training.device))
        wait = device.wait or (lambda: None)
        tracer = Tracer(device, **options)
        wait()
        with tracer.recording(follows_callers=True), _labelling(training):
            tracer.mark_step()
            for _ in range(count):
                yield
                tracer.mark_step()
            wait()
        return tracer.traces_of_steps()


def _require_room_to_profile(nodes: int) -> None:
    """Refuse a step that builds so many nodes of autograd that its profile would not fit in memory."""
    if (needed := nodes * _PROFILE_BYTES_A_NODE) > (free := host.available_bytes()):
        raise UsageError(
            f"a step differentiates {nodes:,} calls, whose profile would take about {format_bytes(needed)}, and"
            f" {format_bytes(free)} are free; make its steps shorter"
        )


def _weight_shapes(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> set[tuple[int, ...]]:
    """Return the shapes of all parameters and buffers. A lazy module that has not run has none yet."""
    tensors = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
    tensors += [weight for optimizer in optimizers for weight in weights_of(optimizer)]
    return {tuple(tensor.shape) for tensor in tensors if not nn.parameter.is_lazy(tensor)}


def _module_paths(models: Sequence[nn.Module]) -> dict[int, str]:
    """Return the path of each submodule by its `id`. Among several models, it starts with its model's class."""
    names: dict[int, str] = {}
    for model in models:
        prefix = f"{type(model).__name__}." if len(models) > 1 else ""
        names |= {key: name if key == id(model) else prefix + name for key, name in module_names(model).items()}
    return names


@contextlib.contextmanager
def _labelling(training: Training) -> Iterator[None]:
    """Have the optimizers' steps labelled within the block."""
    training.leaves_labels = True
    try:
        yield
    finally:
        training.leaves_labels = False
