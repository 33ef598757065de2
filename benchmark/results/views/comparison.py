"""Verdicts of `ab` and `compare`. Changes come first, and the Markdown fits a pull-request comment."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmark.analysis.metrics import AMOUNTS, INSTRUCTIONS, MEMORY, OP, WALL, Metric
from benchmark.base.units import format_time, plural
from benchmark.base.vocabulary import Verdict
from benchmark.results import winners
from benchmark.results.document import Column, Document, LeftOut, Listing, Table, field_column, table
from benchmark.results.result import Result
from benchmark.results.rows.common import KEY_SETTINGS
from benchmark.results.rows.comparison import ComparisonResult, ComparisonRow, OperatorChange
from benchmark.results.views import common

Columns = list[Column[ComparisonRow]]
_CALM = (Verdict.UNSURE, Verdict.SAME)
_ORDER = list(Verdict)
_FEW, _MOST_CONTESTS, _MOST_ACCOUNTS, _MOST_OPERATORS = 12, 40, 4, 8
# A comment on GitHub holds 65,536 characters.
_ROOM = {"changes": 26_000, "explanations": 16_000, "rest": 16_000}
_CELLS_LENGTH = 110
_OF_OTHER_TIME = ("metric", "a_us", "b_us", "ratio")
_TIMES = {
    "ab": "A and B are typical times, which swing with the machine's speed, unlike their ratio. run gives the best.",
    "compare": "The new time is the base's times the ratio, which allows for the machine's speed where it can.",
}


def document(result: ComparisonResult) -> Document:
    rows = sorted(result.rows, key=importance)
    changes = [row for row in rows if row.verdict not in _CALM or row.heap_verdicts]
    rest = [row for row in rows if row.verdict in _CALM and not row.heap_verdicts]
    shown = Document(f"opperf {result.kind}", [_summary(result), *_setting(result), *_winners(result)])
    columns = row_columns(result)
    if len(rows) <= _FEW:
        shown.parts.append(table(columns, rows))
    else:
        shown.parts += limited(columns, changes, "Changes")
        shown.parts += limited(columns, rest, "Unsure or the same", _ROOM["rest"], folded=True)
    shown.parts += filter(None, [" ".join(_legend(result))])
    # Of a sweep, each candidate's largest change explains its others.
    largest = {(row.names, row.direction, row.verdict): row for row in reversed(changes)}
    explained = [row for row in changes if not row.names or largest[row.names, row.direction, row.verdict] is row]
    shown.parts += [part for row in rows[:_MOST_ACCOUNTS] for part in _account(row)]
    shown.parts += explanations(explained)
    return shown


def _legend(result: ComparisonResult) -> Iterator[str]:
    if any(row.other_time for row in result.rows):
        yield "Both of an accelerator's times are judged. The ratio is of the one in brackets, the less favourable."
    elif any(row.ratio and row.a_us and row.metric == WALL.name for row in result.rows):
        yield _TIMES[result.kind]
    if result.kind == "ab" and result.rewrites is None:
        places = {(_case_b(row), row.where): None for row in result.rows if row.where}
        yield from (f"In {case}, the first module that is wrong by itself is {where}." for case, where in places)
        mismatched = (row for row in result.rows if row.verdict == Verdict.MISMATCH)
        if any(_case_b(row) != row.case for row in mismatched):
            yield "To time calls that are not meant to agree, pass --no-check, or check=False in Python."


def importance(row: ComparisonRow) -> tuple[int, float]:
    return _ORDER.index(row.verdict), -abs(math.log(row.ratio)) if row.ratio else -math.inf


def _numbers(result: ComparisonResult) -> dict[str | None, str]:
    """A number for each environment of side B, if its rows come from unlike machines."""
    kinds = {row.environment: result.environment_of(row).hardware for row in result.rows if row.b}
    distinct = list(dict.fromkeys(kinds.values()))
    return {name: f"[{distinct.index(kind) + 1}]" for name, kind in kinds.items() if len(distinct) > 1}


def _means(result: ComparisonResult) -> str:
    groups: dict[str, list[float]] = {}
    numbers = _numbers(result)
    for row in result.rows:
        if row.ratio and row.counts_in_means:
            groups.setdefault(numbers.get(row.environment, ""), []).append(row.ratio)
    return ", ".join(f"{statistics.geometric_mean(groups[on]):.3f}{on and f' on {on}'}" for on in sorted(groups))


def _summary(result: ComparisonResult) -> str:
    counts, (a, b) = Counter(row.verdict for row in result.rows), result.side_names
    text = ", ".join(f"{counts[name]:,} {name}" for name in Verdict if counts[name]) or "Nothing was compared"
    text += "." if result.threshold is None else f" (threshold {result.threshold * 100:g}%)."
    has_several = len({row.names for row in result.rows}) > 1  # a mean over candidates says nothing
    if result.rewrites is None and not has_several and (means := _means(result)):
        text += f" Geometric mean of {b} over {a}: {means}."
    weighted = [(row.count * row.a_us, row.ratio) for row in result.rows if row.count and row.a_us and row.ratio]
    if (before := sum(time for time, _ in weighted)) and not _numbers(result):
        text += f" Weighted by counts: {sum(time * ratio for time, ratio in weighted) / before:.3f}."
    return text if result.complete else f"{text} The run is unfinished."


def _setting(result: ComparisonResult) -> Iterator[str]:
    if first := _first_call(result.rows):
        yield f"Call A is {first}."
    if result.a or result.b:
        described = zip(result.side_names, (result.a, result.b), strict=True)
        yield " ".join(f"{name}: {', '.join(words or ['as it is'])}." for name, words in described)
    sides = [side for row in result.rows for side in row.sides]
    machines = list(dict.fromkeys(common.machine(one) for one in result.environments.values()))
    if shared := "; ".join(filter(None, [machines[0] if len(machines) == 1 else "", common.shared_settings(sides)])):
        yield shared
    texts = common.machines(result.environments)
    yield from {on: f"{on} {texts.get(name, '')}" for name, on in _numbers(result).items()}.values()
    if any(row.metric == INSTRUCTIONS.name for row in result.rows):
        yield f"Slower means more instructions. {common.COUNTS_MISS}"
    if result.differences:
        yield f"What differs: {'; '.join(result.differences)}."
    if shift := result.common_shift:
        size = f"{shift - 1:.0%} more" if shift > 1 else f"{1 - shift:.0%} less"
        cause = "the machine, its load or a change that touches every call"
        yield f"Nearly all cases shift together and take {size} (median ratio {shift:.3f}). That points to {cause}."


def row_columns(result: ComparisonResult) -> Columns:
    rows, names, numbers = result.rows, result.side_names, _numbers(result)
    sides = [row.a for row in rows if row.a], [row.b for row in rows if row.b]
    varying = {name for side in sides for name in common.varying_settings(side)}
    has_two_calls = any(_case_b(row) != row.case for row in rows)
    calls: Columns = [
        Column(f"call {names[0]}" if has_two_calls else "case", lambda row: common.short_case(row.case), "code")
    ]
    if _first_call(rows):
        calls = [
            Column(f"call {names[1]}", lambda row: row.names and row.names[1], "code"),
            Column("at", _swept, "text"),
        ]
    elif has_two_calls:
        calls.append(Column(f"call {names[1]}", lambda row: common.short_case(_case_b(row)), "code"))
    return [
        field_column("verdict"),
        *calls,
        *(_both(name) for name in KEY_SETTINGS if name in varying),
        Column("on", lambda row: numbers.get(row.environment), "text"),
        *common.run_columns(rows, lambda row: (row.case, row.direction, row.b and row.b.key)),
        Column("pass", _pass_and_metric, "text"),
        Column(names[0], lambda row: None if row.other_time else row.shown_amount("a")),
        Column(names[1], lambda row: None if row.other_time else row.shown_amount("b")),
        Column("kernels", lambda row: _both_sides(row, OP)),
        Column("elapsed", lambda row: _both_sides(row, WALL)),
        *common.RATIO,
        common.ERROR,
        Column("peak", _peaks),
        Column("notes", _notes, "text"),
    ]


def _pass_and_metric(row: ComparisonRow) -> str:
    if row.other_time:
        return f"{row.direction} ({'kernels' if row.metric == OP.name else 'elapsed'})"
    return row.direction if row.metric == WALL.name else f"{row.direction} ({row.metric})"


def _both_sides(row: ComparisonRow, metric: Metric) -> str | None:
    """Return one of an accelerator's two times, on each side."""
    if row.other_time is None:
        return None
    time = row if row.metric == metric.name else row.other_time
    if not (time.a_us and time.ratio):
        return "withheld"
    return f"{format_time(time.a_us)} → {format_time(time.a_us * time.ratio)}"


def _first_call(rows: Sequence[ComparisonRow]) -> str | None:
    """As it was typed, if all rows set other calls against that one."""
    firsts = {row.names[0] if row.names and row.names != ("A", "B") else None for row in rows}
    return firsts.pop() if len(firsts) == 1 else None


def _case_b(row: ComparisonRow) -> str:
    return row.b.case if row.b and row.b.case else row.case


def _both(name: str) -> Column[ComparisonRow]:
    return Column(name, lambda row: " → ".join(dict.fromkeys(str(side.value(name)) for side in row.sides)), "text")


def _notes(row: ComparisonRow) -> str:
    other = row.returned_ratio and f"{common.ratio_text(row.returned_ratio)} if glibc returns the memory"
    return common.notes_text(row.reason or other or None, row.flags)


def limited(
    columns: Sequence[Column[Any]],
    rows: Sequence[ComparisonRow],
    title: str,
    room: int = _ROOM["changes"],
    folded: bool = False,
) -> list[str | Table]:
    count = 0
    for row in rows:
        room -= sum(map(len, {row.case, _case_b(row)})) + len(_notes(row)) + _CELLS_LENGTH
        count += room >= 0
    shown = table(columns, rows[:count], f"{title} ({len(rows):,})", folded)
    more = LeftOut(f"{plural(len(rows) - count, 'more row')} of these: see the CSV or JSON.")
    return [shown, more] if count < len(rows) else [shown]


def _winners(result: ComparisonResult) -> Iterator[str | Table]:
    found = sorted(winners.rankings(result.rows, result.threshold or 0), key=lambda one: one.row.direction != "forward")
    sides = [side for one in found for side in one.row.sides[:1]]
    columns: list[Column[winners.Ranking]] = [
        Column("pass", lambda one: one.row.direction, "text"),
        *map(_of_first, common.varying_settings(sides)),
        Column("at", _swept, "text"),
        Column("winner", lambda one: one.winners[0], "code"),
        Column("its time over the first's", lambda one: common.ratio_text(one.ratio)),
        Column("level with", lambda one: "; ".join(one.winners[1:]), "code"),
    ]
    if found:
        yield table(columns, found[:_MOST_CONTESTS], "Winners")
    if len(found) > _MOST_CONTESTS:
        yield LeftOut(f"{plural(len(found) - _MOST_CONTESTS, 'more row')} of these: see the JSON.")
    for before, after in list(winners.changes(found))[:_FEW]:
        change = f"from {before.winners[0]} to {after.winners[0]}"
        yield f"In {before.row.direction}, the winner changes {change} between {_swept(before)} and {_swept(after)}."


def _of_first(name: str) -> Column[winners.Ranking]:
    return Column(name, lambda one: one.row.sides[0].value(name), "text")


def _swept(one: winners.Ranking | ComparisonRow) -> str:
    return ", ".join(f"{name}={value}" for name, value in (one.sweep or {}).items())


def _account(row: ComparisonRow) -> Iterator[str | Table]:
    """Of a model: the operators that changed most."""
    if not row.operators:
        return
    columns: list[Column[OperatorChange]] = [
        field_column("op", style="code"),
        Column("A", lambda one: format_time(one.a_us)),
        Column("B", lambda one: format_time(one.b_us)),
        Column("ratio", lambda one: common.ratio_text(one.b_us / one.a_us) if one.a_us and one.b_us else None),
        Column("change", lambda one: common.signed_time(one.b_us - one.a_us)),
    ]
    shown, rest = row.operators[:_MOST_OPERATORS], row.operators[_MOST_OPERATORS:]
    for name, summed in ((f"({len(rest):,} more)", rest), ("(all)", row.operators)):
        if summed:
            shown.append(OperatorChange(name, sum(x.a_us for x in summed), sum(x.b_us for x in summed)))
    yield table(
        columns,
        shown,
        f"{row.case}, {row.direction}: each operator's best time under the profiler",
        folded=row.verdict in _CALM,
    )


def _peaks(row: ComparisonRow) -> str:
    both = [row.value(f"{side}_{MEMORY.unit}") for side in "ab"] if row.metric != MEMORY.name else []
    return " → ".join(dict.fromkeys(MEMORY.show(one) for one in both if one is not None))


def explanations(changes: Sequence[ComparisonRow], when: Callable[[Any], str] = lambda row: "") -> list[Listing]:
    lines: list[str] = []
    for row in changes:
        if row.verdict in (Verdict.MISSING, Verdict.NEW) or not (row.explanation or row.command):
            continue
        case = common.short_case(_case_b(row) if row.names else row.case)
        lines += ["", f"# {row.verdict}{when(row)}: {case}, {row.direction}"]
        lines += [f"#   {line}" for line in row.explanation]
        lines += filter(None, [row.command])
        if sum(map(len, lines)) > _ROOM["explanations"]:
            lines += ["", "# The CSV and JSON explain the others."]
            break
    return [Listing(lines[1:])] if lines else []


def records(result: Result) -> list[dict[str, Any]]:
    amounts = ["a_us", "b_us", *result.keys_among(*AMOUNTS)]
    named = {name for row in result.rows for side in row.sides for name in side.settings}
    settings = [name for name in KEY_SETTINGS if name in named]
    optional, has_sweep = (
        result.keys_among("returned_ratio", "machine", "created"),
        any(row.sweep for row in result.rows),
    )
    has_two_times = any(row.other_time for row in result.rows)
    return [
        {
            **row.values("case", "op"),
            "pass": row.direction,
            "metric": row.metric,
            "verdict": row.verdict.value,
            **row.values(*amounts, "ratio"),
            **common.ends(row.interval),
            **row.values("confidence", "max_error", "reason"),
            **({f"other_{key}": getattr(row.other_time, key, None) for key in _OF_OTHER_TIME} if has_two_times else {}),
            "flags": " ".join(row.flags),
            "explanation": "; ".join(row.explanation),
            "b_case": _case_b(row),
            **{f"a_{name}": row.a and row.a.value(name) for name in settings},
            **{f"b_{name}": row.b and row.b.value(name) for name in settings},
            **row.values(*optional, "command"),
            **({"sweep": _swept(row)} if has_sweep else {}),
        }
        for row in result.rows
    ]
