"""The judge for callers that hold outputs as a plain list: `ab`, backends, models and advice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from benchmark.base.vocabulary import Agreement
from benchmark.correctness.worker.distance import is_inexact, output_name
from benchmark.correctness.worker.judge import Judge, JudgeOptions, NamedTensors
from benchmark.correctness.worker.perturbations import Alteration, coarsest
from benchmark.process.messages import Difference

# Runs the reference eagerly, on altered inputs and weights if it is given an alteration, and returns its outputs.
# Further tensors may follow them.
RunEagerly = Callable[[Alteration | None], list[Tensor]]

# Of the elements may be wrong between dtypes. A side in another dtype is timed to see what that buys, so only a gross
# error counts.
_EXCUSED_SHARE = 0.1


class Expected:
    """A reference's outputs or gradients, with which those of another side can be compared."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        eager: RunEagerly | None = None,
        agreement: Agreement = Agreement.VALUES,
        rounding: Sequence[str | None] = (),
        any_dtype: bool = False,
        are_gradients: bool = False,
        orders_ties: bool | None = None,
    ) -> None:
        """Hold the outputs. Without `eager` to run the reference again, only a rounding step is allowed for.

        `rounding` names dtypes that a side computes in, whichever its results have. `any_dtype` lets the other side's
        results have other dtypes. `orders_ties` says whether an index among equal values must be the expected one;
        with None, it must unless rounding can change it.
        """
        self._outputs = outputs
        self._eager = eager
        self._agreement = agreement
        self._names = [output_name(number, len(outputs)) for number in range(len(outputs))]
        if are_gradients:
            self._names = [name.replace("output", "gradient") for name in self._names]
        dtypes = [getattr(torch, name) for name in rounding if name]
        self._options = JudgeOptions(
            rounding=coarsest(dtypes) if dtypes else None,
            mixes_dtypes=any_dtype,
            excused_share=_EXCUSED_SHARE if any_dtype else 0,
            by_magnitudes=agreement == Agreement.MAGNITUDES,
            gradients=self._names if are_gradients else (),
            orders_ties=orders_ties is True,
            breaks_ties=orders_ties is False,
        )

    def form_problem(self, actual: Sequence[Tensor]) -> str | None:
        """Return how outputs differ from the expected ones in number, shape or dtype, if they do."""
        if len(actual) != len(self._outputs):
            return f"{len(actual)} outputs against {len(self._outputs)}"
        for name, tensor, expected in zip(self._names, actual, self._outputs, strict=True):
            if tensor.shape != expected.shape:
                return f"{name} has shape {list(tensor.shape)} against {list(expected.shape)}"
            if tensor.dtype != expected.dtype and not self._options.mixes_dtypes:
                return f"{name} has dtype {tensor.dtype} against {expected.dtype}".replace("torch.", "")
        return None

    def difference(self, actual: Sequence[Tensor]) -> Difference:
        """Return the largest absolute difference from the expected outputs, and what is wrong, if anything.

        The reference runs again only if a rounding step does not explain the difference.
        """
        if (problem := self.form_problem(actual)) or self._agreement == Agreement.SHAPE:
            return Difference(None, problem)
        if self._options.mixes_dtypes and (dtypes := [tensor.dtype for tensor in actual if is_inexact(tensor)]):
            self._options = replace(self._options, rounding=coarsest([self._options.rounding, *dtypes]))
        errors = Judge(self._named(self._outputs), self._options).compare_cheaply(self._named(actual))
        if errors.problems and self._judge_of_rerun:
            errors = errors._replace(problems=self._judge_of_rerun.compare(self._named(actual)).problems)
        return errors.difference

    def error(self, actual: Sequence[Tensor]) -> tuple[Difference, bool]:
        """Return the difference from the reference in float64, and whether the reference runs in float64 at all.

        The expected outputs must be those that `eager` gives.
        """
        if (problem := self.form_problem(actual)) or self._agreement == Agreement.SHAPE:
            return Difference(None, problem), True
        judge = self._new_judge(self._outputs)
        exact_dtypes = {tensor.dtype for tensor in (judge.exact or {}).values() if is_inexact(tensor)}
        is_wide = not exact_dtypes or not exact_dtypes.isdisjoint({torch.float64, torch.complex128})
        has_float64 = (judge.exact is not None and is_wide) or not any(map(is_inexact, self._outputs))
        return judge.compare_thoroughly(self._named(actual)).difference, has_float64

    def _named(self, outputs: Sequence[Tensor]) -> NamedTensors:
        """Return outputs by the names that messages use. Any beyond the expected number are dropped."""
        return dict(zip(self._names, outputs, strict=False))

    def _new_judge(self, outputs: Sequence[Tensor]) -> Judge:
        """Return a judge that takes `outputs` as the reference's answer, and can run the reference again."""
        eager = self._eager
        if eager is None:
            return Judge(self._named(outputs), self._options)
        return Judge(self._named(outputs), self._options, lambda alter: self._named(eager(alter)))

    @cached_property
    def _judge_of_rerun(self) -> Judge | None:
        """The judge of a fresh run of the reference.

        None unless that run gives the expected outputs again. A reference that did not would excuse anything.
        """
        if self._eager is None:
            return None
        try:
            rerun = self._eager(None)[: len(self._outputs)]
        except Exception:
            return None
        if self.form_problem(rerun):
            return None
        judge = self._new_judge(rerun)
        return None if judge.compare(self._named(self._outputs)).problems else judge
