"""Sets the outputs of one side against another's, for those who hold them as a plain list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from benchmark.base.vocabulary import Agreement
from benchmark.correctness.worker.distance import is_inexact, output_name
from benchmark.correctness.worker.judge import Judge, JudgeOptions, Named
from benchmark.correctness.worker.perturbations import Alteration, coarsest
from benchmark.process.messages import Difference

# Gives eager's outputs, on altered inputs and weights if it is asked to. Further tensors may follow them.
Eager = Callable[[Alteration | None], list[Tensor]]
_STEP_SHARE = 0.1  # a side in another dtype is timed to see what that buys, so only a gross error counts


class Expected:
    def __init__(
        self,
        outputs: Sequence[Tensor],
        eager: Eager | None = None,
        agreement: Agreement = Agreement.VALUES,
        rounding: Sequence[str | None] = (),
        any_dtype: bool = False,
        are_gradients: bool = False,
        orders_ties: bool | None = None,
    ) -> None:
        """`rounding` names dtypes that a side computes in, whichever its results have.

        `orders_ties` says whether an index among equal values must be the expected one. With None, rounding decides.
        """
        self._outputs, self._eager, self._agreement = outputs, eager, agreement
        self._names = [output_name(number, len(outputs)) for number in range(len(outputs))]
        self._names = [name.replace("output", "gradient") for name in self._names] if are_gradients else self._names
        dtypes = [getattr(torch, name) for name in rounding if name]
        self._terms = JudgeOptions(
            rounding=coarsest(dtypes) if dtypes else None,
            mixes_dtypes=any_dtype,
            step_share=_STEP_SHARE if any_dtype else 0,
            by_magnitudes=agreement == Agreement.MAGNITUDES,
            gradients=self._names if are_gradients else (),
            orders_ties=orders_ties is True,
            parts_ties=orders_ties is False,
        )

    def unlike(self, actual: Sequence[Tensor]) -> str | None:
        """Return how outputs differ in number, shape or dtype."""
        if len(actual) != len(self._outputs):
            return f"{len(actual)} outputs against {len(self._outputs)}"
        for name, got, wanted in zip(self._names, actual, self._outputs, strict=True):
            if got.shape != wanted.shape:
                return f"{name} has shape {list(got.shape)} against {list(wanted.shape)}"
            if got.dtype != wanted.dtype and not self._terms.mixes_dtypes:
                return f"{name} has dtype {got.dtype} against {wanted.dtype}".replace("torch.", "")
        return None

    def difference(self, actual: Sequence[Tensor]) -> Difference:
        """`max_error` is the largest absolute difference from the expected outputs."""
        if (form := self.unlike(actual)) or self._agreement == Agreement.SHAPE:
            return Difference(None, form)
        if self._terms.mixes_dtypes and (dtypes := [one.dtype for one in actual if is_inexact(one)]):
            self._terms = replace(self._terms, rounding=coarsest([self._terms.rounding, *dtypes]))
        found = Judge(self._named(self._outputs), self._terms).cheaply(self._named(actual))
        if found.problems and self._judge_of_eager:
            found = found._replace(problems=self._judge_of_eager.errors(self._named(actual)).problems)
        return found.difference

    def error(self, actual: Sequence[Tensor]) -> tuple[Difference, bool]:
        """Return the difference from float64, and whether eager runs in that. The expected outputs are eager's own."""
        if (form := self.unlike(actual)) or self._agreement == Agreement.SHAPE:
            return Difference(None, form), True
        judge = self._judge(self._outputs)
        kinds = {one.dtype for one in (judge.exact or {}).values() if is_inexact(one)}
        is_wide = not kinds or not kinds.isdisjoint({torch.float64, torch.complex128})
        has_float64 = (judge.exact is not None and is_wide) or not any(map(is_inexact, self._outputs))
        return judge.thoroughly(self._named(actual)).difference, has_float64

    def _named(self, outputs: Sequence[Tensor]) -> Named:
        return dict(zip(self._names, outputs, strict=False))

    def _judge(self, outputs: Sequence[Tensor]) -> Judge:
        eager = self._eager
        return Judge(self._named(outputs), self._terms, eager and (lambda alter: self._named(eager(alter))))

    @cached_property
    def _judge_of_eager(self) -> Judge | None:
        """None unless another run gives the expected outputs again. One that did not would excuse anything."""
        try:
            again = self._eager(None)[: len(self._outputs)] if self._eager else None
        except Exception:
            return None
        if again is None or self.unlike(again):
            return None
        judge = self._judge(again)
        return None if judge.errors(self._named(self._outputs)).problems else judge
