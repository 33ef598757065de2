"""Runs git in a given folder, also when opperf itself was started by a git hook."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from benchmark.base.errors import UsageError, one_line
from benchmark.base.files import StrPath

# Git sets these for a hook, and with them every command would act on the hook's repository.
VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_PREFIX")


def environment() -> dict[str, str]:
    """Return this process's environment without the variables that tie git to one repository."""
    return {name: value for name, value in os.environ.items() if name not in VARIABLES}


def output(folder: StrPath, *words: StrPath) -> str:
    """Run `git WORDS` in the folder and return what it prints. Raise UsageError if it fails."""
    command = ["git", "--no-optional-locks", "-C", folder, *words]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment())
    except OSError as error:
        raise UsageError(f"cannot run git: {error.strerror}") from None
    if done.returncode:
        raise UsageError(f"git {words[0]}: {one_line(done.stderr).removeprefix('fatal: ') or 'it failed'}")
    return done.stdout.removesuffix("\n")


def state_of(file: str) -> str | None:
    """Return the commit of the repository that a file lies in, or None if it lies in none.

    It ends in `+changes` if tracked files differ from that commit.
    """
    try:
        folder = Path(file).resolve(strict=True).parent
        commit = output(folder, "rev-parse", "--short", "HEAD")
        return f"{commit}+changes" if output(folder, "status", "--porcelain", "--untracked-files=no") else commit
    except (OSError, UsageError):
        return None
