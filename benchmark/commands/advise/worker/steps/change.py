"""What all changes of a step have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from benchmark.commands.advise.messages import StepProposal
from benchmark.process.messages import Difference


class Change(ABC):
    """A change that can be made to a running loop between two steps, and taken back."""

    proposal: StepProposal
    relative_error: float | None = None  # set by `check`, if the change lowers precision

    @abstractmethod
    def applied(self) -> AbstractContextManager[None]:
        """Return a context in which steps run as they would with the proposal's code."""

    @abstractmethod
    def check(self) -> Difference:
        """Return how the results differ with the change, and leave the loop as it was. It may raise."""
