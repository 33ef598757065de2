"""What is searched: the commits of a git range, or a list of environments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from benchmark.base import git
from benchmark.base.errors import UsageError, one_line
from benchmark.base.publishing import runnable_path
from benchmark.base.settings import Launch
from benchmark.commands.shared.checkouts import Checkouts, Unbuilt
from benchmark.process.processes import interpreter

_MOST_FILES = 200  # of a commit's changed files, that a result names


class Revisions(ABC):
    """The versions of the code from a good one to a bad one. Each is known by a name."""

    good: str
    bad: str
    has_own_pythons = True  # each revision runs in an interpreter of its own

    @abstractmethod
    def between(self, goods: Collection[str], bad: str) -> list[str]:
        """Return the revisions before `bad` that could be bad too. Those that best halve the rest come first."""

    @abstractmethod
    def parent(self, revision: str) -> str:
        """Return the revision just before this one."""

    @abstractmethod
    def launch(self, revision: str, side: str, workspace: Path) -> Launch:
        """Make a revision ready to run, in the place of what that side held before. Raise Unbuilt if that fails."""

    @abstractmethod
    def in_order(self, revisions: Collection[str]) -> list[str]:
        """Return the revisions with the oldest first."""

    def baseline_of(self, revision: str) -> str:
        """Return the good revision that this one is compared with."""
        return self.good

    def subject(self, revision: str) -> str | None:
        """Return the first line of a commit's message."""
        return None

    def changed_files(self, revision: str) -> list[str]:
        """Return the files in which a commit differs from its parent."""
        return []


class Environments(Revisions):
    """Python environments, in the order in which the user gave them."""

    def __init__(self, pythons: Sequence[str], common: Launch) -> None:
        launches = [replace(common, python=interpreter(python)) for python in pythons]
        self._launches = dict(zip(map(runnable_path, pythons), launches, strict=True))
        if len(self._launches) < max(len(pythons), 2):
            raise UsageError("give --good and --bad, or --python for each of several environments, the good one first")
        self._order = list(self._launches)
        self.good, self.bad = self._order[0], self._order[-1]

    def between(self, goods: Collection[str], bad: str) -> list[str]:
        low, high = max(map(self._order.index, goods)), self._order.index(bad)
        return [self._order[place] for place in sorted(range(low + 1, high), key=lambda n: abs(2 * n - low - high))]

    def parent(self, revision: str) -> str:
        return self._order[self._order.index(revision) - 1]

    def in_order(self, revisions: Collection[str]) -> list[str]:
        return sorted(revisions, key=self._order.index)

    def launch(self, revision: str, side: str, workspace: Path) -> Launch:
        return self._launches[revision]


class Commits(Revisions):
    """The commits of a git range. Each is checked out and built in a folder apart from the user's checkout."""

    def __init__(self, good: str, bad: str, common: Launch, build: str | None, python: str | None) -> None:
        self._checkouts = Checkouts(common, build, "--good and --bad need")
        self._python = python
        self.has_own_pythons = python is not None
        self.root = self._checkouts.root
        self.good, self.bad = self._checkouts.commit_of("--good", good), self._checkouts.commit_of("--bad", bad)
        if self.good == self.bad:
            raise UsageError("--good and --bad are the same commit; give an earlier one as --good")
        if git.output(self.root, "rev-list", "-1", self.good, f"^{self.bad}"):
            fix = "swap them, or name their merge base as --good"
            raise UsageError(f"--good {good} is no ancestor of --bad {bad}; {fix}")
        if python is not None and self._checkouts.inside(python) is None:
            raise UsageError("with --good and --bad, --python names an environment that --build makes, such as .venv")

    def baseline_of(self, revision: str) -> str:
        """Return the merge base with the good end. A branch that forked before that end may lack its speed-ups."""
        try:
            return git.output(self.root, "merge-base", self.good, revision)
        except UsageError:  # they share no history
            return self.good

    def between(self, goods: Collection[str], bad: str) -> list[str]:
        excluded = [f"^{good}" for good in goods]
        lines = git.output(self.root, "rev-list", "--bisect-all", bad, *excluded, "--").splitlines()
        return [commit for line in lines if (commit := line.split()[0]) != bad]

    def parent(self, revision: str) -> str:
        return git.output(self.root, "rev-parse", f"{revision}^")

    def in_order(self, revisions: Collection[str]) -> list[str]:
        commits = git.output(self.root, "rev-list", "--topo-order", "--reverse", self.bad, f"^{self.good}", "--")
        wanted = set(revisions)
        return [commit for commit in commits.split() if commit in wanted]

    def subject(self, revision: str) -> str:
        return one_line(git.output(self.root, "log", "-1", "--no-show-signature", "--format=%s", revision, "--"), 200)

    def changed_files(self, revision: str) -> list[str]:
        names = git.output(self.root, "diff-tree", "-r", "-z", "--name-only", f"{revision}^", revision)
        return [name for name in names.split("\0") if name][:_MOST_FILES]

    def launch(self, revision: str, side: str, workspace: Path) -> Launch:
        tree = workspace / side
        launch = self._checkouts.launch(revision, tree)
        if self._python is None:
            return launch
        try:  # what is installed there is what counts, and not the sources beside it
            python = interpreter(str(tree / str(self._checkouts.inside(self._python))))
        except UsageError:
            raise Unbuilt(f"the build made no environment {self._python}") from None
        return replace(launch, python=python, tree=None)
