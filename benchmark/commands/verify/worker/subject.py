"""Lets a worker time a problem in KernelBench's form, or a solution of it, as it would a model."""

from __future__ import annotations

from benchmark.correctness.messages import ProblemCase
from benchmark.correctness.worker.sides import problems
from benchmark.measure.worker.subjects.model import ModelSubject
from benchmark.models.cases import ModelCase
from benchmark.models.worker.models import LoadedModel


class ProblemSubject(ModelSubject):
    """A problem or a solution that is timed. Its module stays in training mode, as KernelBench runs it."""

    @classmethod
    def identify(cls, case: ModelCase) -> ModelCase:
        """Return the case as it is, since its file's path identifies it already."""
        return case

    def _load(self) -> LoadedModel:
        assert isinstance(self.case, ProblemCase)
        module = problems.build_module(self.case, self.settings, self.seed)
        arguments, _ = problems.build_arguments(self.case, self.settings, self.seed)
        return LoadedModel(module, [arguments])
