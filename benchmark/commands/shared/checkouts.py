"""Checkouts of a repository's revisions, or copies of its working tree, built and ready for workers to import.

Each is a clone that borrows the repository's objects, so nothing is written to the repository.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchmark.base import git
from benchmark.base.errors import UsageError, one_line
from benchmark.base.files import is_code_file, is_installed
from benchmark.base.publishing import public_text
from benchmark.base.secrets import secrets_among, without_secrets
from benchmark.base.settings import Launch, SourceTree

WORKING_TREE = "the working tree"  # as a revision

# The build runs in a process group of its own, beside a shell that ends the group when our end of its input closes.
# So the build ends with us, even after kill -9.
_WATCHED_BUILD = """
exec 3<&0
(trap '' TERM; read _ <&3; kill -s TERM 0; sleep 2; kill -s KILL 0) &
sh -c "$1" </dev/null 3<&-
"""
_MOST_COPIED_BYTES = 2**26  # a larger file that git does not track is data, and gets a link
_VERSION_FILES = (":(glob)**/*version*.py",)  # that an install generates, and that a package cannot be imported without


class Unbuilt(Exception):
    """A revision cannot be made ready."""


class Checkouts:
    """Makes checkouts of the repository that holds the user's loaded files or tests."""

    def __init__(self, common: Launch, build: str | None, flags: str) -> None:
        """Find the repository.

        `build` is the user's shell command, and `flags` names what needs a repository, for a message.
        """
        self._common, self._build = common, build
        self.root = _repository([*filter(is_code_file, common.load), *map(_file_among_tests, common.tests)], flags)
        self._versioned: dict[str, bool] = {}

    def commit_of(self, flag: str, name: str) -> str:
        """Return the hash of the commit that `name` stands for. `flag` is the option that gave it, for a message."""
        try:
            return git.output(self.root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except UsageError:
            is_shallow = git.output(self.root, "rev-parse", "--is-shallow-repository") == "true"
            fix = ", which is a shallow clone; git fetch --unshallow" if is_shallow else ""
            with contextlib.suppress(UsageError):
                git.output(self.root, "rev-parse", "--verify", "--end-of-options", f"origin/{name}^{{commit}}")
                fix = f"; did you mean origin/{name}?"
            raise UsageError(f"{flag} {name} is no commit of the repository {self.root.name}{fix}") from None

    def launch(self, revision: str, tree: Path) -> Launch:
        """Put a revision into `tree`, and return how its workers start. The first one says which files are versioned.

        Raises Unbuilt.
        """
        mark = tree.with_suffix(".built")
        if not (mark.exists() and mark.read_text() == revision):
            mark.unlink(missing_ok=True)
            self._check_out(tree, revision)
            self._run_build(tree)
            mark.write_text(revision)
        files = [
            tree / inner for source in self._common.load if is_code_file(source) and (inner := self.inside(source))
        ]
        folders = [
            *(file.parent for file in files),
            *map(package_parent, files),
            self._folder(tree),
            tree,
            tree / "src",
        ]
        return replace(
            self._common,
            load=tuple(self._locate_source(source, tree) for source in self._common.load),
            tests=tuple(self._locate_tests(tests, tree) for tests in self._common.tests),
            folder=str(self._folder(tree)),
            tree=SourceTree(str(tree), tuple(dict.fromkeys(map(str, folders))), str(self.root), is_checkout=True),
        )

    def inside(self, path: str) -> Path | None:
        """Return a path relative to the repository, or None if it lies outside.

        Only its folder's symlinks are followed.
        """
        whole = Path(os.path.abspath(os.path.expanduser(path)))
        whole = whole.parent.resolve() / whole.name
        return whole.relative_to(self.root) if whole.is_relative_to(self.root) else None

    def _folder(self, tree: Path) -> Path:
        """Return the folder of a checkout that corresponds to the current working folder."""
        folder = tree / (self.inside(os.getcwd()) or "")
        return folder if folder.is_dir() else tree

    def _is_versioned(self, path: str, tree: Path) -> bool:
        """Return whether each revision has its own copy of a file. The first checkout decides that for all."""
        inner = self.inside(path)
        return self._versioned.setdefault(path, inner is not None and (tree / inner).exists())

    def _locate_source(self, source: str, tree: Path) -> str:
        """Return what a checkout's workers load in place of one source of --load.

        A file that the first revision lacks, such as a later benchmark, is the user's own in all of them.
        """
        if not is_code_file(source):
            return source
        return str(tree / str(self.inside(source))) if self._is_versioned(source, tree) else os.path.abspath(source)

    def _locate_tests(self, tests: str, tree: Path) -> str:
        """Return what a checkout's workers run in place of one path of --pytest.

        Tests that the first revision lacks are copied into each, where they find its conftest.py and packages.
        """
        path, mark, name = tests.partition("::")
        if (inner := self.inside(path)) is None:
            return os.path.abspath(path) + mark + name
        if not self._is_versioned(path, tree) and os.path.isdir(path):
            shutil.copytree(path, tree / inner, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        elif not self._is_versioned(path, tree):
            self._copy(inner, tree)
        return f"{tree / inner}{mark}{name}"

    def _check_out(self, tree: Path, revision: str) -> None:
        """Check a revision out into `tree`. The last build's products stay, so that the next is incremental."""
        if not (tree / ".git" / "objects" / "info" / "alternates").exists():
            git.output(tree.parent, "clone", "--quiet", "--shared", "--no-checkout", "--", self.root, tree)
        (tree / ".git" / "index.lock").unlink(missing_ok=True)  # of a checkout that was killed
        commit = self.commit_of("the revision", "HEAD") if revision == WORKING_TREE else revision
        git.output(tree, "checkout", "--quiet", "--force", "--detach", commit)
        git.output(tree, "clean", "-fxq", "--", "*.pyc")  # Python misses an edit of equal size within a second
        if prefix := os.environ.get("PYTHONPYCACHEPREFIX"):
            shutil.rmtree(Path(prefix, tree.relative_to(tree.anchor)), ignore_errors=True)
        if revision == WORKING_TREE:
            changed = self._files_listed_by_git(
                "diff", "--name-only", "--no-renames", "--ignore-submodules", "-z", "HEAD", "--"
            )
            for name in [*changed, *self._files_listed_by_git("ls-files", "-z", "--others", "--exclude-standard")]:
                self._copy(name, tree)
        for name in self._files_listed_by_git(
            "ls-files", "-z", "--others", "--ignored", "--exclude-standard", *_VERSION_FILES
        ):
            if (tree / name).with_name("__init__.py").exists() and not (tree / name).exists():
                self._copy(name, tree)

    def _files_listed_by_git(self, *words: str) -> Iterator[Path]:
        """Yield the files that git lists, without those of a virtual environment."""
        names = [Path(name) for name in git.output(self.root, *words).split("\0") if name]
        environments = {name.parent for name in names if name.name == "pyvenv.cfg"}
        return (name for name in names if not is_installed(name) and environments.isdisjoint(name.parents))

    def _copy(self, name: Path, tree: Path) -> None:
        """Make one file of `tree` what it is in the working tree, where it may be gone."""
        source, target = self.root / name, tree / name
        if target.is_symlink() or target.is_file():
            target.unlink()
        if not (source.is_symlink() or source.is_file()):
            return
        shutil.rmtree(target, ignore_errors=True)  # a folder has become a file
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.lstat().st_size > _MOST_COPIED_BYTES:
            target.symlink_to(source)
        else:
            shutil.copy(source, target, follow_symlinks=False)

    def _run_build(self, tree: Path) -> None:
        """Run the user's build command in `tree`. If it fails, raise Unbuilt with the most telling line of its log."""
        if self._build is None:
            return
        log = tree.with_suffix(".log")
        with (
            log.open("wb") as file,
            subprocess.Popen(
                ["sh", "-c", _WATCHED_BUILD, "sh", self._build],
                cwd=self._folder(tree),
                env=git.environment(),
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                start_new_session=True,
            ) as process,
        ):
            status = process.wait()
        if status:
            text = without_secrets(log.read_text(errors="replace"), secrets_among(os.environ, {}))
            lines = [line for line in text.replace(f"{tree}/", "").splitlines() if line.strip()]
            telling = [line for line in lines if "error" in line.lower()][:1] or lines[-1:]
            causes = [f"the build exited with {status}", *(one_line(public_text(line)) for line in telling)]
            raise Unbuilt(": ".join(causes))


def package_parent(file: Path) -> Path:
    """Return the folder from which a module's top-level package is imported."""
    return next((folder for folder in file.parents if not (folder / "__init__.py").exists()), file.parent)


def _file_among_tests(tests: str) -> str:
    """Return a file that lies where a path of --pytest points, by which to find its repository."""
    path = tests.partition("::")[0]
    return os.path.join(path, "conftest.py") if os.path.isdir(path) else path


def _repository(files: Sequence[str], flags: str) -> Path:
    """Return the root of the repository around the first file which lies in one, else around the working folder."""
    for folder in [*(Path(file).expanduser().absolute().parent for file in files), Path.cwd()]:
        try:
            return Path(git.output(folder, "rev-parse", "--show-toplevel")).resolve()
        except UsageError as error:
            cause = error
    raise UsageError(f"{flags} a git repository, here or around the loaded file ({cause})")
