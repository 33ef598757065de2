"""Cases, and how sweeps and rotations make them from calls.

A case is what one row measures. `--sweep n=2,3` makes two cases of `relu(T([n]))`. `--rotate n=2,3` makes one, whose
two calls take turns inside one timing.
"""

from __future__ import annotations

import itertools
import keyword
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmark.base.errors import UsageError, one_line
from benchmark.base.options import listed
from benchmark.calls.parser import Lets, names_in, parse_rotation, parse_value
from benchmark.calls.tree import Call, rotation_text, symbol

Variables = Mapping[str, Sequence[Any]]  # the values of each name that is swept or rotated
# A slip in a range is refused at once, and does not fill the memory or run for days.
MAX_VALUES = 10_000  # of one variable
MAX_CASES = 100_000  # of one command


@dataclass(frozen=True)
class Case:
    """What one row measures: a call, or a rotation of several.

    What is not a call (a model, a range of its graph, a test) is a subclass with its own `text`.
    """

    calls: tuple[Call, ...]
    repeat: bool = True  # false: each call runs once in a process, so that every shape is new to it
    count: int | None = None  # how often a model makes this call
    # Set if the case is one of a model's: the bytes of the weights that all of the model's calls read in a step.
    step_weight_bytes: int | None = field(default=None, compare=False)
    weights: tuple[int, ...] = field(default=(), compare=False)  # of such a case, by their numbers among its tensors
    places: tuple[int, ...] = field(default=(), compare=False)  # of its calls among the step's, if those are known
    page_faults: int = field(default=0, compare=False)  # that each of them took in the model
    op: str = ""  # the name under which tables list it
    category: str | None = None
    backends: tuple[str, ...] = ()  # to measure beside eager, unless the run names a backend
    # The same call on small tensors. By its speed, a CPU skips a case whose call would exceed `most_call_seconds`.
    miniature: Call | None = field(default=None, compare=False)
    most_call_seconds: float | None = field(default=None, compare=False)
    swept: tuple[tuple[str, Any], ...] = field(default=(), compare=False)  # the values that a sweep gave its variables
    label: str | None = None  # of the user's own Python, in the place of the call that stands for it
    is_from_python: bool = False  # it holds a function or an object that no command line can name

    @property
    def text(self) -> str:
        """The label of its rows."""
        return self.label or rotation_text(self.calls)

    @property
    def short_name(self) -> str:
        """Its text without the values of any variables."""
        return self.text

    @property
    def word(self) -> str:
        """The argument that names it on the command line, together with `flags`."""
        return self.text

    @property
    def flags(self) -> list[str]:
        """The options that a command line needs beside `word` to name it."""
        return []


@dataclass(frozen=True)
class TestCase(Case):
    """A test that uses pytest-benchmark's fixture, or a file of tests that cannot be collected."""

    calls: tuple[Call, ...] = ()
    category: str | None = "pytest"
    test_id: str = ""  # as pytest prints it

    @property
    def text(self) -> str:
        return self.test_id

    @property
    def word(self) -> str:
        return f"--pytest={self.test_id}"


def read_variables(given: Variables | Iterable[str] | None) -> dict[str, list[Any]]:
    """Return each variable's values, from a mapping or from texts such as `n=64,256` and `n=START:STOP:STEP`."""
    if isinstance(given, Mapping):
        variables = {name: [symbol(value) or value for value in values] for name, values in given.items()}
    elif isinstance(given, str):
        variables = dict([_read_variable(given)])
    else:
        variables = dict(map(_read_variable, given or ()))
    for name, values in variables.items():
        if not 0 < len(values) <= MAX_VALUES:
            raise UsageError(f"{name} needs between 1 and {MAX_VALUES:,} values")
    return variables


def _read_variable(assignment: str) -> tuple[str, list[Any]]:
    """Return the name and the values of `n=64,256` or `n=START:STOP:STEP`. Like Python's range, it leaves out STOP."""
    name, _, text = (part.strip() for part in assignment.partition("="))
    if not name.isidentifier() or not text:
        raise UsageError(f"cannot read {assignment!r}; write n=64,256,1024 or n=START:STOP:STEP")
    if match := re.fullmatch(r"(-?\d+):(-?\d+)(?::(-?[1-9]\d*))?", text):
        return name, list(range(int(match[1]), int(match[2]), int(match[3] or 1))[: MAX_VALUES + 1])
    return name, parse_value(f"[{text}]")


def read_lets(given: Mapping[str, str] | Iterable[str] | None) -> Lets:
    """Return the name and the text of each let, from a mapping or from texts such as `x=T([64])`."""
    items = [f"{name}={text}" for name, text in given.items()] if isinstance(given, Mapping) else listed(given)
    lets = []
    for item in items:
        name, _, text = (part.strip() for part in item.partition("="))
        if not name.isidentifier() or keyword.iskeyword(name) or not text or text.startswith("="):
            raise UsageError(f"cannot read {one_line(item, 80)!r}; write NAME=VALUE, such as 'x=T([1024, 1024])'")
        lets.append((name, text))
    return lets


def cases_of(
    texts: Sequence[str],
    sweep: Variables,
    rotate: Variables,
    repeat: bool = True,
    together: bool = False,
    lets: Lets = (),
) -> list[Case]:
    """Return one case for each text and each combination of the swept variables that the text uses.

    With `together`, every text gets a case for each combination of all swept variables, so that their cases pair up.
    """
    used = [names_in(text, lets) for text in texts]
    for name in [*sweep, *rotate]:
        if not any(name in names for names in used):
            raise UsageError(f"no call uses the variable {name!r}; use it in one, as in relu(T([{name}]))")
        if name in sweep and name in rotate:
            raise UsageError(f"{name!r} cannot be both swept and rotated; give it to --sweep or to --rotate")
    check_count(
        sum(
            _count_combinations(sweep, None if together else names) * _count_combinations(rotate, names)
            for names in used
        ),
        "--sweep and --rotate",
    )
    cases = []
    for text, names in zip(texts, used, strict=True):
        for fixed in combinations(sweep, None if together else names):
            turns = combinations(rotate, names)
            calls = [call for turn in turns for call in parse_rotation(text, {**fixed, **turn}, lets)]
            if not repeat and len(calls) < 2:
                raise UsageError("--no-repeat needs --rotate with at least two values")
            cases.append(Case(tuple(calls), repeat, swept=tuple(fixed.items())))
    return cases


def check_count(count: int, source: str) -> None:
    """Refuse a command that would make too many cases. `source` says what makes them."""
    if count > MAX_CASES:
        raise UsageError(f"{source} would make {count:,} cases, and the limit is {MAX_CASES:,}; split the run")


def _count_combinations(variables: Variables, names: set[str] | None) -> int:
    """Return how many items `combinations` would give, without making them."""
    return math.prod(len(values) for name, values in variables.items() if names is None or name in names)


def combinations(variables: Variables, names: set[str] | None = None) -> list[dict[str, Any]]:
    """Return every combination of the values of the named variables, or of all if `names` is None."""
    check_count(_count_combinations(variables, names), "the variables")
    used = {name: values for name, values in variables.items() if names is None or name in names}
    return [dict(zip(used, values, strict=True)) for values in itertools.product(*used.values())]
