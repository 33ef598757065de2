"""A problem in KernelBench's form, or a solution of it, as a subject in a worker."""

from __future__ import annotations

from benchmark.correctness.messages import ProblemCase
from benchmark.correctness.worker.sides import problems
from benchmark.measure.worker.subjects.model import ModelSubject
from benchmark.models.cases import ModelCase
from benchmark.models.worker.models import LoadedModel


class ProblemSubject(ModelSubject):
    """It stays in training mode."""

    @classmethod
    def identify(cls, case: ModelCase) -> ModelCase:
        return case

    def _load(self) -> LoadedModel:
        assert isinstance(self.case, ProblemCase)
        made_by = self.case, self.settings, self.seed
        return LoadedModel(problems.module_of(*made_by), [problems.arguments_of(*made_by)[0]])
