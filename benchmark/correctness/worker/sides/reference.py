"""The reference's side of a trial: it works out what is right, and judges a candidate's answer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmark.base.settings import Settings
from benchmark.base.units import plural
from benchmark.base.vocabulary import Agreement
from benchmark.calls.worker import outputs
from benchmark.calls.worker.inputs import torch_dtype
from benchmark.correctness.messages import Answer, Gradients, Judgement, OutputForm, ReferenceInfo, Scenario, Strength
from benchmark.correctness.worker.distance import is_inexact, output_name
from benchmark.correctness.worker.judge import Errors, Judge, JudgeOptions
from benchmark.correctness.worker.perturbations import Alteration, coarsest
from benchmark.correctness.worker.sides.runner import RunOutputs, SideRunner, after_name, gradient_name, weight_sample
from benchmark.correctness.worker.sides.undefined import ArgumentGuard
from benchmark.correctness.worker.tolerance import typical_size

_PLANTED_FACTOR = 1.01  # makes an answer that a trial ought to reject
# These promise no order among equal values.
_UNORDERED = {"sort", "argsort", "msort", "topk", "kthvalue", "median", "nanmedian", "mode"}
_OVERFLOWING_SIZE = 50  # from about this size of an input on, an exponential overflows
_EXCUSED_SHARE = 0.001  # of the elements may fall across a discontinuity if the sides compute in different dtypes


class ReferenceRun:
    """The reference's answer in one trial. Making one runs the reference."""

    def __init__(self, side: SideRunner, scenario: Scenario, candidate_settings: Settings) -> None:
        self.side = side
        self.scenario = scenario
        self._candidate_settings = candidate_settings
        side.is_reference = True
        side.sorts_eigenvalues = side.instance.gives_eigenvalues and candidate_settings.device != side.settings.device
        weights = self._pack_weights()  # before the scenario changes them, as it will the candidate's
        side.prepare(scenario)
        if side.instance.unchecked_operators:
            with side.restoring(), ArgumentGuard(side.instance.unchecked_operators):
                side.call()
        side.find_state()
        if scenario.backward:
            self._answer = self._run_with_gradients()
        else:
            self._answer = side.run(scenario)
            side.expected_writes = self._answer.written
        possible = map(gradient_name, (*side.instance.inputs, *side.weights))
        self.gradient_names = [name for name in possible if name in self._answer.tensors]
        self.info = ReferenceInfo(
            weights=weights,
            written=tuple(side.expected_writes),
            gradients=tuple(self.gradient_names),
            is_random=self._answer.is_random,
            output_elements=sum(math.prod(form.shape) for form in self._answer.forms),
            sorts_eigenvalues=side.sorts_eigenvalues,
            has_state=bool(side.instance.state.names),
        )

    def _pack_weights(self) -> bytes | None:
        """Return each weight's shape with a sample of it, or with all of it if the candidate is to copy them.

        An edit follows another trial on the same sides, so the candidate has matched its weights already.
        """
        if not self.side.weights or self.scenario.edit is not None:
            return None
        weights: dict[str, Any] = {}
        for name, weight in self.side.weights.items():
            values = weight.detach().cpu() if self.scenario.copies_weights else weight_sample(weight)
            weights[name] = list(weight.shape), values
        return outputs.pack(weights)

    def _run_with_gradients(self) -> RunOutputs:
        """Run through backward, for as many inputs as the reference has a derivative for. If none, run only forward."""
        side, scenario = self.side, self.scenario
        instance = side.instance
        forward = side.run(Scenario())
        side.expected_writes = forward.written
        inputs = [name for name in instance.inputs if is_inexact(instance.inputs[name])]
        inputs = [name for name in inputs if name not in instance.structured]
        if scenario.shared is not None:
            inputs = [name for name in inputs if name in scenario.shared]
        weights = [*side.weights]
        if scenario.only_gradient is not None:
            inputs = inputs[scenario.only_gradient :][:1]
            weights = []
        required = [name for name in inputs if name in instance.wants_gradient]
        for chosen in (inputs, required, inputs[:1]):
            with contextlib.suppress(Exception):
                return side.run(scenario, [gradient_name(name) for name in chosen + weights])
        return forward

    # Setting up the judge

    @cached_property
    def judge_options(self) -> JudgeOptions:
        """What the judge has to know about the two sides' settings and the trial's inputs."""
        instance = self.side.instance
        reference, candidate = self.side.settings, self._candidate_settings
        floats = [outputs.plain(tensor)[0] for tensor in instance.inputs.values() if tensor.is_floating_point()]
        floats = [tensor.float() if tensor.itemsize == 1 else tensor for tensor in floats if tensor.numel()]
        mixes_dtypes = reference.mixes_dtypes_with(candidate)
        # The reference's dtype counts too: its inputs are rounded to that, and a finer candidate's are not.
        names = (*reference.rounding_beside(candidate), *candidate.rounding_beside(reference))
        dtypes = [torch_dtype(name) for name in names]
        gives_indices = any(tensor.dtype == torch.int64 for tensor in self._answer.tensors.values())
        return JudgeOptions(
            rounding=coarsest(dtypes) if dtypes else None,
            mixes_dtypes=mixes_dtypes,
            excused_share=_EXCUSED_SHARE if mixes_dtypes else 0,
            by_magnitudes=instance.agreement == Agreement.MAGNITUDES,
            gradients=self.gradient_names,
            is_random=self._answer.is_random,
            orders_ties=instance.has_ties and self._orders_ties(),
            is_unordered=gives_indices and self._calls_unordered,
            nan_counts=any(bool(tensor.isnan().any()) for tensor in floats),
            may_overflow=not all(tensor.abs().max() < _OVERFLOWING_SIZE for tensor in floats),
            input_size=max(map(typical_size, floats), default=0),
        )

    def _orders_ties(self) -> bool:
        """Return whether the reference promises which of equal values it picks. `argmax` does, and `sort` does not."""
        return not self.side.weights and not self._calls_unordered

    @cached_property
    def _calls_unordered(self) -> bool:
        """Whether the reference calls a function that promises no order among equal values."""
        with self.side.restoring(), _FunctionLog() as log:
            self.side.call()
        return not log.names.isdisjoint(_UNORDERED)

    @cached_property
    def _judge(self) -> Judge:
        def rerun(alter: Alteration) -> dict[str, Tensor]:
            return self.side.run(self.scenario, self.gradient_names, alter).tensors

        return Judge(self._answer.tensors, self.judge_options, rerun)

    # Judging

    def judge(self, answer: Answer) -> Judgement:
        """Return all that is wrong with a candidate's answer. If its outputs have the wrong form, only that is said."""
        scenario, instance = self.scenario, self.side.instance
        if form := self._form_problem(answer.forms):
            return Judgement(form=form)
        mutation = next((f"it writes to {name}" for name in answer.written if name not in self._answer.written), None)
        aliasing = next((alias for alias in answer.aliases if alias not in self._answer.aliases), None)
        if scenario.only_forms or instance.agreement == Agreement.SHAPE:
            return Judgement(mutation=mutation, aliasing=aliasing)

        tensors = outputs.unpack(answer.tensors)
        if scenario.only_finiteness:
            return Judgement(values=self._lost_finiteness(tensors), mutation=mutation, aliasing=aliasing)
        missing_gradients = self._missing_gradients(tensors, answer.unmatched)
        missing_part = None
        if missing_gradients:
            missing_part = [*missing_gradients.values()][-1]
        elif answer.unmatched and not scenario.backward:
            missing_part = f"it has no weight with the values of {answer.unmatched[0]}"
        if scenario.backward and missing_part and not instance.needs_backward:
            # A part of it has no backward, so the gradients that it does give are not whole.
            tensors = {name: tensor for name, tensor in tensors.items() if name not in self.gradient_names}

        max_error, problems = self._compare(tensors)
        wrong_writes = self._take_wrong_writes(tensors, problems)
        if not self._answer.forms:  # what it writes is all that the call gives
            problems |= wrong_writes
        problems |= {name: problem for name, problem in missing_gradients.items() if self._needs_gradient(name)}
        return Judgement(
            values=next(iter(problems.values()), None),
            mutation=mutation or next(iter(wrong_writes.values()), None),
            aliasing=aliasing,
            max_error=max_error,
            missing_part=missing_part,
            has_float64=instance.is_large or self._judge.exact is not None,
        )

    def _lost_finiteness(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Return which of an answer's tensors has a NaN or an infinity where the reference has a number, if any."""
        for name, expected in self._answer.tensors.items():
            if name in tensors and (expected.isfinite() & ~tensors[name].isfinite()).any():
                return f"{name} is NaN or infinite"
        return None

    def _form_problem(self, forms: list[OutputForm]) -> str | None:
        """Return the first way in which outputs differ from the reference's in number, type, dtype, shape or device."""
        expected_forms = self._answer.forms
        reference, candidate = self.side.settings, self._candidate_settings
        may_differ = {
            "type": candidate.backend != reference.backend,  # a backend may answer with arrays of its own
            "dtype": self.judge_options.mixes_dtypes,
            "shape": False,
            "device": candidate.device != reference.device,
        }
        if len(forms) != len(expected_forms):
            return f"it has {plural(len(forms), 'output')}, and the reference has {len(expected_forms)}"
        for number, (form, expected_form) in enumerate(zip(forms, expected_forms, strict=True)):
            for part, actual, expected in zip(OutputForm._fields, form, expected_form, strict=True):
                if actual != expected and not may_differ[part]:
                    return f"{output_name(number, len(forms))} has the {part} {actual}, and the reference's {expected}"
        return None

    def _compare(self, tensors: Mapping[str, Tensor]) -> Errors:
        """Judge the values of an answer's tensors. Gradients are held to as much as the scenario requires of them."""
        exempt = []
        if self.scenario.gradients is not Gradients.RIGHT:
            exempt = [name for name in self.gradient_names if name in tensors]
        compared = {name: tensor for name, tensor in tensors.items() if name not in exempt}
        # A large side takes seconds in float64, so it runs in that only to resolve a doubt.
        is_large = self.side.instance.is_large
        errors = self._judge.compare(compared) if is_large else self._judge.compare_thoroughly(compared)
        if self.scenario.gradients is Gradients.FINITE:
            for name in exempt:
                if self._answer.tensors[name].isfinite().all() and not tensors[name].isfinite().all():
                    errors.problems[name] = f"{name} is NaN or infinite"
        return errors

    def _take_wrong_writes(self, tensors: Mapping[str, Tensor], problems: dict[str, str]) -> dict[str, str]:
        """Return how each tensor that the reference writes to is left otherwise, and remove that from `problems`."""
        wrong_writes = {}
        for name in self._answer.written:
            after = after_name(name)
            expected, actual = self._answer.tensors.get(after), tensors.get(after)
            if after in problems:
                wrong_writes[name] = problems.pop(after)
            elif expected is not None and actual is not None and actual.shape != expected.shape:
                wrong_writes[name] = f"{name} has another shape after the call"
        return wrong_writes

    def _missing_gradients(self, tensors: Mapping[str, Tensor], unmatched: tuple[str, ...]) -> dict[str, str]:
        """Return a sentence for each input and weight whose gradient an answer lacks, unless that is all zeros."""
        missing = {}
        for name in (*self.side.instance.inputs, *self.side.weights):
            expected = self._answer.tensors.get(gradient_name(name))
            if expected is not None and gradient_name(name) not in tensors and name not in unmatched and expected.any():
                missing[name] = f"it gives no gradient for {name}"
        return missing

    def _needs_gradient(self, name: str) -> bool:
        """Return whether a candidate is wrong if it gives no gradient for this input or weight."""
        instance = self.side.instance
        return name in instance.wants_gradient if name in instance.inputs else instance.needs_backward

    # How much a pass means

    def strength(self, earlier: ReferenceRun | None) -> Strength:
        """Return whether this trial rejects an answer that is 1% off, and the answer to an earlier trial."""
        if self.side.instance.agreement == Agreement.SHAPE:
            return Strength(sees_error=False, sees_inputs=False)
        planted = {name: _with_planted_error(tensor) for name, tensor in self._answer.tensors.items()}
        return Strength(
            sees_error=self._rejects(planted),
            sees_inputs=not self.side.instance.inputs or bool(earlier and self._rejects(earlier._answer.tensors)),
        )

    def _rejects(self, tensors: Mapping[str, Tensor]) -> bool:
        """Return whether an answer would be wrong. What it writes to counts only if the call has no outputs."""
        if self._answer.forms:
            written = {after_name(name) for name in self._answer.written}
            tensors = {name: tensor for name, tensor in tensors.items() if name not in written}
        return bool(self._compare(tensors).problems)


class _FunctionLog(TorchFunctionMode):
    """Collects the names of the torch functions that are called, except those called with `stable=True`."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not kwargs.get("stable"):
            self.names.add(getattr(func, "__name__", ""))
        return func(*args, **kwargs)


def _with_planted_error(tensor: Tensor) -> Tensor:
    """Return a wrong copy of a tensor: 1% too large, or logically negated if it holds integers."""
    if not is_inexact(tensor):
        return tensor.logical_not().to(tensor.dtype)
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return (tensor.to(wide) * _PLANTED_FACTOR).to(tensor.dtype)
