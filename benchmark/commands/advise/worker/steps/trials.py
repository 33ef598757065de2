"""Runs a step again and again, and between the steps finds, checks and times changes of it.

Changes are timed in rounds, in the process that runs the loop. In each round the unchanged step and every variant get
one slice of consecutive steps, in a random order. So all of them see the same model, heap and speed of the machine, and
a ratio is taken within a round.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from benchmark.base.errors import UsageError, describe
from benchmark.base.settings import Settings
from benchmark.calls.worker import outputs
from benchmark.commands.advise.messages import StepSurvey, StepTimes, Target, Variant
from benchmark.commands.advise.requests import StepRequest, SurveyChanges, TimeChanges
from benchmark.commands.advise.worker import surveying
from benchmark.commands.advise.worker.steps import layouts, linear_weights, optimizers, syncs
from benchmark.commands.advise.worker.steps.change import Change
from benchmark.commands.advise.worker.steps.observing import Observation
from benchmark.models.cases import ScriptCase
from benchmark.models.worker.models import module_names
from benchmark.models.worker.script_processes import rank_count
from benchmark.models.worker.scripts import ScriptEnded, Steps, Training, run_function, run_script
from benchmark.models.worker.training import IsTrainingStep, stopping_at_a_step
from benchmark.process.messages import Difference
from benchmark.process.worker import heap, host, process_state
from benchmark.process.worker.devices import Device, device_for
from benchmark.rules.rewrites import RewriteRule

_WARMING_STEPS = 2  # few, since a script may be short; each slice has a step of warm-up too
_SLICE_SECONDS = 0.06
_SURVEYED_STEPS = 3
_MOST_SLICE_STEPS = 50
_LEAST_QUEUED_STEPS = 4  # in a slice on an accelerator, so that the host can run ahead of it
_HOPELESS_RATIO = 1.5  # a variant that has never been below this is not timed again


def survey_changes(
    request: SurveyChanges, rules: Sequence[RewriteRule], reply: Callable[[Any], NoReturn]
) -> StepSurvey | None:
    """Return the changes that pass their checks, or None if the case has no step to change."""
    return _Loop(request).run(lambda loop, training: loop.survey(training, rules), reply)


def time_changes(request: TimeChanges, reply: Callable[[Any], NoReturn]) -> StepTimes:
    """Time the variants against the unchanged step."""
    loop = _Loop(request)
    rounds = _Rounds(request, deadline=time.monotonic() + request.seconds)
    try:
        loop.run(rounds.drive, reply)
    except Exception as error:  # of a step function
        rounds.note_failure(describe(error))
    return rounds.times


@dataclass
class _Loop:
    """A case as a loop of steps: a script, a function that trains, or the inference of a model or a function."""

    request: StepRequest
    infer: Callable[[], list[Tensor]] | None = None  # makes one step of inference, and returns its outputs

    def run(self, driver: Callable[[_Loop, Training], Steps[Any]], reply: Callable[[Any], NoReturn]) -> Any:
        """Make steps for as long as the driver wants, and return its answer. That of a script goes to `reply`."""
        case, settings = self.request.case, self.request.settings
        if isinstance(case, ScriptCase):
            run_script(case, settings, partial(driver, self), reply)
        process_state.apply(settings, self.request.seed)
        if not (step := surveying.step_of(case, settings, self.request.seed)):
            return None
        inference_mode = process_state.forward_mode(settings, settings.grad_mode)

        def infer(run: Callable[[], Any] = step.run) -> Any:
            step.state.rewind()
            with inference_mode():
                return run()

        def infer_with_outputs() -> list[Tensor]:
            torch.manual_seed(self.request.seed)
            return [tensor.clone() for tensor in outputs.plain(infer(step.run_on_copies))]

        try:
            with process_state.forward_mode(settings, "off")(), stopping_at_a_step():
                step.learn_state()
                step.run_on_copies()
        except IsTrainingStep:
            step.root.train()
            with process_state.forward_mode(settings, "record")():
                return run_function(step.run, partial(driver, self))
        self.infer = infer_with_outputs
        return run_function(infer, partial(driver, self))

    def device(self, training: Training) -> Device:
        """Return the device that the steps run on."""
        name = str(training.device) if self.infer is None else str(self.request.settings.device)
        return device_for(name.removesuffix(":0"))

    def observe(self, training: Training) -> Steps[tuple[Observation, list[Change]]]:
        """Warm up, watch one step, and return it with the changes that apply. Layouts come before what they affect."""
        yield from training.warm_up(_WARMING_STEPS)
        seen = Observation()
        with seen.watching(has_accelerator=self.device(training).type != "cpu"):
            yield
        if self.infer:
            return seen, [*linear_weights.changes(seen, self.infer), *syncs.changes(seen)]
        return seen, [*layouts.changes(seen), *optimizers.changes(seen), *syncs.changes(seen)]

    def survey(self, training: Training, rules: Sequence[RewriteRule]) -> Steps[StepSurvey]:
        """Find the changes and check each, and for training also find the costly calls in the models."""
        if (ranks := rank_count()) > 1:
            raise UsageError(
                f"the script trains in {ranks} processes, and advise can change only one; pass it arguments, after --,"
                " that make it start one rank"
            )
        yield from training.warm_up(_WARMING_STEPS)
        device = self.device(training)
        step_us, page_faults = yield from _measure_steps(device)  # first, since observing changes the heap
        seen, changes = yield from self.observe(training)
        survey = StepSurvey(self.infer is None, device.name, torch.get_num_threads(), notes=[*syncs.notes(seen)])
        if page_faults and device.type == "cpu":
            survey.page_fault_share = page_faults * heap.page_fault_us() / step_us
        with contextlib.suppress(ScriptEnded):
            yield  # a tensor that the next step overwrites fails its check
        for change in changes:
            max_error, problem = _checked(change)
            if problem:
                survey.refused.append((change.proposal, problem))
            else:
                proposal = replace(change.proposal, max_error=max_error, relative_error=change.relative_error)
                survey.proposals.append(proposal)
        if survey.trains:
            settings = Settings(device.name, threads=survey.threads)
            survey.targets = list(_costly_calls(seen, settings, self.request.seed, rules, step_us))
        return survey


def _checked(change: Change) -> Difference:
    """Check a change. One that raises has that as its problem."""
    try:
        return change.check()
    except Exception as error:
        return Difference(None, describe(error))


def _costly_calls(
    seen: Observation, settings: Settings, seed: int, rules: Sequence[RewriteRule], step_us: float
) -> Iterator[Target]:
    """Yield the calls in the models' forward passes that take a notable share of the step."""
    for call in seen.models.values():
        if call.autocast:
            continue  # the trace would show other dtypes than the step computes in
        with contextlib.suppress(Exception), torch.compiler.set_stance("force_eager"):  # it cannot be copied or traced
            model = copy.deepcopy(call.module)
            step = surveying.Step(partial(model, *call.args, **call.kwargs), [], module_names(model), model)
            yield from surveying.costly_calls(step, settings, seed, rules, step_us)


def _time_steps(device: Device, count: int) -> Steps[float]:
    """Let so many steps run, and return the mean microseconds of one, until the device has finished them."""
    wait = device.wait or (lambda: None)
    wait()
    start = time.perf_counter()
    for _ in range(count):
        yield
    wait()
    return 1e6 * (time.perf_counter() - start) / count


def _measure_steps(device: Device) -> Steps[tuple[float, int]]:
    """Let a few steps run, and return the median of their microseconds and of their page faults."""
    times = []
    page_faults = []
    for _ in range(_SURVEYED_STEPS):
        before = host.page_faults()
        times.append((yield from _time_steps(device, 1)))
        page_faults.append(host.page_faults() - before)
    return statistics.median(times), statistics.median_low(page_faults)


class _Rounds:
    """Times variants in rounds. `times` is whole at any moment, since a script may end or fail in any step."""

    def __init__(self, request: TimeChanges, deadline: float) -> None:
        self._request = request
        self._deadline = deadline
        self._running: Variant = ()
        self.times = StepTimes()

    def note_failure(self, reason: str) -> None:
        """Blame a failure on the variant that was running, which may be the unchanged step."""
        self.times.failures[self._running] = reason

    def drive(self, loop: _Loop, training: Training) -> Steps[StepTimes]:
        """Take rounds until there are enough, the time is up, or the script ends."""
        self.times = StepTimes()
        try:
            yield from self._take_rounds(loop, training)
        except ScriptEnded as ended:
            if ended.is_failure:
                self.note_failure(str(ended))
        return self.times

    def _take_rounds(self, loop: _Loop, training: Training) -> Steps[None]:
        """Find the changes again in this process, and take the rounds."""
        if self._request.keeps_pages and heap.can_be_steered():
            heap.keep_pages()
        _, changes = yield from loop.observe(training)
        variants: dict[Variant, list[Change]] = {(): []}
        for variant in self._request.variants:
            parts = [change for change in changes if change.proposal.name in variant]
            if problem := _problem_together(parts) if len(parts) == len(variant) else "the step differs in each run":
                self.times.failures[variant] = problem
            else:
                variants[variant] = parts
        device = loop.device(training)
        step_us = yield from _time_steps(device, 1)
        least = _LEAST_QUEUED_STEPS if device.wait else 1
        count = min(max(round(1e6 * _SLICE_SECONDS / step_us), least), _MOST_SLICE_STEPS)
        shuffler = random.Random(os.getpid())
        for _ in itertools.takewhile(lambda _: time.monotonic() < self._deadline, range(self._request.rounds)):
            step_times = {}
            for variant in shuffler.sample(list(variants), len(variants)):
                self._running = variant
                step_times[variant] = yield from _time_slice(variants[variant], training, device, count)
                self._running = ()
            self.times.rounds.append(step_times)
            for variant in step_times:
                if min(self.times.ratios(variant)) > _HOPELESS_RATIO:
                    del variants[variant]


def _problem_together(changes: Sequence[Change]) -> str | None:
    """Check each change with those before it in place, and return the first problem. The first is known to pass."""
    with contextlib.ExitStack() as stack:
        for earlier, change in itertools.pairwise(changes):
            stack.enter_context(earlier.applied())
            if problem := _checked(change).problem:
                return problem
    return None


def _time_slice(changes: Sequence[Change], training: Training, device: Device, count: int) -> Steps[float]:
    """Make the changes, and return the time of a step with them. A slice that crosses an epoch's end is taken again."""
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(change.applied())
        yield  # it fills the caches, and compiles if need be
        loaders = training.loaders_started
        step_us = yield from _time_steps(device, count)
        if training.loaders_started > loaders:
            step_us = min(step_us, (yield from _time_steps(device, count)))
        return step_us
