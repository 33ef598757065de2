"""A problem in KernelBench's form, or a solution of it, as a subject in a worker."""

from __future__ import annotations

from benchmark.core.model_cases import ModelCase
from benchmark.core.trials import ProblemCase
from benchmark.worker.graph.models import LoadedModel
from benchmark.worker.subjects.model import ModelSubject
from benchmark.worker.verify import problems


class ProblemSubject(ModelSubject):
    """It stays in training mode."""

    @classmethod
    def identify(cls, case: ModelCase) -> ModelCase:
        return case

    def _load(self) -> LoadedModel:
        assert isinstance(self.case, ProblemCase)
        made_by = self.case, self.settings, self.seed
        return LoadedModel(problems.module_of(*made_by), [problems.arguments_of(*made_by)[0]])
