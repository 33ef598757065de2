"""Keeps the values of environment variables out of results, if they may be secret.

Results are posted in pull requests. Nothing can prove a value harmless, so one is shown only if neither its variable's
name nor its own looks suggest a credential.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

# Words that suggest a credential, in a name or in a value.
_CREDENTIAL = r"TOKEN|SECRET|KEY|PASS|CRED|AUTH|COOKIE|SIGNATURE|WEBHOOK|BEARER|(?<![A-Z])(PAT|PW|PIN|JWT|DSN|SAS)\b"
# Words in a name that suggest a person, a machine or an address.
_IDENTITY = r"PWD|SESSION|PRIVATE|CERT|LICEN[CS]E|ACCOUNT|LOGIN|USER|MAIL|HOST|PROXY|UR[LI]\b|CONN"
_SWITCH = re.compile(r"|0|1|true|false|on|off|yes|no", re.IGNORECASE)
_ADDRESS = re.compile(r"://|\w@\w")
# A number, or a word with a few digits, as in O3, AVX512, libjemalloc or 128M. A random token has none of these forms.
_PLAIN_WORD = re.compile(r"\d{1,13}[A-Za-z]{0,3}|([A-Z]?[a-z]{1,19}|[A-Z]{1,19})(\d{1,3}[a-zA-Z]?)?")
_ASSIGNMENT = re.compile(r"""\b([A-Za-z_]\w*)=('[^']*'|"[^"$]*"|[^\s$'";&|]+)""")
_LOGIN = re.compile(r"://[^/\s@$]+@")  # in a URL
_LEAST_TELLING_LENGTH = 6  # a shorter value would match ordinary words and numbers in a message


def _mentions(pattern: str, text: str) -> bool:
    """Return whether the pattern occurs in the text, in any case, with underscores taken as spaces."""
    return re.search(pattern, text.upper().replace("_", " ")) is not None


def may_be_secret(name: str, value: str) -> bool:
    """Return whether a variable's value must stay out of results."""
    if _SWITCH.fullmatch(value):
        return False
    if _mentions(f"{_CREDENTIAL}|{_IDENTITY}", name) or _mentions(_CREDENTIAL, value) or _ADDRESS.search(value):
        return True
    return not all(map(_PLAIN_WORD.fullmatch, re.findall(r"[^\W_]+", value)))


def secrets_among(inherited: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """Return the variables whose values a worker's messages must not show.

    Those are the credentials among the `inherited` variables, and any of those `given` to this worker that may be
    secret.
    """
    credentials = {
        name: value
        for name, value in inherited.items()
        if _mentions(_CREDENTIAL, name) and len(value) >= _LEAST_TELLING_LENGTH
    }
    return credentials | {name: value for name, value in given.items() if may_be_secret(name, value)}


def without_secrets(text: str, secrets: Mapping[str, str]) -> str:
    """Return the text with `$NAME` in the place of each of these variables' values."""
    for name, value in sorted(secrets.items(), key=lambda item: -len(item[1])):
        edge = "" if len(value) >= _LEAST_TELLING_LENGTH else r"\b"
        text = f"${name}".join(re.split(f"{edge}{re.escape(value)}{edge}", text))
    return text


def command_without_secrets(command: str) -> str:
    """Return a shell command with `$NAME` for each secret: one of the environment, or as in `KEY=abc make`."""
    assigned = {match[1]: match[2].strip("'\"") for match in _ASSIGNMENT.finditer(command)}
    doubtful = {name: value for name, value in assigned.items() if _mentions(_CREDENTIAL, name) or _LOGIN.search(value)}
    return _LOGIN.sub("://", without_secrets(command, secrets_among(os.environ, doubtful)))
