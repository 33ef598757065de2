"""Runs a model step by step, with and without the profiler. The parent turns the events into a table."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from benchmark.base.errors import UsageError, describe
from benchmark.base.settings import Settings
from benchmark.calls.worker import outputs
from benchmark.calls.worker.backward import roots_of
from benchmark.calls.worker.mutation import ListWatch, MutationWatch
from benchmark.calls.worker.program import calling
from benchmark.commands.model.worker.tracer import Tracer, operator_names
from benchmark.commands.model.worker.training_steps import profile_function
from benchmark.measure.worker.timer import Workload
from benchmark.models.cases import ModelCase
from benchmark.models.worker.generation import GenerationWatch
from benchmark.models.worker.models import (
    LoadedModel,
    has_unaligned_weights,
    module_names,
    shared_model,
    trainable_weights,
)
from benchmark.models.worker.recording import record_calls
from benchmark.models.worker.training import IsTrainingStep, stopping_at_a_step
from benchmark.process.messages import GenerationTime, ModelProfile, ProfileOptions, StepTrace
from benchmark.process.worker import heap, host, process_state
from benchmark.process.worker.devices import device_for

_TRACE_US = 10_000  # a quick model makes several steps under one start of the profiler, which leaves the caches cold
_MOST_STEPS_A_TRACE = 50
_STEPS_FOR_FAULTS = 5  # whose median number of page faults counts
_SAMPLING_US = 2e6  # the time of all profiled steps, within the next two limits
_LEAST_TRACES = 5
_MOST_TRACES = 20
_WARMING_STEPS = 2


def profile_model(case: ModelCase, settings: Settings, sampling: ProfileOptions) -> ModelProfile:
    """Profile a model's inference, its forward and backward, or a function that does a whole training step."""
    process_state.apply(settings, sampling.seed)
    try:
        model = shared_model(case, settings, sampling.seed)
        try:
            steps = _Steps(case, settings, sampling)
            with steps.generation.watching():
                return _profile(steps, sampling)
        except IsTrainingStep:
            return _profile_whole_step(model, settings, sampling)
    except UsageError:
        raise
    except Exception as error:
        fails = "fails in training" if sampling.train else "fails"
        raise UsageError(f"{case.text} {fails}: {describe(error)}") from None


def _profile_whole_step(model: LoadedModel, settings: Settings, sampling: ProfileOptions) -> ModelProfile:
    """Profile a function that runs backward by itself, and usually an optimizer."""
    if sampling.save_cases:
        raise UsageError("--save-cases takes a model, and this is a whole training step; give its module and --train")
    model.module.train()
    frame = model.fresh_frame()
    with process_state.forward_mode(settings, "record")():
        return profile_function(lambda: model.module(*frame), sampling)


def _profile(steps: _Steps, sampling: ProfileOptions) -> ModelProfile:
    """Warm up, and then time and profile steps in turn."""
    warmup = _WARMING_STEPS if sampling.warmup is None else max(sampling.warmup, 1)
    step_us = min(steps.workload.time(1) for _ in range(warmup))
    per_trace = min(math.ceil(_TRACE_US / max(step_us, 1)), _MOST_STEPS_A_TRACE)
    if sampling.runs or steps.workload.rewind:  # rewinding between two steps would show in their trace
        per_trace = 1
    count = sampling.runs or min(max(int(_SAMPLING_US / max(step_us * per_trace, 1)), _LEAST_TRACES), _MOST_TRACES)
    page_faults = _page_faults_of_a_step(steps, step_us)  # before the profiler changes the heap
    # The profiler stays attached to a GPU, and slows its launches.
    untraced = [steps.time(per_trace) / per_trace for _ in range(count if steps.device.wait else 0)]
    launching_us = statistics.median(steps.time_launching() for _ in untraced) if untraced else None
    # Recording shapes slows small operators, so they come from a trace of their own wherever the operators repeat.
    described = steps.trace(per_trace, shapes=True)
    profile = ModelProfile(per_trace, launching_us=launching_us)
    profile.page_fault_us = page_faults * heap.page_fault_us() if page_faults else 0.0
    profile.rewound = steps.model.state.names
    profile.has_unaligned_weights = has_unaligned_weights(steps.model.module)
    for _ in range(count):
        profile.wall_us.append(untraced.pop() if untraced else steps.time(per_trace) / per_trace)
        trace = steps.trace(per_trace, shapes=profile.varies)
        if not profile.varies and operator_names(trace) != operator_names(described):
            profile.varies, trace = True, steps.trace(per_trace, shapes=True)
        profile.traces.append(trace if profile.varies else trace._replace(calls=described.calls))
    profile.generations = steps.generation_times[-count:]
    if sampling.save_cases:
        # After this, the calls take page faults where the heap grows, as they do whenever glibc has trimmed it.
        heap.return_pages()
        steps.model.state.rewind()
        profile.calls, profile.left_out, growing = record_calls(
            steps.model.module, steps.model.fresh_frame(), sampling.train
        )
        share = 0 if sampling.train else page_faults / max(growing.total(), 1)
        profile.page_faults = Counter({case: round(count * share) for case, count in growing.items()})
    with contextlib.suppress(Exception):  # a model that cannot be watched has been timed all the same
        profile.work = steps.trace(1, shapes=True, work=True)
    return profile


def _page_faults_of_a_step(steps: _Steps, step_us: float) -> float:
    """Return how many page faults a step on the CPU usually takes. An accelerator's kernels take none."""
    if steps.device.type != "cpu":
        return 0
    counts = []
    for _ in range(min(math.ceil(_SAMPLING_US / max(step_us, 1)), _STEPS_FOR_FAULTS)):
        before = host.page_faults()
        steps.time(1)
        counts.append(host.page_faults() - before)
    return statistics.median(counts)


class _Steps:
    """A model's step, inference or forward and backward, ready to be timed or profiled."""

    def __init__(self, case: ModelCase, settings: Settings, sampling: ProfileOptions) -> None:
        assert settings.device is not None
        self.model, self.seed = shared_model(case, settings, sampling.seed), sampling.seed
        self.device, self._casts = device_for(settings.device), settings.autocast is not None
        self.generation = GenerationWatch(self.device.wait)
        self.generation_times: list[list[GenerationTime]] = []  # for each call of `time`
        module = self.model.module
        mode = process_state.forward_mode(settings, "record" if sampling.train else settings.grad_mode)
        module.train(sampling.train)
        frame = self.model.fresh_frame()
        watch = MutationWatch(outputs.tensors_in(frame))
        lists = ListWatch(frame)
        with mode(), self.model.state.watching(self.model.call_on_copies, self.model.inputs[0]), stopping_at_a_step():
            result = module(*frame)
        self.mutates = bool(watch.mutated()) or lists.changed()
        step = self._training(case, result) if sampling.train else module
        self.workload = Workload(step, calling(step, len(frame)), [frame], self.device, mode=mode)
        self.workload.rewind = self.model.state.rewinder
        if self.mutates:
            self.workload.restore = self._renew

    def _training(self, case: ModelCase, result: Any) -> Callable[..., None]:
        """Return a step that runs forward, and then backward from prebuilt gradients. `result` is one of forward's."""
        module, weights = self.model.module, trainable_weights(self.model.module)
        roots, gradients = roots_of(result, self.seed)
        if not roots:
            raise UsageError(f"{case.text} cannot be trained: none of its outputs depends on a weight")

        def step(*arguments: Any) -> None:
            for weight in weights:
                weight.grad = None
            roots = [output for output in outputs.tensors_in(module(*arguments)) if output.grad_fn is not None]
            fit = [root.shape for root in roots] == [gradient.shape for gradient in gradients]
            with torch.autocast(self.device.type, enabled=False) if self._casts else contextlib.nullcontext():
                torch.autograd.backward(roots, gradients if fit else [torch.ones_like(root) for root in roots])

        return step

    def _renew(self) -> None:
        """Replace the inputs that the last step has overwritten."""
        self.workload.frames[0] = self.model.fresh_frame()

    def _frames(self, steps: int) -> list[Any]:
        """Return the arguments for so many steps. Equal seeds make a random model take the same way each time."""
        torch.manual_seed(self.seed)
        self.model.state.rewind()
        if not self.mutates:
            return self.workload.frames * steps
        return [self.model.fresh_frame() for _ in range(steps)]

    def time(self, steps: int) -> float:
        """Return the microseconds of so many steps, without the profiler."""
        torch.manual_seed(self.seed)
        self.generation.times.clear()
        time_us = self.workload.time(steps)
        self.generation_times.append(list(self.generation.times))
        return time_us

    def time_launching(self) -> float:
        """Return the microseconds until one step returns, while its kernels may still be queued."""
        workload, frames = self.workload, self._frames(1)
        assert self.device.wait is not None
        self.device.wait()
        with workload.mode():
            return workload.loop(frames, workload.clock, None) / 1000

    def trace(self, steps: int, shapes: bool, work: bool = False) -> StepTrace:
        """Profile so many steps, with `shapes` also their shapes and places, and with `work` their work."""
        workload, frames = self.workload, self._frames(steps)
        tracer = Tracer(self.device, shapes, module_names(self.model.module) if shapes else None, work)
        with workload.mode(), tracer.recording():
            wall_ns = workload.loop(frames, workload.clock, self.device.wait)
        return tracer.trace()._replace(wall_us=wall_ns / 1000)
