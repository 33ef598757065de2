"""Makes paths, messages and command lines fit to publish, so that they do not name the user's home folder."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self


class Expanded(str):
    """A word of a command line in which the shell has to put in a variable, such as `-I$HOME/include`."""

    quoted: str  # in double quotes, with everything but the variable escaped

    @classmethod
    def of(cls, parts: Sequence[str], variable: str) -> Self:
        """Return the literal `parts` with the variable between them."""
        word = cls(f"${variable}".join(parts))
        word.quoted = '"' + f"${variable}".join(re.sub(r'(["$`\\])', r"\\\1", part) for part in parts) + '"'
        word.quoted = word.quoted.replace("!", "\"'!'\"")
        return word

    def __str__(self) -> str:
        return self


def _split_at_home(text: str) -> list[str]:
    """Return the parts of the text before, between and after its mentions of the user's home."""
    home = os.path.expanduser("~").rstrip(os.sep)
    if not home or home not in text:
        return [text]
    # A home such as /root may also be the middle of another path. It follows a flag such as -I, or JSON's \n.
    start = r"(?:(?<![\w.])|(?<=-[A-Za-z])|(?<=\\n))" if home.count(os.sep) < 2 else ""
    return re.split(rf"{start}{re.escape(home)}(?![\w-]|\.\w)", text)


def public_text(text: str) -> str:
    """Return the text with `~` for the user's home."""
    return "~".join(_split_at_home(text))


def public_word(word: str) -> str:
    """Return a word of a command line with `$HOME` for the user's home."""
    parts = _split_at_home(word)
    return Expanded.of(parts, "HOME") if len(parts) > 1 else word


def public_path(path: str, keep: int = 1) -> str:
    """Return a path as a label: relative to the working folder if it lies in it, else its last `keep` parts."""
    if os.sep not in path:
        return path
    absolute = Path(os.path.abspath(os.path.expanduser(path)))
    if absolute.is_relative_to(Path.cwd()) and not Path.home().is_relative_to(Path.cwd()):
        return str(absolute.relative_to(Path.cwd()))
    if absolute.is_relative_to(Path.home()) and Path.home() == Path.cwd():
        return str(absolute.relative_to(Path.home()))
    below_home = absolute.relative_to(Path.home()) if absolute.is_relative_to(Path.home()) else absolute
    return str(Path(*below_home.parts[-keep:]))


def runnable_path(path: str, prefix: str = "") -> str:
    """Return a path as a word of a command that runs as it is printed, after a `prefix` such as `load=`.

    It is relative to the working folder, or else to `$HOME`. One that would still name the user becomes a placeholder.
    """
    if os.sep not in path:
        return prefix + path
    absolute = Path(os.path.abspath(os.path.expanduser(path)))
    home = Path.home()
    relative = os.path.relpath(absolute)
    if home.name not in Path(relative).parts:
        is_ambiguous = os.sep not in relative and not Path(relative).suffix and not absolute.is_dir()
        return prefix + (f".{os.sep}{relative}" if is_ambiguous else relative)  # a bare name is searched for elsewhere
    if absolute.is_relative_to(home):
        return public_word(f"{prefix}{absolute}")
    return f"{prefix}/path/to/{absolute.name}"


def shell_line(words: Iterable[str]) -> str:
    """Return the words as a command that can be pasted into a shell, with `$HOME` for the user's home."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """Quote a word for the shell, in double quotes if it holds single ones and that is safe."""
    if not isinstance(word, Expanded):
        word = public_word(word)
    if isinstance(word, Expanded):
        return word.quoted
    is_readable = "'" in word and not any(character in word for character in '"$`\\!')
    return f'"{word}"' if is_readable else shlex.quote(word)


def environment_id(environment: Mapping[str, Any]) -> str:
    """Return the name by which rows refer to an environment. Equal ones have equal names in every file."""
    return hashlib.sha256(json.dumps(environment, sort_keys=True).encode()).hexdigest()[:8]
