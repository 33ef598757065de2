"""Recognises what a logger has put in front of every line."""

from __future__ import annotations

import re

MAX_LENGTH = 300  # characters of a prefix that are looked at

_PART = re.compile(r"(\w+)|(\s+)|(.)")


def pattern_of(prefix: str) -> str:
    """Return a regular expression for prefixes like this one, in which times, ranks and levels may differ."""
    pattern = r"^[ \t]*+"
    for word, space, other in _PART.findall(prefix.strip()[:MAX_LENGTH]):
        if word:
            pattern += r"\w++"
        elif space:
            pattern += r"[ \t]++"
        else:
            pattern += re.escape(other)
    return pattern
