"""What is searched: the commits of a git range, or a list of environments."""

from __future__ import annotations

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from benchmark.core import git
from benchmark.core.commands import public_text, reaching_path
from benchmark.core.errors import UsageError, one_line
from benchmark.core.files import is_code_file
from benchmark.core.settings import Launch
from benchmark.execute.processes import interpreter

_MOST_FILES = 200


class Unbuilt(Exception):
    """A revision cannot be made ready."""


class Revisions(ABC):
    good: str
    bad: str
    has_own_pythons = True

    @abstractmethod
    def between(self, goods: Collection[str], bad: str) -> list[str]:
        """Those that could be bad before `bad`, the ones that halve the rest best first."""

    @abstractmethod
    def parent(self, revision: str) -> str: ...

    @abstractmethod
    def launch(self, revision: str, side: str, workspace: Path) -> Launch:
        """Makes it ready, in the place of what that side held before. Raises Unbuilt."""

    @abstractmethod
    def in_order(self, revisions: Collection[str]) -> list[str]:
        """The oldest first."""

    def subject(self, revision: str) -> str | None:
        return None

    def changed_files(self, revision: str) -> list[str]:
        return []


class Environments(Revisions):
    def __init__(self, pythons: Sequence[str], common: Launch) -> None:
        launches = [replace(common, python=interpreter(python)) for python in pythons]
        self._launches = dict(zip(map(reaching_path, pythons), launches, strict=True))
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
    """Each side has a clone that borrows the repository's objects, so nothing is written to the repository."""

    def __init__(self, good: str, bad: str, common: Launch, build: str | None, python: str | None) -> None:
        self._common, self._build, self._python, self.has_own_pythons = common, build, python, python is not None
        self.root = _repository(common.load)
        self.good, self.bad = self._named("--good", good), self._named("--bad", bad)
        if self.good == self.bad:
            raise UsageError("--good and --bad are the same commit")
        if git.output(self.root, "rev-list", "-1", self.good, f"^{self.bad}"):
            cure = "swap them, or name their merge base as --good"
            raise UsageError(f"--good {good} is no ancestor of --bad {bad}; {cure}")
        if python is not None and self._inside(python) is None:
            raise UsageError("with --good and --bad, --python names an environment that --build makes, such as .venv")
        self._versioned: dict[str, bool] = {}

    def _named(self, flag: str, name: str) -> str:
        try:
            return git.output(self.root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except UsageError:
            is_shallow = git.output(self.root, "rev-parse", "--is-shallow-repository") == "true"
            cure = ", which is a shallow clone; git fetch --unshallow" if is_shallow else ""
            raise UsageError(f"{flag} {name} is no commit of the repository {self.root.name}{cure}") from None

    def between(self, goods: Collection[str], bad: str) -> list[str]:
        lines = git.output(self.root, "rev-list", "--bisect-all", bad, *(f"^{one}" for one in goods), "--").splitlines()
        return [commit for line in lines if (commit := line.split()[0]) != bad]

    def parent(self, revision: str) -> str:
        return git.output(self.root, "rev-parse", f"{revision}^")

    def in_order(self, revisions: Collection[str]) -> list[str]:
        commits = git.output(self.root, "rev-list", "--topo-order", "--reverse", self.bad, f"^{self.good}", "--")
        return [*filter(set(revisions).__contains__, commits.split())]

    def subject(self, revision: str) -> str:
        return one_line(git.output(self.root, "log", "-1", "--no-show-signature", "--format=%s", revision, "--"), 200)

    def changed_files(self, revision: str) -> list[str]:
        names = git.output(self.root, "diff-tree", "-r", "-z", "--name-only", f"{revision}^", revision)
        return [name for name in names.split("\0") if name][:_MOST_FILES]

    def launch(self, revision: str, side: str, workspace: Path) -> Launch:
        tree, mark = workspace / side, workspace / f"{side}.built"
        if not (mark.exists() and mark.read_text() == revision):
            mark.unlink(missing_ok=True)
            self._check_out(revision, tree)
            self._make(tree)
            mark.write_text(revision)
        sources = [self._source(source, tree) for source in self._common.load]
        beside = [tree / inner.parent for source in self._common.load if (inner := self._inside(source))]
        first = dict.fromkeys(map(str, [*beside, self._folder(tree), tree, tree / "src"]))
        launch = replace(self._common, load=tuple(sources), folder=str(self._folder(tree)), first_on_path=tuple(first))
        if self._python is None:
            return launch
        try:  # what is installed there is what counts, and not the sources beside it
            return replace(launch, python=interpreter(str(tree / str(self._inside(self._python)))), first_on_path=())
        except UsageError:
            raise Unbuilt(f"the build made no environment {self._python}") from None

    def _inside(self, path: str) -> Path | None:
        """Its place in the repository. Only its folder's links are followed."""
        whole = Path(path).expanduser().absolute()
        whole = whole.parent.resolve() / whole.name
        return whole.relative_to(self.root) if whole.is_relative_to(self.root) else None

    def _folder(self, tree: Path) -> Path:
        """What stands for the working folder."""
        folder = tree / (self._inside(os.getcwd()) or "")
        return folder if folder.is_dir() else tree

    def _source(self, source: str, tree: Path) -> str:
        """A file that the good end lacks, such as a benchmark that was written later, is the user's own throughout."""
        if not is_code_file(source):
            return source
        inner = self._inside(source)
        is_versioned = self._versioned.setdefault(source, inner is not None and (tree / inner).exists())
        return str(tree / inner) if inner and is_versioned else os.path.abspath(source)

    def _check_out(self, revision: str, tree: Path) -> None:
        """What the last build made stays, so that the next is incremental."""
        if not (tree / ".git" / "objects" / "info" / "alternates").exists():
            git.output(tree.parent, "clone", "--quiet", "--shared", "--no-checkout", "--", self.root, tree)
        (tree / ".git" / "index.lock").unlink(missing_ok=True)  # of a checkout that was killed
        git.output(tree, "checkout", "--quiet", "--force", "--detach", revision)
        git.output(tree, "clean", "-fxq", "--", "*.pyc")  # Python misses an edit of equal size within a second

    def _make(self, tree: Path) -> None:
        if self._build is None:
            return
        log = tree.with_suffix(".log")
        with log.open("wb") as file:
            status = subprocess.run(
                self._build,
                shell=True,
                cwd=self._folder(tree),
                env=git.environment(),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            ).returncode
        if status:
            lines = [
                line for line in log.read_text(errors="replace").replace(f"{tree}/", "").splitlines() if line.strip()
            ]
            telling = [line for line in lines if "error" in line.lower()][:1] or lines[-1:]
            raise Unbuilt(
                ": ".join([f"the build exited with {status}", *(one_line(public_text(one)) for one in telling)])
            )


def _repository(sources: Sequence[str]) -> Path:
    """That of the first loaded file which lies in one, else that of the working folder."""
    for folder in [
        *(Path(source).expanduser().absolute().parent for source in sources if is_code_file(source)),
        Path.cwd(),
    ]:
        try:
            return Path(git.output(folder, "rev-parse", "--show-toplevel")).resolve()
        except UsageError as error:
            cause = error
    raise UsageError(f"--good and --bad need a git repository, here or around the loaded file ({cause})")
