"""Runs a model step by step, with and without the profiler. The parent turns the events into a table."""

from __future__ import annotations

import bisect
import contextlib
import math
import statistics
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch

from benchmark.base.dtypes import find_dtype
from benchmark.base.errors import UsageError, describe
from benchmark.base.garbage import without_collection
from benchmark.base.settings import Settings
from benchmark.calls.worker import outputs
from benchmark.calls.worker.backward import roots_of
from benchmark.calls.worker.mutation import MutationWatch
from benchmark.calls.worker.program import calling
from benchmark.dumps.records import ANNOTATION, CPP_DTYPES, OPERATOR, input_shapes, raw_events
from benchmark.measure.worker import profiling
from benchmark.measure.worker.timer import Workload
from benchmark.models.cases import ModelCase
from benchmark.models.worker.models import module_names, shared_model, trainable_weights
from benchmark.models.worker.places import PlaceTracker
from benchmark.models.worker.recording import record_calls
from benchmark.process.messages import ModelProfile, OperatorCall, Place, ProfileOptions, StepTrace
from benchmark.process.worker import heap, host, process_state
from benchmark.process.worker.devices import device_for

_TRACE_US = 10_000  # a quick model makes several steps under one start of the profiler, which leaves the caches cold
_MOST_STEPS_A_TRACE = 50
_STEPS_FOR_FAULTS = 5
_SAMPLING_US = 2e6
_LEAST_TRACES, _MOST_TRACES = 5, 20


def profile_model(case: ModelCase, settings: Settings, sampling: ProfileOptions) -> ModelProfile:
    process_state.apply(settings, sampling.seed)
    try:
        return _profile(_Steps(case, settings, sampling), sampling)
    except UsageError:
        raise
    except Exception as error:
        fails = "fails in training" if sampling.train else "fails"
        raise UsageError(f"{case.text} {fails}: {describe(error)}") from None


def _profile(steps: _Steps, sampling: ProfileOptions) -> ModelProfile:
    step_us = min(steps.workload.time(1) for _ in range(max(sampling.warmup, 1)))
    each = 1 if sampling.runs else min(math.ceil(_TRACE_US / max(step_us, 1)), _MOST_STEPS_A_TRACE)
    count = sampling.runs or min(max(int(_SAMPLING_US / max(step_us * each, 1)), _LEAST_TRACES), _MOST_TRACES)
    counts_faults = sampling.save_cases and not sampling.train and steps.device.type == "cpu"
    page_faults = _page_faults_of_a_step(steps) if counts_faults else 0  # before the profiler changes the heap
    # The profiler stays attached to a GPU, and slows its launches.
    untraced = [steps.time(each) / each for _ in range(count if steps.device.wait else 0)]
    launching_us = statistics.median(steps.time_launching() for _ in untraced) if untraced else None
    # Recording shapes slows small operators, so they come from a trace of their own wherever the operators repeat.
    described = steps.trace(each, shapes=True)
    found = ModelProfile(each, launching_us=launching_us)
    for _ in range(count):
        found.wall_us.append(untraced.pop() if untraced else steps.time(each) / each)
        trace = steps.trace(each, shapes=found.varies)
        if not found.varies and _operators(trace) != _operators(described):
            found.varies, trace = True, steps.trace(each, shapes=True)
        found.traces.append(trace if found.varies else trace._replace(calls=described.calls))
    if sampling.save_cases:
        # After this, the calls take page faults where the heap grows, as they do whenever glibc has trimmed it.
        heap.return_pages()
        found.calls, found.left_out, growing = record_calls(
            steps.model.module, steps.model.fresh_frame(), sampling.train
        )
        share = page_faults / max(growing.total(), 1)
        found.page_faults = Counter({case: round(count * share) for case, count in growing.items()})
    return found


def _page_faults_of_a_step(steps: _Steps) -> float:
    counts = []
    for _ in range(_STEPS_FOR_FAULTS):
        before = host.page_faults()
        steps.time(1)
        counts.append(host.page_faults() - before)
    return statistics.median(counts)


def _operators(trace: StepTrace) -> list[str]:
    return [record[1] for record in trace.records if record[0] == OPERATOR]


class _Steps:
    def __init__(self, case: ModelCase, settings: Settings, sampling: ProfileOptions) -> None:
        assert settings.device is not None
        self.model, self.seed = shared_model(case, settings, sampling.seed), sampling.seed
        self.device, self._casts = device_for(settings.device), settings.autocast is not None
        module = self.model.module
        mode = process_state.forward_mode(settings, "record" if sampling.train else settings.grad_mode)
        module.train(sampling.train)
        frame = self.model.fresh_frame()
        watch = MutationWatch(outputs.tensors_in(frame))
        with mode():
            result = module(*frame)
        self.mutates = bool(watch.mutated())
        step = self._training(case, result) if sampling.train else module
        self.workload = Workload(step, calling(step, len(frame)), [frame], self.device, mode=mode)
        if self.mutates:
            self.workload.restore = self._renew

    def _training(self, case: ModelCase, result: Any) -> Callable[..., None]:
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
        self.workload.frames[0] = self.model.fresh_frame()

    def _frames(self, steps: int) -> list[Any]:
        """Equal seeds make a random model take the same way each time."""
        torch.manual_seed(self.seed)
        if not self.mutates:
            return self.workload.frames * steps
        return [self.model.fresh_frame() for _ in range(steps)]

    def time(self, steps: int) -> float:
        torch.manual_seed(self.seed)
        return self.workload.time(steps)

    def time_launching(self) -> float:
        """Return the microseconds until one step returns, while its kernels may still be queued."""
        workload, frames = self.workload, self._frames(1)
        assert self.device.wait is not None
        self.device.wait()
        with workload.mode():
            return workload.loop(frames, workload.clock, None) / 1000

    def trace(self, steps: int, shapes: bool) -> StepTrace:
        workload, frames = self.workload, self._frames(steps)
        session = profiling.session(self.device, record_shapes=shapes)
        places = PlaceTracker(module_names(self.model.module))
        with without_collection(), workload.mode(), session, places.marking() if shapes else contextlib.nullcontext():
            workload.loop(frames, workload.clock, self.device.wait)
        assert session.kineto_results is not None
        kept: list[Any] = []
        records = raw_events(session.kineto_results.events(), kept)
        marks = {record: places.marked_by(record[1]) for record in records if record[0] == ANNOTATION}
        changes = sorted((record[3], place) for record, place in marks.items() if place is not None)
        calls = []
        for event, record in zip(kept, records, strict=True):
            if shapes and record[0] == OPERATOR:
                passed = bisect.bisect(changes, record[3], key=itemgetter(0))
                calls.append(
                    OperatorCall(input_shapes(event), _dtype(event), changes[passed - 1][1] if passed else Place())
                )
        return StepTrace([record for record in records if marks.get(record) is None], calls)


def _dtype(event: Any) -> str | None:
    found = [find_dtype(CPP_DTYPES.get(name)) for name in event.dtypes()]
    known = sorted(filter(None, found), key=lambda dtype: dtype.kind not in ("float", "complex"))
    return known[0].name if known else None
