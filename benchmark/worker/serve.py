"""The serve loop, and how a worker answers each request. A worker measures; it decides nothing."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from benchmark import backends, nd_operations
from benchmark.base.backend_names import has_own_runtime
from benchmark.base.errors import UsageError, describe, needs_extra
from benchmark.base.vocabulary import Status
from benchmark.base.worker import torch_private
from benchmark.calls.cases import Case
from benchmark.calls.worker import coverage, outputs, prepared, resolve, selection, values
from benchmark.commands.advise.requests import AuditRewriteRules, Propose, SurveyStep
from benchmark.commands.advise.worker.proposing import audit, propose
from benchmark.commands.advise.worker.surveying import survey
from benchmark.commands.model.worker import steps
from benchmark.commands.model.worker.rewrite_subject import count_rewrites
from benchmark.commands.overhead.requests import FindTinyCase, GrowCase, ListUserRungs, ProfileRung
from benchmark.commands.overhead.rungs import USER_RUNGS
from benchmark.commands.overhead.worker import planning
from benchmark.correctness.worker import new_values
from benchmark.correctness.worker.expected import Expected
from benchmark.correctness.worker.sides.serving import Verifier
from benchmark.correctness.worker.triton import interpreting
from benchmark.measure.worker import behaviour, instructions, profiling, reference, replay, timer
from benchmark.measure.worker.held import HeldPasses
from benchmark.measure.worker.limits import peaks
from benchmark.measure.worker.subjects.base import Subject
from benchmark.measure.worker.subjects.range import save_range
from benchmark.measure.worker.subjects.test import TestSubject
from benchmark.models.worker import capture
from benchmark.process import requests
from benchmark.process.channel import Channel
from benchmark.process.messages import (
    Difference,
    Failure,
    MemoryAndWorkCounts,
    Opened,
    Reaction,
    Replayed,
    ResolvedSettings,
    Timing,
)
from benchmark.process.worker import (
    allocator,
    environment,
    extensions,
    heap,
    loading,
    process_state,
    source_tree,
    switches,
)
from benchmark.process.worker.conversation import Conversation
from benchmark.process.worker.devices import accelerators, has_lost_a_device, unit_of, warm_up
from benchmark.process.worker.failures import classify
from benchmark.rules.rewrites import REWRITE_RULES, USER_REWRITE_RULES, RewriteRule
from benchmark.worker.subjects import SUBJECTS

Answers = dict[type, Callable[[Any], Any]]

_INHERITED = ("torch.", "benchmark.backends.", "transformers.")


def warm_imports() -> None:
    """What every worker needs, done once where they are forked from."""
    nd_operations._load_all()
    values.random_floats(0)


def serve(channel: Channel) -> None:
    slots = Slots()
    table = answers(slots)
    with contextlib.suppress(EOFError, ConnectionError):
        slots.conversation = Conversation(channel, lambda request: slots.answer(table, request, (BaseException,)))
        slots.conversation.serve()


def answers(slots: Slots) -> Answers:
    return {
        **requests.Load.handled_by(_load),
        **requests.ListSources.handled_by(lambda ask: source_tree.new_sources()),
        **requests.StartTests.handled_by(
            lambda ask: _pytest_session().start(ask.paths, ask.checkout, slots.conversation)
        ),
        **requests.EndTests.handled_by(lambda ask: None),
        **requests.ListTests.handled_by(lambda ask: _pytest_session().list_tests()),
        **requests.FindUnknown.handled_by(lambda ask: [*map(_why_unknown, ask.cases)]),
        **requests.ResolveSettings.handled_by(settle),
        **requests.ApplySettings.handled_by(lambda ask: process_state.enter(ask.settings, ask.leaves_heap_alone)),
        **requests.WarmUpDevice.handled_by(lambda ask: warm_up(ask.device, ask.seconds)),
        **requests.SelectCases.handled_by(lambda ask: selection.select(ask.selection, ask.dtype)),
        **requests.IdentifyCases.handled_by(_identify),
        **requests.FindDomains.handled_by(lambda ask: [[*map(resolve.domains, case.calls)] for case in ask.cases]),
        **requests.ListRules.handled_by(lambda ask: selection.describe_rules(ask.selection)),
        **requests.ListUncovered.handled_by(lambda ask: coverage.compare(coverage.installed_operators())),
        **requests.Prepare.handled_by(slots.prepare),
        **requests.OpenPass.handled_by(slots.open),
        **requests.ExaminePass.handled_by(lambda ask: behaviour.examine(slots[ask.slot], ask.tries_values)),
        **requests.AdaptPass.handled_by(
            lambda ask: slots[ask.slot].adapt(ask.maps_blocks, ask.value_sets, ask.weight_sets)
        ),
        **requests.ReplayStep.handled_by(slots.replay_step),
        **requests.TimePageFault.handled_by(lambda ask: heap.page_fault_us(ask.limit_us)),
        **requests.TimeSlices.handled_by(
            lambda ask: timer.time_slices([(slots[turn.slot].workload, turn) for turn in ask.slices])
        ),
        **requests.TimeSingly.handled_by(lambda ask: slots[ask.slot].workload.time_singly(ask.calls, ask.untimed)),
        **requests.TimeCpu.handled_by(lambda ask: timer.time_cpu(slots[ask.slot].workload, ask.calls)),
        **requests.HoldPass.handled_by(lambda ask: slots.held.add(slots[ask.slot], ask.made_bytes)),
        **requests.Visit.handled_by(slots.visit),
        **requests.Profile.handled_by(lambda ask: profiling.trace(slots[ask.slot].workload, ask.calls)),
        **requests.CountDetails.handled_by(slots.details),
        **requests.CountInstructions.handled_by(lambda ask: instructions.count(slots[ask.slot].workload)),
        **requests.ChangeValues.handled_by(slots.change_values),
        **requests.PackOutputs.handled_by(lambda ask: outputs.pack(slots[ask.slot].outputs())),
        **requests.CompareOutputs.handled_by(slots.difference),
        **requests.IsRepeatable.handled_by(slots.is_repeatable),
        **requests.CheckAccuracy.handled_by(lambda ask: slots[ask.slot].error()),
        **requests.ListFlags.handled_by(lambda ask: slots[ask.slot].flags()),
        **requests.Release.handled_by(slots.release),
        **requests.MeasurePeak.handled_by(lambda ask: peaks.measure(ask.settings, ask.peak, ask.may_profile)),
        **requests.ProfileModel.handled_by(lambda ask: steps.profile_model(ask.case, ask.settings, ask.sampling)),
        **requests.CountRewrites.handled_by(lambda ask: count_rewrites(ask.case, ask.settings, ask.seed)),
        **requests.ListNodes.handled_by(lambda ask: capture.nodes_of(ask.origin)),
        **requests.SaveRange.handled_by(lambda ask: save_range(ask.origin, ask.span, ask.path)),
        **Verifier().answers(),
        **AuditRewriteRules.handled_by(lambda ask: audit([*ask.spellings, *USER_REWRITE_RULES], ask.settings)),
        **Propose.handled_by(lambda ask: propose(ask.case, ask.settings, ask.seed, _spellings(ask.spellings))),
        **SurveyStep.handled_by(lambda ask: survey(ask.case, ask.settings, ask.seed, _spellings(ask.spellings))),
        **ListUserRungs.handled_by(lambda ask: list(USER_RUNGS)),
        **FindTinyCase.handled_by(lambda ask: planning.tiny_case(ask.wanted, ask.settings)),
        **GrowCase.handled_by(lambda ask: planning.sizes(ask.case, ask.settings)),
        **ProfileRung.handled_by(lambda ask: planning.table(ask.case, ask.settings)),
    }


def _load(ask: requests.Load) -> None:
    torch_private.require_version()
    warnings.simplefilter("ignore")
    os.chdir(ask.folder)
    if ask.tree:
        source_tree.enter(ask.tree)
    allocator.require_preloaded(ask.preloaded)
    interpreting.prepare()
    extensions.lock_builds_until_exit()
    loading.receive(ask.objects)
    for source in ask.sources:
        loading.load(source)


def settle(ask: requests.ResolveSettings) -> ResolvedSettings:
    settled = process_state.settle(ask.settings)
    controls_heap = settled.allocator == "warm" or heap.can_be_steered()
    return ResolvedSettings(
        settled, environment.describe(settled), unit_of(str(settled.device)), accelerators(), controls_heap
    )


def _spellings(programs: Sequence[RewriteRule]) -> list[RewriteRule]:
    return [*programs, *USER_REWRITE_RULES, *REWRITE_RULES]


def _identify(ask: requests.IdentifyCases) -> list[Case]:
    return selection.narrow([SUBJECTS[type(case)].identify(case) for case in ask.cases], ask.selection)


def _why_unknown(case: Case) -> str | None:
    try:
        SUBJECTS[type(case)].identify(case)
    except UsageError as error:
        return str(error)
    return None


def _pytest_session() -> ModuleType:
    """Return the module that runs pytest, which other work neither needs nor has to have installed."""
    try:
        from benchmark.measure.worker import pytest_session
    except ModuleNotFoundError:
        raise needs_extra("--pytest, in the Python of each side,", "pytest-benchmark", "pytest") from None
    return pytest_session


def _copied(tensors: Sequence[Any]) -> list[Any]:
    """Sides may write their results into one buffer."""
    return [tensor.clone() for tensor in tensors]


class Slots(dict[int, Subject]):
    """The subjects that this worker holds."""

    conversation: Conversation

    def __init__(self) -> None:
        self.opening: Subject | None = None
        self.held = HeldPasses()
        self._known_modules = set(sys.modules)

    def answer(self, table: Answers, request: requests.Request[Any], caught: tuple[type[BaseException], ...]) -> Any:
        """Return the reply, or the failure. A user's function may raise anything, or call sys.exit."""
        self.opening = None
        try:
            return table[type(request)](request)
        except caught as error:
            return self.failure(error)
        finally:
            switches.restore()

    def prepare(self, ask: requests.Prepare) -> None:
        process_state.apply(ask.settings, ask.seed)
        if ask.is_private and not self:
            prepared.stop_sharing()
        self[ask.slot] = SUBJECTS[type(ask.case)](ask.case, ask.settings, ask.seed, ask.facts)
        if isinstance(subject := self[ask.slot], TestSubject):
            _pytest_session().run_test(subject)

    def open(self, ask: requests.OpenPass) -> Opened | None:
        self.opening = self[ask.slot]
        opened = self.opening.open(ask.direction)
        if opened and self.opening.device.wait:
            return opened._replace(wait_us=self.opening.workload.wait_us)
        return opened

    def visit(self, ask: requests.Visit) -> Timing | None:
        before_us = reference.wait_for_full_speed(ask.limit_us, ask.patience)
        if before_us > ask.limit_us and not ask.insist:
            return None
        workload = self.held.resume(ask.number) if ask.is_held else self[ask.number].workload
        return timer.visit(workload, ask.calls, before_us)

    def replay_step(self, ask: requests.ReplayStep) -> list[Replayed]:
        return replay.replay([self[slot] for slot in ask.slots], ask.order, ask.seconds, ask.limit_us, ask.patience)

    def details(self, ask: requests.CountDetails) -> MemoryAndWorkCounts:
        subject = self[ask.slot]
        counted = subject.work()
        is_seen = not has_own_runtime(subject.settings.backend)  # torch's profiler sees only torch's allocations
        return (profiling.memory(subject.workload) if is_seen else MemoryAndWorkCounts())._replace(work=counted)

    def change_values(self, ask: requests.ChangeValues) -> list[Reaction | None]:
        return new_values.change_values([self[slot] for slot in ask.slots], ask.variant, ask.fixed)

    def difference(self, ask: requests.CompareOutputs) -> Difference:
        subject = self[ask.slot]
        wanted = _copied(subject.outputs())
        actual = _copied(self[ask.actual].outputs()) if isinstance(ask.actual, int) else outputs.unpack(ask.actual)
        is_backward = subject.direction == "backward"
        expected = Expected(wanted, subject.eager_outputs, ask.agreement, ask.rounding, ask.any_dtype, is_backward)
        return expected.difference(actual)

    def is_repeatable(self, ask: requests.IsRepeatable) -> bool:
        return not Expected(_copied(self[ask.slot].outputs())).difference(self[ask.slot].outputs()).problem

    def release(self, ask: requests.Release) -> list[str]:
        if not ask.keep_slots:
            self.clear()
            heap.HEAP.prepare_for(maps_blocks=False)
            backends.forget()
            gc.collect()
            gc.freeze()  # what a case imported need not be searched again
        if len(sys.modules) == len(self._known_modules):
            return []
        new = [name for name in sys.modules if name not in self._known_modules]
        self._known_modules = set(sys.modules)
        return [name for name in new if name.startswith(_INHERITED) and "runtime.compile_tasks" not in name]

    def release_gently(self, keep_slots: bool) -> list[str]:
        """Drop the subjects, and nothing else that the process holds."""
        if not keep_slots:
            self.clear()
        return []

    def failure(self, error: BaseException) -> Failure:
        if has_lost_a_device():
            return Failure(Status.ERROR, f"the device faulted: {describe(error)}", fatal=True)
        return classify(error, self.opening.fails_only_by_dtype if self.opening else None)
