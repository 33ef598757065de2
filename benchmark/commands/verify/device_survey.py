"""What `verify` found of a device: its missing kernels, and the operators that are wrong, on the CPU, or slow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmark.base.units import format_time, plural
from benchmark.base.vocabulary import CheckVerdict, Flag
from benchmark.commands.verify.format import CheckRow
from benchmark.results.document import Column, Table, field_column, table
from benchmark.results.views import common

_MOST_ROWS = 40


class _Operator(NamedTuple):
    name: str
    cases: list[CheckRow]


def parts(rows: Sequence[CheckRow]) -> Iterator[str | Table]:
    """Yield a sentence with the counts, and a table for each kind of trouble."""
    missing = _ranked(rows, lambda row: row.missing_kernels)
    fallbacks = _ranked(rows, lambda row: row.cpu_fallbacks)
    wrong = list({row.key: row for row in reversed(rows) if row.verdict is CheckVerdict.FAIL}.values())[::-1]
    slow = sorted((row for row in rows if Flag.SLOW_ON_DEVICE in row.flags), key=lambda row: -(row.ratio or 0))
    blocked = sum(bool(row.missing_kernels) for row in rows)
    yield (
        f"Missing: {plural(len(missing), 'kernel')}, which {plural(blocked, 'case')} need."
        f" Wrong: {plural(len(wrong), 'case')}. Falling back to the CPU: {plural(len(fallbacks), 'operator')}."
        f" Slow: {plural(len(slow), 'pass')}."
    )
    name = Column[_Operator]("operator", lambda one: one.name, "code")
    example = Column[_Operator]("such as", lambda one: common.short_case(one.cases[0].case or ""), "code")
    blocks = Column[_Operator]("cases blocked", lambda one: len(one.cases))
    alone = Column[_Operator]("by it alone", lambda one: sum(row.missing_kernels == [one.name] for row in one.cases))
    case = Column[CheckRow]("case", lambda row: common.short_case(row.case or ""), "code")
    yield from _limited("Missing kernels, by the cases that each blocks", [name, blocks, alone, example], missing)
    yield from _limited("Wrong", [case, field_column("check"), field_column("reason")], wrong)
    cases = Column[_Operator]("cases", lambda one: len(one.cases))
    yield from _limited("Falling back to the CPU", [name, cases, example], fallbacks)
    times = [
        field_column("direction", "pass"),
        Column[CheckRow]("CPU", lambda row: format_time(row.a_us)),
        Column[CheckRow]("device", lambda row: format_time(row.b_us)),
        Column[CheckRow]("ratio", lambda row: common.ratio_text(row.ratio or 0)),
    ]
    yield from _limited("Slow", [case, *times], slow)


def _ranked(rows: Sequence[CheckRow], names_of: Callable[[CheckRow], list[str] | None]) -> list[_Operator]:
    cases: dict[str, list[CheckRow]] = {}
    for row in rows:
        for name in names_of(row) or ():
            cases.setdefault(name, []).append(row)
    return sorted((_Operator(*item) for item in cases.items()), key=lambda one: (-len(one.cases), one.name))


def _limited(title: str, columns: Sequence[Column], rows: Sequence[object]) -> Iterator[str | Table]:
    if rows:
        yield table(columns, rows[:_MOST_ROWS], title)
    if len(rows) > _MOST_ROWS:
        yield f"The CSV and JSON have {plural(len(rows) - _MOST_ROWS, 'more row')} of these."
