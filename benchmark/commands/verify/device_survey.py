"""What `verify` shows of a whole device: its missing kernels, and the operators that are wrong, on the CPU, or slow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmark.base.units import format_time, plural
from benchmark.base.vocabulary import CheckVerdict, Flag
from benchmark.commands.verify.format import CheckRow
from benchmark.results.charts import grouped
from benchmark.results.document import Column, Part, field_column, number_column, table
from benchmark.results.views import common

_MOST_PRINTED = 40  # rows of each table


class _Operator(NamedTuple):
    """An operator that the device lacks or runs on the CPU, and the cases that call it."""

    name: str
    cases: list[CheckRow]


_NAME = field_column("name", "operator", "code")
_EXAMPLE = Column[_Operator]("such as", lambda operator: common.short_case(operator.cases[0].case), "code")
_CASE = Column[CheckRow]("case", lambda row: common.short_case(row.case), "code")
_OF_MISSING: list[Column[_Operator]] = [
    _NAME,
    Column("cases blocked", lambda operator: len(operator.cases)),
    Column(
        "by it alone",
        lambda operator: sum(row.missing_kernels == [operator.name] for row in operator.cases),
        meaning="the cases that need no other missing kernel, and so would run once this one is added",
    ),
    _EXAMPLE,
]
_OF_WRONG = [_CASE, field_column("check", "first failed check", "choice"), field_column("reason")]
_OF_FALLBACKS = [_NAME, Column[_Operator]("cases", lambda operator: len(operator.cases)), _EXAMPLE]
_OF_SLOW: list[Column[CheckRow]] = [
    _CASE,
    field_column("direction", "pass", "choice"),
    number_column("CPU", lambda row: row.a_us, format_time),
    number_column("device", lambda row: row.b_us, format_time),
    common.ratio_column("the time on the device divided by the time on the CPU"),
]


def parts(rows: Sequence[CheckRow]) -> Iterator[Part]:
    """Yield a paragraph with the counts, and a table for each kind of trouble."""
    missing = _operators(rows, lambda row: row.missing_kernels)
    fallbacks = _operators(rows, lambda row: row.cpu_fallbacks)
    failures = [row for row in rows if row.verdict is CheckVerdict.FAIL]
    wrong = [of_case[0] for of_case in grouped(failures, lambda row: row.key).values()]
    slow = sorted((row for row in rows if Flag.SLOW_ON_DEVICE in row.flags), key=lambda row: -(row.ratio or 0))
    blocked = sum(bool(row.missing_kernels) for row in rows)
    yield (
        f"The device lacks {plural(len(missing), 'kernel')}, which blocks {plural(blocked, 'case')}."
        f" It is wrong in {plural(len(wrong), 'case')}, falls back to the CPU for {plural(len(fallbacks), 'operator')},"
        f" and is far slower than the CPU in {plural(len(slow), 'pass')}."
    )
    yield table(_OF_MISSING, missing, "Missing kernels, by the cases that each blocks", most=_MOST_PRINTED)
    yield table(_OF_WRONG, wrong, "Wrong", most=_MOST_PRINTED, copied=lambda row: row.command)
    yield table(_OF_FALLBACKS, fallbacks, "Falling back to the CPU", most=_MOST_PRINTED)
    yield table(_OF_SLOW, slow, "Slow", most=_MOST_PRINTED, copied=lambda row: row.command)


def _operators(rows: Sequence[CheckRow], names_of: Callable[[CheckRow], list[str] | None]) -> list[_Operator]:
    """Return the operators that `names_of` finds in the rows, with those in the most cases first."""
    cases: dict[str, list[CheckRow]] = {}
    for row in rows:
        for name in names_of(row) or ():
            cases.setdefault(name, []).append(row)
    operators = [_Operator(name, named_in) for name, named_in in cases.items()]
    return sorted(operators, key=lambda operator: (-len(operator.cases), operator.name))
