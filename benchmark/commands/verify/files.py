"""Pairs the files of problems with those of their solutions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from benchmark.base.errors import UsageError

_NUMBER = re.compile(r"^(\d+)_|problem_(\d+)")
_LEVEL = re.compile(r"level_?(\d+)")


def names_code(word: str) -> bool:
    return word.endswith(".py") or ("(" not in word and Path(word).is_dir())


def _files(word: str) -> list[Path]:
    path = Path(word)
    if not path.exists():
        raise UsageError(f"cannot read {word}: no such file")
    found = [one for one in path.rglob("*.py") if not one.name.startswith(("_", "."))] if path.is_dir() else [path]
    if not found:
        raise UsageError(f"{word} holds no .py file")
    return sorted(found, key=lambda one: (_level(one) or 0, _number(one) or 0, one))


def _number(path: Path) -> int | None:
    return int(match[1] or match[2]) if (match := _NUMBER.search(path.name)) else None


def _level(path: Path) -> int | None:
    return int(match[1]) if (match := _LEVEL.search(path.name) or _LEVEL.search(path.parent.name)) else None


def pairs(problem: str, solutions: Sequence[str]) -> list[tuple[str, str]]:
    """With a folder of problems, a solution goes with the one of its name, or else of its number and level."""
    problems, found = _files(problem), []
    for solution in (one for word in solutions for one in _files(word)):
        if not Path(problem).is_dir():
            is_itself = solution.samefile(problem) and str(solution) not in map(str, map(Path, solutions))
            found += [] if is_itself else [(problem, str(solution))]
            continue
        own = [one for one in problems if one.name == solution.name] or [
            one for one in problems if _number(one) is not None and _number(one) == _number(solution)
        ]
        own = [one for one in own if None in (levels := (_level(one), _level(solution))) or len({*levels}) == 1]
        if len(own) != 1:
            many = "several problems" if own else "no problem"
            raise UsageError(f"{many} in {problem} for {solution}; name it as its problem, or level_1_problem_19_...py")
        found.append((str(own[0]), str(solution)))
    if not found:
        raise UsageError(f"there is no solution beside {problem}")
    return found
