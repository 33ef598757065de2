"""A worker's main loop, and the handler of each request.

A worker does all that needs torch. It builds inputs, compiles, times and profiles, judges outputs against a reference,
and tells a case that must be skipped from one that is broken. The parent decides what to measure and for how long, and
draws the verdicts from the times.
"""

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
from benchmark.calls.parser import parse_call
from benchmark.calls.worker import coverage, outputs, prepared, resolve, selection, values
from benchmark.calls.worker.state import rewind_all
from benchmark.commands.advise.requests import AuditRewriteRules, Propose, SurveyChanges, SurveyStep, TimeChanges
from benchmark.commands.advise.worker.proposing import audit, propose
from benchmark.commands.advise.worker.steps.trials import survey_changes, time_changes
from benchmark.commands.advise.worker.surveying import survey
from benchmark.commands.model.worker import steps
from benchmark.commands.model.worker.listing import list_calls
from benchmark.commands.model.worker.rewrite_subject import count_rewrites
from benchmark.commands.model.worker.training_steps import profile_script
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
from benchmark.measure.worker.subjects.step import StepSubject
from benchmark.measure.worker.subjects.test import TestSubject
from benchmark.models.cases import ModelCase
from benchmark.models.worker import capture
from benchmark.models.worker.models import is_bare_step
from benchmark.models.worker.training import IsTrainingStep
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
    environment,
    extensions,
    heap,
    loading,
    process_state,
    source_tree,
    switches,
)
from benchmark.process.worker.conversation import Conversation
from benchmark.process.worker.devices import accelerator_id, accelerators, has_lost_a_device, warm_up
from benchmark.process.worker.failures import classify
from benchmark.rules.rewrites import REWRITE_RULES, USER_REWRITE_RULES, RewriteRule
from benchmark.worker.subjects import SUBJECTS

Handlers = dict[type, Callable[[Any], Any]]

# The modules that the fork server may import on behalf of later workers.
_INHERITED = ("torch.", "benchmark.backends.", "transformers.")


def warm_imports() -> None:
    """Import what every worker needs. A fork server does this once, and its workers inherit it."""
    nd_operations._load_all()
    values.random_floats(0)


def serve(channel: Channel) -> None:
    """Answer the parent's requests until it closes the channel."""
    slots = Slots()
    table = handlers(slots)
    with contextlib.suppress(EOFError, ConnectionError):
        slots.conversation = Conversation(channel, lambda request: slots.answer(table, request, (BaseException,)))
        slots.conversation.serve()


def handlers(slots: Slots) -> Handlers:
    """Return the handler for each class of request."""
    return {
        **requests.Load.handled_by(_load),
        **requests.ListSources.handled_by(lambda request: source_tree.new_sources()),
        **requests.StartTests.handled_by(
            lambda request: _pytest_session().start(request.paths, request.checkout, slots.conversation)
        ),
        **requests.EndTests.handled_by(lambda request: None),
        **requests.ListTests.handled_by(lambda request: _pytest_session().list_tests()),
        **requests.FindUnknown.handled_by(lambda request: [*map(_why_unknown, request.cases)]),
        **requests.ResolveSettings.handled_by(resolve_settings),
        **requests.ApplySettings.handled_by(
            lambda request: process_state.enter(request.settings, request.leaves_heap_alone)
        ),
        **requests.WarmUpDevice.handled_by(lambda request: warm_up(request.device, request.seconds)),
        **requests.SelectCases.handled_by(lambda request: selection.select(request.selection, request.dtype)),
        **requests.IdentifyCases.handled_by(_identify),
        **requests.FindDomains.handled_by(
            lambda request: [[*map(resolve.domains, case.calls)] for case in request.cases]
        ),
        **requests.ListRules.handled_by(lambda request: selection.describe_rules(request.selection)),
        **requests.ListUncovered.handled_by(lambda request: coverage.check_installed()),
        **requests.Prepare.handled_by(slots.prepare),
        **requests.OpenPass.handled_by(slots.open),
        **requests.ExaminePass.handled_by(lambda request: behaviour.examine(slots[request.slot], request.tries_values)),
        **requests.AdaptPass.handled_by(
            lambda request: slots[request.slot].adapt(request.maps_blocks, request.value_sets, request.weight_sets)
        ),
        **requests.ReplayStep.handled_by(slots.replay_step),
        **requests.TimePageFault.handled_by(lambda request: heap.page_fault_us(request.limit_us)),
        **requests.TimeSlices.handled_by(
            lambda request: timer.time_slices([(slots[order.slot].workload, order) for order in request.slices])
        ),
        **requests.TimeSingly.handled_by(
            lambda request: slots[request.slot].workload.time_singly(request.calls, request.untimed)
        ),
        **requests.TimeCpu.handled_by(lambda request: timer.time_cpu(slots[request.slot].workload, request.calls)),
        **requests.HoldPass.handled_by(lambda request: slots.held.add(slots[request.slot], request.made_bytes)),
        **requests.Visit.handled_by(slots.visit),
        **requests.Profile.handled_by(lambda request: profiling.trace(slots[request.slot].workload, request.calls)),
        **requests.CountDetails.handled_by(slots.count_details),
        **requests.CountInstructions.handled_by(lambda request: instructions.count(slots[request.slot].workload)),
        **requests.ChangeValues.handled_by(slots.change_values),
        **requests.PackOutputs.handled_by(slots.pack_outputs),
        **requests.CompareOutputs.handled_by(slots.compare_outputs),
        **requests.IsRepeatable.handled_by(slots.is_repeatable),
        **requests.CheckAccuracy.handled_by(lambda request: slots[request.slot].error()),
        **requests.ListFlags.handled_by(lambda request: slots[request.slot].flags()),
        **requests.Release.handled_by(slots.release),
        **requests.MeasurePeak.handled_by(
            lambda request: peaks.measure(request.settings, request.peak, request.may_profile)
        ),
        **requests.ListCalls.handled_by(
            lambda request: list_calls(request.case, request.settings, request.train, request.seed)
        ),
        **requests.ProfileModel.handled_by(
            lambda request: steps.profile_model(request.case, request.settings, request.sampling)
        ),
        **requests.ProfileScript.handled_by(lambda request: profile_script(request, slots.conversation.reply_and_exit)),
        **requests.CountRewrites.handled_by(
            lambda request: count_rewrites(request.case, request.settings, request.seed)
        ),
        **requests.ListNodes.handled_by(lambda request: capture.describe_nodes(request.origin)),
        **requests.SaveRange.handled_by(lambda request: save_range(request.origin, request.span, request.path)),
        **Verifier().answers(),
        **AuditRewriteRules.handled_by(lambda request: audit([*request.rules, *USER_REWRITE_RULES], request.settings)),
        **Propose.handled_by(
            lambda request: propose(request.case, request.settings, request.seed, _all_rewrite_rules(request.rules))
        ),
        **SurveyChanges.handled_by(
            lambda request: survey_changes(
                request, _all_rewrite_rules(request.rules), slots.conversation.reply_and_exit
            )
        ),
        **TimeChanges.handled_by(lambda request: time_changes(request, slots.conversation.reply_and_exit)),
        **SurveyStep.handled_by(
            lambda request: survey(request.case, request.settings, request.seed, _all_rewrite_rules(request.rules))
        ),
        **ListUserRungs.handled_by(lambda request: list(USER_RUNGS)),
        **FindTinyCase.handled_by(lambda request: planning.tiny_case(request.wanted, request.settings)),
        **GrowCase.handled_by(lambda request: planning.sizes(request.case, request.settings)),
        **ProfileRung.handled_by(lambda request: planning.table(request.case, request.settings)),
    }


def _load(request: requests.Load) -> None:
    """Prepare a fresh process for the user's code, and load that."""
    torch_private.require_version()
    warnings.simplefilter("ignore")
    os.chdir(request.folder)
    if request.tree:
        source_tree.enter(request.tree)
    loading.require_preloaded(request.preloaded)
    interpreting.prepare()
    extensions.lock_builds_until_exit()
    loading.receive(request.objects)
    for source in request.sources:
        loading.load(source)


def resolve_settings(request: requests.ResolveSettings) -> ResolvedSettings:
    """Fill in the settings' defaults, and describe the machine."""
    resolved = process_state.resolve(request.settings)
    controls_heap = resolved.allocator == "warm" or heap.can_be_steered()
    return ResolvedSettings(
        resolved, environment.describe(resolved), accelerator_id(str(resolved.device)), accelerators(), controls_heap
    )


def _all_rewrite_rules(given: Sequence[RewriteRule]) -> list[RewriteRule]:
    """Return the rules that came with a request, then those of the loaded files, then the built-in ones."""
    return [*given, *USER_REWRITE_RULES, *REWRITE_RULES]


def _identify(request: requests.IdentifyCases) -> list[Case]:
    """Have each case's class of subject check and name it, and keep those that the selection matches."""
    cases = map(_as_call_if_step, request.cases)
    return selection.narrow([SUBJECTS[type(case)].identify(case) for case in cases], request.selection)


def _as_call_if_step(case: Case) -> Case:
    """Return `train.step()` for `train.step`, if that does a training step. The bare name reads as a model's."""
    if type(case) is ModelCase and is_bare_step(case.name, case.turns[0]):
        return Case((parse_call(f"{case.name}()"),))
    return case


def _why_unknown(case: Case) -> str | None:
    """Return why this worker's code does not have the case, or None if it does."""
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
    """Return clones of the tensors, since two sides may write their results into one buffer."""
    return [tensor.clone() for tensor in tensors]


def _later_outputs(subject: Subject) -> list[Any]:
    """Return the subject's `later_outputs`, or none if it cannot go on from its state, as when a cache is full."""
    try:
        return subject.later_outputs()
    except Exception:
        return []


class Slots(dict[int, Subject]):
    """The subjects that this worker holds, by the numbers of their slots, and the handlers that work on them."""

    conversation: Conversation

    def __init__(self) -> None:
        self.opening: Subject | None = None  # the subject whose pass the current request opens, for `failure`
        self.held = HeldPasses()
        self._known_modules = set(sys.modules)

    def answer(self, table: Handlers, request: requests.Request[Any], caught: tuple[type[BaseException], ...]) -> Any:
        """Run a request's handler, and return its reply, or a `Failure` for an exception among `caught`.

        A user's function may raise anything, or call sys.exit.
        """
        self.opening = None
        try:
            return table[type(request)](request)
        except caught as error:
            return self.failure(error)
        finally:
            switches.restore()
            rewind_all()

    def prepare(self, request: requests.Prepare) -> None:
        """Build a case's subject, and put it into its slot."""
        process_state.apply(request.settings, request.seed)
        if request.is_private and not self:
            prepared.stop_sharing()
        kind = StepSubject if request.facts and request.facts.is_step else SUBJECTS[type(request.case)]
        self[request.slot] = kind(request.case, request.settings, request.seed, request.facts)
        if isinstance(subject := self[request.slot], TestSubject):
            _pytest_session().run_test(subject)

    def open(self, request: requests.OpenPass) -> Opened | None:
        """Open a pass. On an accelerator, add to the reply what it costs to wait for the device."""
        subject = self.opening = self[request.slot]
        try:
            opened = subject.open(request.direction)
        except IsTrainingStep:  # which only its first call can show
            self.opening = self[request.slot] = StepSubject(subject.case, subject.settings, subject.seed)
            opened = self.opening.open(request.direction)
        if opened and self.opening.device.wait:
            return opened._replace(wait_us=self.opening.workload.wait_us)
        return opened

    def visit(self, request: requests.Visit) -> Timing | None:
        """Time a visit once the core runs at full speed. Return None if it does not in time."""
        before_us = reference.wait_for_full_speed(request.limit_us, request.patience)
        if before_us > request.limit_us and not request.insist:
            return None
        workload = self.held.resume(request.number) if request.is_held else self[request.number].workload
        return timer.visit(workload, request.calls, before_us)

    def replay_step(self, request: requests.ReplayStep) -> list[Replayed]:
        """Time the open passes of these slots in the order of a model's step."""
        return replay.replay(
            [self[slot] for slot in request.slots], request.order, request.seconds, request.limit_us, request.patience
        )

    def count_details(self, request: requests.CountDetails) -> MemoryAndWorkCounts:
        """Count one call's work, and its memory too if torch allocates that."""
        subject = self[request.slot]
        work = subject.work()
        if has_own_runtime(subject.settings.backend):  # torch's profiler sees only torch's allocations
            return MemoryAndWorkCounts(work=work)
        return profiling.memory(subject.workload)._replace(work=work)

    def change_values(self, request: requests.ChangeValues) -> list[Reaction | None]:
        """Write new values into the inputs of these slots, and return how each reacts."""
        return new_values.change_values([self[slot] for slot in request.slots], request.variant, request.fixed)

    def compare_outputs(self, request: requests.CompareOutputs) -> Difference:
        """Judge the outputs of another slot or process against those of the request's slot."""
        subject = self[request.slot]
        if isinstance(subject, StepSubject):
            return subject.difference_from(self._outputs_of(request.actual, subject), request.rounding)
        if request.is_later:
            return self._compare_later_outputs(request)
        wanted = _copied(subject.outputs())
        actual = self._outputs_of(request.actual, subject)
        is_backward = subject.direction == "backward"
        expected = Expected(
            wanted, subject.eager_outputs, request.agreement, request.rounding, request.any_dtype, is_backward
        )
        return expected.difference(actual)

    def _compare_later_outputs(self, request: requests.CompareOutputs) -> Difference:
        """Judge the last of several calls in a row. There is nothing to judge if the first side refuses those."""
        subject, other = self[request.slot], request.actual
        if not (wanted := _later_outputs(subject)):
            return Difference(None, None)
        actual = _later_outputs(self[other]) if isinstance(other, int) else outputs.unpack(other)
        if not actual:
            return Difference(None, "only the second side raises an error")
        expected = Expected(wanted, subject.later_outputs, request.agreement, request.rounding, request.any_dtype)
        return expected.difference(actual)

    def pack_outputs(self, request: requests.PackOutputs) -> bytes:
        """Serialise a slot's outputs for another process."""
        subject = self[request.slot]
        return outputs.pack(_later_outputs(subject) if request.is_later else subject.outputs())

    def _outputs_of(self, side: int | bytes, like: Subject) -> list[Any]:
        """Return the outputs of another slot, or those that another process has packed."""
        return _copied(self[side].outputs_like(like)) if isinstance(side, int) else outputs.unpack(side)

    def is_repeatable(self, request: requests.IsRepeatable) -> bool:
        """Return whether two calls give the same outputs."""
        return not Expected(_copied(self[request.slot].outputs())).difference(self[request.slot].outputs()).problem

    def release(self, request: requests.Release) -> list[str]:
        """Free the subjects and what they have compiled, and return the modules that later workers could inherit."""
        if not request.keep_slots:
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

    def release_subjects_only(self, keep_slots: bool) -> list[str]:
        """Drop the subjects, but leave the heap, the garbage collector and compiled code alone."""
        if not keep_slots:
            self.clear()
        return []

    def failure(self, error: BaseException) -> Failure:
        """Return the reply for a request that raised. It is fatal if the error has left a device unusable."""
        if has_lost_a_device():
            return Failure(Status.ERROR, f"the device faulted: {describe(error)}", fatal=True)
        return classify(error, self.opening.fails_only_by_dtype if self.opening else None)
