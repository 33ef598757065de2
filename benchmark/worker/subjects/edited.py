"""A model with the changes that `advise` has chosen, as a subject in a worker."""

from __future__ import annotations

from benchmark.core.advice import EditedCase
from benchmark.worker.advise.faster import edited
from benchmark.worker.graph.models import LoadedModel
from benchmark.worker.subjects.model import ModelSubject


class EditedSubject(ModelSubject):
    case: EditedCase

    def _load(self) -> LoadedModel:
        self._original = model = super()._load()  # held, so that the other side shares it
        frame = model.bind(0, model.inputs[0])
        return LoadedModel(edited(model.module, frame, {}, self.case.edits), [frame])
