"""Errors that are the user's to fix, and the helpers that keep their messages to one line."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")  # of a terminal
_MOST_NAMES_LISTED = 30  # a longer list would bury the message


class UsageError(ValueError):
    """Wrong usage or unreadable input. The command line prints the message and exits with status 2."""


class WrongAccess(Exception):
    """A kernel has reached outside its tensors."""


class Unsupported(Exception):
    """The case cannot run here, through no fault of its own. Its row is `skipped`, with this message."""


class TooLarge(Unsupported):
    """The case needs more memory than is free."""


def unknown(what: str, name: object, known: Iterable[str]) -> UsageError:
    """Return the error for a name that is not among `known`, such as `unknown dtype 'flot'; did you mean float?`."""
    return UsageError(f"unknown {what} {name!r}{hint_for(name, known)}")


def needs_extra(feature: str, package: str, extra: str) -> UsageError:
    """Return the error for a feature whose package is not installed. It names the extra of opperf that brings it."""
    return UsageError(f"{feature} needs {package}; install opperf's {extra} extra, or: pip install {package}")


def hint_for(name: object, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the nearest `known` names, or all of a short list."""
    names = list(dict.fromkeys(known))
    if near := difflib.get_close_matches(str(name), names, n=3, cutoff=0.6):
        return f"; did you mean {', '.join(near)}?"
    return f"; choose from {', '.join(names)}" if 0 < len(names) <= _MOST_NAMES_LISTED else ""


def one_line(text: object, limit: int = 300) -> str:
    """Return the text without colours and with single spaces for all white space, cut to `limit` characters."""
    line = " ".join(COLOUR_CODE.sub("", str(text)).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def describe(error: BaseException) -> str:
    """Return an exception as one line, for a row's reason. Only our own errors go without the name of their class."""
    if isinstance(error, UsageError | Unsupported):
        return one_line(error, 600)
    return one_line(f"{type(error).__name__}: {error}".removesuffix(": "))


# A pattern in an error's message, and the advice for it.
_MISSING_FROM_MACHINE = {
    r"CUDA_HOME environment variable is not set|nvcc: (not found|No such file)|No such file.*nvcc'": (
        "it compiles CUDA code, and this machine has no CUDA toolkit; install one, or set CUDA_HOME to it"
    ),
    r"Cannot access accelerator device when none is available|no pinned memory allocator|Need to provide pin_memory": (
        "it needs an accelerator, as pinned memory does, and this machine has none"
    ),
    r"Ninja is required": "it builds an extension, which needs ninja; pip install ninja",
    r"cuDNN version incompatibility|CUDNN_STATUS_\w*(VERSION_MISMATCH|SUBLIBRARY_LOADING_FAILED)": (
        "the cuDNN that was loaded is not the one that torch was built for; take the other copy off LD_LIBRARY_PATH"
    ),
}


def missing_from_machine(message: str) -> str | None:
    """Return what to install or change, if an error says that the machine lacks something and no code is at fault."""
    return next((advice for pattern, advice in _MISSING_FROM_MACHINE.items() if re.search(pattern, message)), None)
