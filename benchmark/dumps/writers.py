"""Tells apart the processes that printed tables into one log, by what stands in front of their lines."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from benchmark.dumps import prefixes

# Dates, times of day and seconds, which change within one writer's table.
_CLOCK = re.compile(r"\d{4}[-/]\d\d[-/]\d\dT?|\d+:\d\d:\d\d(?:[.,:]\d+)?|(?<![\d.])\d+\.\d{3,}(?![\d.])")
_WORD = re.compile(r"\w+")

_Words = tuple[str, ...]


def lines_by_header(
    lines: Sequence[str], headers: Mapping[int, str], is_row: Callable[[str], bool]
) -> dict[int, Sequence[int]]:
    """Return, for the line of each table's header, the numbers of all lines from the process that printed it.

    `headers` gives the prefix of each such line. Headers of one process get the same list object.
    """
    everything = range(len(lines))
    if len({_words(prefix) for prefix in headers.values()}) < 2:
        return dict.fromkeys(headers, everything)
    forms = sorted({prefixes.pattern_of(prefix) for prefix in headers.values()}, key=len, reverse=True)
    any_form = re.compile("|".join(f"({form})" for form in forms))
    by_form: dict[str, dict[int, _Words]] = defaultdict(dict)
    for at, line in enumerate(lines):
        if (match := any_form.match(line)) and match[0]:
            by_form[forms[(match.lastindex or 1) - 1]][at] = _words(match[0])

    bare = sorted(set(everything).difference(*by_form.values()))
    own_lines: dict[int, Sequence[int]] = dict.fromkeys(headers, bare)
    for prefixed in by_form.values():
        rows = {at: words for at, words in prefixed.items() if is_row(lines[at])}
        if not rows:  # a logger marks only the first line of what it is given
            own_lines |= dict.fromkeys(headers.keys() & prefixed.keys(), everything)
            continue
        places = _naming_places({at: prefixed[at] for at in headers if at in prefixed}, rows)
        by_writer: dict[_Words, list[int]] = defaultdict(list)
        for at, words in prefixed.items():
            own = by_writer[tuple(word for place, word in enumerate(words) if place in places)]
            own.append(at)
            if at in headers:
                own_lines[at] = own
    return own_lines


def _words(prefix: str) -> _Words:
    """Return the words of a prefix, without its dates and times."""
    return tuple(_WORD.findall(_CLOCK.sub(" ", prefix)))


def _naming_places(headers: dict[int, _Words], rows: dict[int, _Words]) -> set[int]:
    """Return the positions of the words in a prefix that name its writer, such as a rank.

    Such a word differs between headers, and each row has that of an earlier header.
    """
    places = set()
    for place in range(min(map(len, [*headers.values(), *rows.values()]))):
        first = {words[place]: at for at, words in reversed(headers.items())}
        if len(first) > 1 and all(first.get(words[place], at) < at for at, words in rows.items()):
            places.add(place)
    return places
