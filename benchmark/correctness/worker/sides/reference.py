"""The reference's side: it works out what is right, and judges a candidate's answer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Agreement
from benchmark.calls.worker import outputs
from benchmark.calls.worker.inputs import torch_dtype
from benchmark.correctness.messages import Answer, Gradients, Judgement, OutputForm, ReferenceInfo, Scenario, Strength
from benchmark.correctness.worker.distance import is_inexact, output_name
from benchmark.correctness.worker.judge import Errors, Judge, JudgeOptions
from benchmark.correctness.worker.perturbations import coarsest
from benchmark.correctness.worker.sides.runner import RunOutputs, SideRunner, after_name, gradient_name, told_of
from benchmark.correctness.worker.tolerance import usual_size
from benchmark.models.cases import ModelCase

_PLANTED = 1.01
_UNORDERED = {"sort", "argsort", "msort", "topk", "kthvalue", "median", "nanmedian", "mode"}  # among equal values
_OVERFLOWING = 50  # from about this size on, an exponential does
_STEP_SHARE = 0.001


class ReferenceRun:
    """Of one trial. `theirs` are the candidate's settings."""

    def __init__(self, side: SideRunner, scenario: Scenario, theirs: Settings) -> None:
        self.side, self.scenario, self._theirs = side, scenario, theirs
        side.is_reference = True
        weights = {name: told_of(tensor, scenario.copies_weights) for name, tensor in side.weights.items()}
        packed = outputs.pack(weights) if weights and scenario.edit is None else None
        side.ready(scenario)
        self.own = self._with_gradients() if scenario.backward else side.run(scenario)
        side.writes = side.writes if scenario.backward else self.own.written
        names = map(gradient_name, (*side.instance.inputs, *side.weights))
        self.wanted = [name for name in names if name in self.own.tensors]
        elements = sum(math.prod(form.shape) for form in self.own.forms)
        self.reference_info = ReferenceInfo(
            packed, tuple(side.writes), tuple(self.wanted), self.own.is_random, elements
        )

    def _with_gradients(self) -> RunOutputs:
        """Run with as many as the reference has a derivative for."""
        side, scenario, instance = self.side, self.scenario, self.side.instance
        forward = side.run(Scenario())
        side.writes = forward.written
        inputs = [
            name for name, one in instance.inputs.items() if is_inexact(one) and name in (scenario.shared or [name])
        ]
        inputs = [name for name in inputs if name not in instance.structured]
        weights = [*side.weights]
        if scenario.only_gradient is not None:
            inputs, weights = inputs[scenario.only_gradient :][:1], []
        for names in (inputs, [name for name in inputs if name in instance.wants_gradient], inputs[:1]):
            with contextlib.suppress(Exception):
                return side.run(scenario, [*map(gradient_name, (*names, *weights))])
        return forward

    @cached_property
    def terms(self) -> JudgeOptions:
        side, ours, theirs = self.side, self.side.settings, self._theirs
        given = [outputs.plain(one)[0] for one in side.instance.inputs.values() if one.is_floating_point()]
        given = [one.float() if one.itemsize == 1 else one for one in given if one.numel()]
        mixes = ours.mixes_dtypes_with(theirs)
        dtypes = [torch_dtype(name) for name in (ours.rounding, *theirs.rounding_beside(ours)) if name]
        return JudgeOptions(
            rounding=coarsest(dtypes) if dtypes else None,
            mixes_dtypes=mixes,
            step_share=_STEP_SHARE if mixes else 0,
            by_magnitudes=side.instance.agreement == Agreement.MAGNITUDES,
            gradients=self.wanted,
            is_random=self.own.is_random,
            orders_ties=side.instance.has_ties and self._orders_ties(),
            nan_counts=any(bool(one.isnan().any()) for one in given),
            may_overflow=not all(one.abs().max() < _OVERFLOWING for one in given),
            input_size=max(map(usual_size, given), default=0),
        )

    @cached_property
    def _judge(self) -> Judge:
        return Judge(
            self.own.tensors, self.terms, lambda alter: self.side.run(self.scenario, self.wanted, alter).tensors
        )

    @property
    def _is_whole_model(self) -> bool:
        """Then float64 is run only to settle a doubt, since it takes seconds."""
        return type(self.side.case) is ModelCase

    def _errors(self, answers: Mapping[str, Tensor]) -> Errors:
        loose = [name for name in self.wanted if name in answers and self.scenario.gradients is not Gradients.RIGHT]
        judged = {name: one for name, one in answers.items() if name not in loose}
        found = self._judge.errors(judged) if self._is_whole_model else self._judge.thoroughly(judged)
        for name in loose if self.scenario.gradients is Gradients.FINITE else ():
            if self.own.tensors[name].isfinite().all() and not answers[name].isfinite().all():
                found.problems[name] = f"{name} is NaN or infinite"
        return found

    def _orders_ties(self) -> bool:
        """`argmax` promises the first of equal values. `sort` and its like promise nothing."""
        names = set()

        class Naming(TorchFunctionMode):
            def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                names.update([] if (kwargs or {}).get("stable") else [getattr(func, "__name__", "")])
                return func(*args, **(kwargs or {}))

        with self.side.restoring(), Naming():
            self.side.call()
        return not self.side.weights and names.isdisjoint(_UNORDERED)

    def judge(self, answer: Answer) -> Judgement:
        scenario, instance = self.scenario, self.side.instance
        if form := next(self._unlike(answer.forms), None):
            return Judgement(form=form)
        mutation = next((f"it writes to {name}" for name in answer.written if name not in self.own.written), None)
        aliasing = next((one for one in answer.aliases if one not in self.own.aliases), None)
        if scenario.only_forms or instance.agreement == Agreement.SHAPE:
            return Judgement(mutation=mutation, aliasing=aliasing)
        answers, missing = outputs.unpack(answer.tensors), dict[str, str]()
        missing_part = (
            f"it has no weight with the values of {answer.unmatched[0]}"
            if answer.unmatched and not scenario.backward
            else None
        )
        for name, is_needed in self._lacking(answers, answer.unmatched):
            missing_part = f"it gives no gradient for {name}"
            missing |= {name: missing_part} if is_needed else {}
        if (
            scenario.backward and missing_part and not instance.needs_backward
        ):  # a part has no backward, so the rest is not whole
            answers = {name: one for name, one in answers.items() if name not in self.wanted}
        largest, problems = self._errors(answers)
        for name in self.own.written:
            own, got = self.own.tensors.get(after_name(name)), answers.get(after_name(name))
            is_unlike = own is not None and got is not None and got.shape != own.shape
            problem = problems.pop(after_name(name), f"{name} has another shape after the call" if is_unlike else None)
            mutation = mutation or problem
            problems |= {name: problem} if problem and not self.own.forms else {}  # it is all that the call gives
        first = next(iter((problems | missing).values()), None)
        has_float64 = self._is_whole_model or self._judge.exact is not None
        return Judgement(None, first, mutation, aliasing, largest, missing_part, has_float64)

    def _unlike(self, theirs: list[OutputForm]) -> Iterator[str]:
        """A backend may answer with arrays of its own."""
        ours, settings = self.own.forms, self.side.settings
        may_differ = {
            "type": self._theirs.backend != settings.backend,
            "dtype": self.terms.mixes_dtypes,
            "device": self._theirs.device != settings.device,
        }
        if len(theirs) != len(ours):
            yield f"it has {len(theirs)} outputs, and the reference {len(ours)}"
        for number, (got, wanted) in enumerate(zip(theirs, ours, strict=False)):
            for part in OutputForm._fields:
                if (one := getattr(got, part)) != (other := getattr(wanted, part)) and not may_differ.get(part):
                    yield f"{output_name(number, len(ours))} has the {part} {one}, and the reference's {other}"

    def _lacking(self, answers: Mapping[str, Tensor], unmatched: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
        instance = self.side.instance
        for name in (*instance.inputs, *self.side.weights):
            own = self.own.tensors.get(gradient_name(name))
            if own is not None and gradient_name(name) not in answers and name not in unmatched and own.any():
                yield name, name in instance.wants_gradient or (name not in instance.inputs and instance.needs_backward)

    def strength(self, earlier: ReferenceRun | None) -> Strength:
        def rejects(answers: Mapping[str, Tensor]) -> bool:
            written = [*map(after_name, self.own.written)] if self.own.forms else []
            return bool(self._errors({name: one for name, one in answers.items() if name not in written}).problems)

        if self.side.instance.agreement == Agreement.SHAPE:
            return Strength(False, False)
        planted = {
            name: (one.to(torch.complex128 if one.is_complex() else torch.float64) * _PLANTED).to(one.dtype)
            if is_inexact(one)
            else one.logical_not().to(one.dtype)
            for name, one in self.own.tensors.items()
        }
        return Strength(
            rejects(planted), not self.side.instance.inputs or bool(earlier and rejects(earlier.own.tensors))
        )
