"""Pairs the files of KernelBench's problems with those of their solutions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from benchmark.base.errors import UsageError

_NUMBER = re.compile(r"^(\d+)_|problem_(\d+)")  # as in 19_ReLU.py and level_1_problem_19_sample_0_kernel.py
_LEVEL = re.compile(r"level_?(\d+)")  # in the name of a file or of its folder


def is_file_or_folder(word: str) -> bool:
    """Return whether a word of the command names Python files, and not a call or a model."""
    return word.endswith(".py") or ("(" not in word and Path(word).is_dir())


def _python_files(word: str) -> list[Path]:
    """Return the file that a word names, or the Python files below that folder, by their levels and numbers."""
    path = Path(word)
    if not path.exists():
        raise UsageError(f"cannot read {word}: no such file")
    if not path.is_dir():
        return [path]
    files = [file for file in path.rglob("*.py") if not file.name.startswith(("_", "."))]
    if not files:
        raise UsageError(f"the folder {word} holds no .py file")
    return sorted(files, key=lambda file: (_level(file) or 0, _problem_number(file) or 0, file))


def _problem_number(path: Path) -> int | None:
    match = _NUMBER.search(path.name)
    return int(match[1] or match[2]) if match else None


def _level(path: Path) -> int | None:
    match = _LEVEL.search(path.name) or _LEVEL.search(path.parent.name)
    return int(match[1]) if match else None


def pair_with_problems(problem: str, solutions: Sequence[str]) -> list[tuple[str, str]]:
    """Return the paths of a problem and a solution, for each solution. Any of the words may name a folder.

    A single problem that lies in a folder of solutions is not its own solution, unless it is named as one.
    """
    problems = _python_files(problem)
    named = [Path(word) for word in solutions]
    pairs = []
    for word in solutions:
        for solution in _python_files(word):
            if Path(problem).is_dir():
                pairs.append((str(_find_problem(solution, problems, problem)), str(solution)))
            elif solution in named or not solution.samefile(problem):
                pairs.append((problem, str(solution)))
    if not pairs:
        raise UsageError(f"there is no solution for {problem}; name a solution's file or folder after it")
    return pairs


def _find_problem(solution: Path, problems: Sequence[Path], folder: str) -> Path:
    """Return the problem that has a solution's name, or else its number. Their levels must agree, if both have one."""
    number, level = _problem_number(solution), _level(solution)
    fitting = [problem for problem in problems if problem.name == solution.name]
    if not fitting and number is not None:
        fitting = [problem for problem in problems if _problem_number(problem) == number]
    if level is not None:
        fitting = [problem for problem in fitting if _level(problem) in (None, level)]
    if len(fitting) != 1:
        count = "several problems" if fitting else "no problem"
        raise UsageError(
            f"{folder} has {count} for {solution}; give the solution its problem's file name, or a name such as"
            " level_1_problem_19_kernel.py"
        )
    return fitting[0]
