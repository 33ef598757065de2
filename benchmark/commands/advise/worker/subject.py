"""A model with the changes that `advise` has chosen, as a subject in a worker."""

from __future__ import annotations

from benchmark.commands.advise.messages import EditedCase
from benchmark.commands.advise.worker.faster import edited
from benchmark.measure.worker.subjects.model import ModelSubject
from benchmark.models.worker.models import LoadedModel


class EditedSubject(ModelSubject):
    """An edited copy of a model, on the original's inputs."""

    case: EditedCase

    def _load(self) -> LoadedModel:
        self._original = model = super()._load()  # held, so that the other side shares it
        frame = model.bind(0, model.inputs[0])
        return LoadedModel(edited(model.module, frame, {}, self.case.edits, shares_weights=True), [frame])
