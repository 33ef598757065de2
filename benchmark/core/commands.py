"""Paths, messages and command lines, fit to publish."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from pathlib import Path


def public_path(path: str, keep: int = 1) -> str:
    """Relative to the working folder if it lies in it, else its last `keep` parts: results name no user or home."""
    if os.sep not in path:
        return path
    absolute = Path(os.path.abspath(os.path.expanduser(path)))
    if absolute.is_relative_to(Path.cwd()) and not Path.home().is_relative_to(Path.cwd()):
        return str(absolute.relative_to(Path.cwd()))
    if absolute.is_relative_to(Path.home()) and Path.home() == Path.cwd():
        return str(absolute.relative_to(Path.home()))
    below_home = absolute.relative_to(Path.home()) if absolute.is_relative_to(Path.home()) else absolute
    return str(Path(*below_home.parts[-keep:]))


def public_program(path: str) -> str:
    """An interpreter or its environment: a path that runs, or a plain placeholder."""
    is_named = os.path.abspath(public_path(path)) == os.path.abspath(os.path.expanduser(path))
    ending = public_path(path, keep=3 if Path(path).parent.name == "bin" else 1)
    return public_path(path) if is_named else f"/path/to/{ending.lstrip(os.sep)}"


def reaching_path(path: str) -> str:
    """For a command that has to run as it is printed: relative to the working folder, unless that names the user."""
    relative = os.path.relpath(os.path.expanduser(path)) if os.sep in path else path
    return public_path(path) if Path.home().name in Path(relative).parts else relative


def public_text(text: str) -> str:
    home = os.path.expanduser("~")
    return text.replace(home + os.sep, "~" + os.sep) if len(home) > 1 else text


def shell_line(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    is_readable = "'" in word and not any(character in word for character in '"$`\\!')
    return f'"{word}"' if is_readable else shlex.quote(word)
