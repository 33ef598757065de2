"""The view of `ab` and `compare`: a verdict for each pass of each case.

Changes come first, and the Markdown is short enough for a comment on a pull request.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmark.analysis.metrics import AMOUNTS, INSTRUCTIONS, MEMORY, METRICS, OP, WALL, Metric
from benchmark.base.units import format_change, format_ratio, format_time, plural
from benchmark.base.vocabulary import Flag, Verdict
from benchmark.results import charts, winners
from benchmark.results.charts import Axis, Guide, Link, Plot, PlotSeries, Point
from benchmark.results.document import (
    Chart,
    Column,
    Document,
    Figures,
    Listing,
    Part,
    Section,
    Table,
    field_column,
    number_column,
    table,
)
from benchmark.results.result import Result
from benchmark.results.rows.common import KEY_SETTINGS
from benchmark.results.rows.comparison import ComparisonResult, ComparisonRow, OperatorChange
from benchmark.results.views import common, diagnosis, several_runs

Columns = list[Column[ComparisonRow]]
_CALM = (Verdict.UNSURE, Verdict.SAME)
_ORDER = list(Verdict)
_FEW = 12  # rows, which stay in one table
_MOST_WINNERS = 40
_MOST_MODELS = 4  # rows whose operators are listed
_MOST_OPERATORS = 8  # of each
_LEAST_DOTS = 12
_MOST_DOTS = 25
# A comment on GitHub holds 65,536 characters. These are their shares of it.
_ROOM_FOR_CHANGES = 26_000
_ROOM_FOR_EXPLANATIONS = 15_000
_ROOM_FOR_THE_REST = 15_000
_CELLS_LENGTH = 110  # of a row in Markdown, without its calls and its notes
_LISTING_LENGTH = 20  # of the marks around an explanation
_OF_OTHER_TIME = ("metric", "a_us", "b_us", "ratio")
_TIMES_MEANING = {
    "ab": "typical times of a call. Unlike their ratio, they swing with the machine's speed; opperf run is steadier",
    "compare": "times of a call. The new one is the base's times the ratio, which allows for the machine's speed",
}


def document(result: ComparisonResult) -> Document:
    """Return the summary, the winners, the charts, the table of verdicts, and what lies behind each change."""
    rows = sorted(result.rows, key=importance)
    changes = [row for row in rows if _is_change(row)]
    sections = [Section(None, rows)]
    if len(rows) > _FEW:
        rest = [row for row in rows if not _is_change(row)]
        sections = [section("Changes", changes), section("Unsure or the same", rest, _ROOM_FOR_THE_REST, folded=True)]

    shown = Document(f"opperf {result.kind}", [_summary(result), *_conditions(result)])
    shown.parts.append(Figures(common.verdict_figures(rows)))
    if result.account:
        shown.parts += diagnosis.account_parts(result.account, result.side_names)
    shown.parts += _winners(result)
    shown.parts += _charts(result)
    shown.parts.append(Table(_columns(result), sections, details=_details(), copied=lambda row: row.command))
    shown.parts += _about_mismatches(result)
    shown.parts += [_operators_table(row) for row in rows[:_MOST_MODELS] if row.operators]
    # Of a sweep, each candidate's largest change explains its others.
    largest = {(row.names, row.direction, row.verdict): row for row in reversed(changes)}
    shown.parts += explanations(
        [row for row in changes if not row.names or largest[row.names, row.direction, row.verdict] is row]
    )
    return shown


def importance(row: ComparisonRow) -> tuple[int, float]:
    """Return a key that sorts the gravest verdict first, and within a verdict the largest change."""
    return _ORDER.index(row.verdict), -abs(math.log(row.ratio)) if row.ratio else -math.inf


def _is_change(row: ComparisonRow) -> bool:
    """Return whether a row needs the reader's attention, be it only in one state of the heap."""
    return row.verdict not in _CALM or bool(row.heap_verdicts)


def section(title: str, rows: Sequence[ComparisonRow], room: int = _ROOM_FOR_CHANGES, folded: bool = False) -> Section:
    """Return a section that prints only as many rows as fit into `room` characters of Markdown."""
    fitting = 0
    for row in rows:
        room -= sum(map(len, {row.case, _case_b(row), _remark(row), *row.flags})) + _CELLS_LENGTH
        fitting += room >= 0
    return Section(f"{title} ({len(rows):,})", rows, folded, fitting)


# The sentences


def _machine_numbers(result: ComparisonResult) -> dict[str | None, str]:
    """Return a number such as "[1]" for each environment of side B, if its rows come from unlike machines."""
    kinds = {row.environment: result.environment_of(row).hardware for row in result.rows if row.b}
    distinct = list(dict.fromkeys(kinds.values()))
    return {name: f"[{distinct.index(kind) + 1}]" for name, kind in kinds.items() if len(distinct) > 1}


def _geometric_means(result: ComparisonResult) -> str:
    """Show the geometric mean of the ratios, for each machine by itself. Of times, it is also put into words."""
    numbers = _machine_numbers(result)
    rows = [row for row in result.rows if row.ratio and row.counts_in_means]
    groups = charts.grouped(rows, lambda row: numbers.get(row.environment, ""))
    means = {number: statistics.geometric_mean(row.ratio or 1 for row in groups[number]) for number in sorted(groups)}
    if numbers or not means:
        return ", ".join(common.joined([format_ratio(mean), number], " on ") for number, mean in means.items())
    if any(METRICS.get(row.metric, WALL).is_counted for row in rows):
        return format_ratio(means[""])
    return f"{format_ratio(means[''])} ({format_change(means[''])})"


def _summary(result: ComparisonResult) -> str:
    """Count the verdicts, and give the mean of the ratios."""
    a, b = result.side_names
    counts = ", ".join(f"{figure.value} {figure.label}" for figure in common.verdict_figures(result.rows))
    sentences = [f"{counts or 'Nothing was compared'}."]
    if result.threshold is not None:
        sentences.append(common.threshold_sentence(result.threshold))
    has_several_candidates = len({row.names for row in result.rows}) > 1  # a mean over those says nothing
    if result.rewrites is None and not has_several_candidates and (means := _geometric_means(result)):
        sentences.append(f"Geometric mean of the ratios, {b} over {a}: {means}.")
    weighted = [(row.count * row.a_us, row.ratio) for row in result.rows if row.count and row.a_us and row.ratio]
    if (before_us := sum(time for time, _ in weighted)) and not _machine_numbers(result):
        after_us = sum(time * ratio for time, ratio in weighted)
        sentences.append(f"With each call weighted by its count, the ratio is {format_ratio(after_us / before_us)}.")
    if not result.complete:
        sentences.append("The run is unfinished.")
    return " ".join(sentences)


def _conditions(result: ComparisonResult) -> Iterator[str]:
    """Yield paragraphs on what the sides are, where they ran, and what they differ in."""
    if first := _first_call(result.rows):
        yield f"Call A is {first}."
    if result.a or result.b:
        described = zip(result.side_names, (result.a, result.b), strict=True)
        yield " ".join(f"{name}: {', '.join(words or ['unchanged'])}." for name, words in described)
    machines = list(dict.fromkeys(map(common.machine, result.environments.values())))
    are_steps = all(Flag.WHOLE_STEP in row.flags for row in result.rows)
    settings = common.shared_settings([side for row in result.rows for side in row.sides], are_steps)
    if shared := common.joined([len(machines) == 1 and machines[0], settings], "; "):
        yield shared
    texts = common.machines(result.environments)
    yield from {number: f"{number} {texts.get(name, '')}" for name, number in _machine_numbers(result).items()}.values()
    if any(row.metric == INSTRUCTIONS.name for row in result.rows):
        yield f'Here, "slower" means more instructions. {common.COUNTS_MISS}.'
    if any(row.metric == MEMORY.name for row in result.rows):
        yield 'Here, "slower" means more memory.'
    if result.differences:
        yield f"What differs: {'; '.join(result.differences)}."
    if shift := result.common_shift:
        size = f"{shift - 1:.0%} more" if shift > 1 else f"{1 - shift:.0%} less"
        yield (
            f"Nearly all cases have moved together, and take {size} (the median ratio is {format_ratio(shift)})."
            " That points to the machine, to its load, or to a change that touches every call."
        )


def _about_mismatches(result: ComparisonResult) -> Iterator[str]:
    """Yield where a model's outputs first go wrong, and how to time calls that are meant to differ."""
    if result.kind != "ab" or result.rewrites is not None:
        return
    for case, where in dict.fromkeys((_case_b(row), row.where) for row in result.rows if row.where):
        yield f"In {case}, the first module that is wrong by itself is {where}."
    if any(row.verdict == Verdict.MISMATCH and _case_b(row) != row.case for row in result.rows):
        yield "To time calls that are not meant to agree, pass --no-check, or check=False in Python."


def explanations(changes: Sequence[ComparisonRow], when: Callable[[Any], str] = lambda row: "") -> list[Part]:
    """Return what differs beneath each change, with the command that measures it again, while there is room."""
    parts: list[Part] = []
    room = _ROOM_FOR_EXPLANATIONS
    for row in changes:
        if row.verdict in (Verdict.MISSING, Verdict.NEW) or not (row.explanation or row.command):
            continue
        if room < 0:
            parts.append("For each of the other changes, open its row on the HTML page, or see the CSV.")
            break
        case = common.short_case(_case_b(row) if row.names else row.case)
        comments = [f"{row.verdict}{when(row)}: {case}, {row.direction}", *(f"  {line}" for line in row.explanation)]
        commands = [row.command] if row.command else []
        parts.append(Listing(commands, comments))
        room -= sum(map(len, comments + commands)) + _LISTING_LENGTH
    if parts:
        parts.insert(0, "What lies behind each change (before → after), and how to measure it again:")
    return parts


# The table


def _columns(result: ComparisonResult) -> Columns:
    """Return the columns of the table of verdicts."""
    rows = result.rows
    a, b = result.side_names
    numbers = _machine_numbers(result)
    varying = common.varying_settings([row.a for row in rows if row.a])
    varying += common.varying_settings([row.b for row in rows if row.b])
    times = _TIMES_MEANING[result.kind] if any(row.ratio and row.metric == WALL.name for row in rows) else ""
    two_times = ""
    if any(row.other_time for row in rows):
        two_times = "both of an accelerator's times are judged. The ratio is of the less favourable, named in brackets"
    return [
        common.verdict_column(),
        *_call_columns(result),
        *(_setting_column(name) for name in KEY_SETTINGS if name in varying),
        Column("on", lambda row: numbers.get(row.environment), "choice", meaning="the machine, as numbered above"),
        *common.run_columns(rows, lambda row: (row.case, row.direction, row.b and row.b.key)),
        Column("pass", _pass_and_metric, "choice", meaning=two_times),
        Column(a, lambda row: None if row.other_time else row.shown_amount("a"), meaning=times),
        Column(b, lambda row: None if row.other_time else row.shown_amount("b"), meaning=times),
        Column("kernels", lambda row: _both_sides(row, OP), meaning=f"the device's own time, {a} → {b}"),
        Column("elapsed", lambda row: _both_sides(row, WALL), meaning=f"the time by the host's clock, {a} → {b}"),
        _ratio_column(result),
        common.interval_column(),
        common.error_column("the largest absolute difference between the two sides' outputs"),
        Column("peak", _peaks, meaning=f"the most memory that one call holds at a time, {a} → {b} if they differ"),
        common.notes_column(_remark),
    ]


def _ratio_column(result: ComparisonResult) -> Column[ComparisonRow]:
    """Return the column of the ratios, which the charts draw."""
    a, b = result.side_names
    return common.ratio_column(f"{b} divided by {a}. 2 means that {b} takes twice as much, and 0.5 half as much")


def _call_columns(result: ComparisonResult) -> Columns:
    """Return the columns that say what was compared: one call, two calls, or a candidate at a swept value."""
    a, b = result.side_names
    if _first_call(result.rows):
        return [Column(f"call {b}", lambda row: row.names and row.names[1], "code"), Column("at", _swept, "text")]
    if all(_case_b(row) == row.case for row in result.rows):
        return [Column("case", lambda row: common.short_case(row.case), "code")]
    return [
        Column(f"call {a}", lambda row: common.short_case(row.case), "code"),
        Column(f"call {b}", lambda row: common.short_case(_case_b(row)), "code"),
    ]


def _details() -> Columns:
    """Return what the page adds to an opened row, and filters by."""
    return [
        field_column("op", "operator", "code"),
        field_column("category", style="choice"),
        field_column("count", style="number"),
        common.FLAGS,
        Column("the interval covers", lambda row: row.interval_covers, "text"),
        EXPLANATION,
    ]


EXPLANATION = Column[Any]("what differs", lambda row: "; ".join(row.explanation), "text")


def _pass_and_metric(row: ComparisonRow) -> str:
    """Name a row's pass, and what its ratio is of unless that is simply the time."""
    if row.other_time:
        return f"{row.direction} ({'kernels' if row.metric == OP.name else 'elapsed'})"
    return row.direction if row.metric == WALL.name else f"{row.direction} ({row.metric})"


def _both_sides(row: ComparisonRow, metric: Metric) -> str | None:
    """Show one of an accelerator's two times, on each side."""
    if row.other_time is None:
        return None
    time = row if row.metric == metric.name else row.other_time
    if not (time.a_us and time.ratio):
        return "withheld"
    return f"{format_time(time.a_us)} → {format_time(time.a_us * time.ratio)}"


def _first_call(rows: Sequence[ComparisonRow]) -> str | None:
    """Return the first call as it was typed, if all rows set other calls against that one."""
    firsts = {row.names[0] if row.names and row.names != ("A", "B") else None for row in rows}
    return firsts.pop() if len(firsts) == 1 else None


def _case_b(row: ComparisonRow) -> str:
    """Return the case of side B."""
    return row.b.case if row.b and row.b.case else row.case


def _setting_column(name: str) -> Column[ComparisonRow]:
    """Return the column of a setting, which shows both sides' values where they differ."""
    return Column(name, lambda row: " → ".join(dict.fromkeys(str(side.value(name)) for side in row.sides)), "choice")


def _remark(row: ComparisonRow) -> str:
    """Return a row's reason, or else its ratio in the other state of the heap."""
    if row.reason or not row.returned_ratio:
        return row.reason or ""
    return f"the ratio is {format_ratio(row.returned_ratio)} if glibc returns the memory"


def _peaks(row: ComparisonRow) -> str:
    """Show the peak memory of both sides, unless that is what the row compares."""
    if row.metric == MEMORY.name:
        return ""
    peaks = [row.value(f"{side}_{MEMORY.unit}") for side in "ab"]
    return " → ".join(dict.fromkeys(MEMORY.show(peak) for peak in peaks if peak is not None))


def _swept(entry: winners.Ranking | ComparisonRow) -> str:
    """Show the values of the swept variables, as in "n=8"."""
    return ", ".join(f"{name}={value}" for name, value in (entry.sweep or {}).items())


# The other tables


def _winners(result: ComparisonResult) -> Iterator[Part]:
    """Yield the quickest candidate at each swept value, and sentences on where that changes."""
    rankings = winners.rankings(result.rows, result.threshold or 0)
    rankings.sort(key=lambda ranking: ranking.row.direction != "forward")

    def setting_column(name: str) -> Column[winners.Ranking]:
        return Column(name, lambda ranking: ranking.row.sides[0].value(name), "choice")

    def against_a(ranking: winners.Ranking) -> str:
        return "it is call A" if ranking.ratio == 1 else format_change(ranking.ratio)

    first_sides = [side for ranking in rankings for side in ranking.row.sides[:1]]
    columns: list[Column[winners.Ranking]] = [
        Column("pass", lambda ranking: ranking.row.direction, "choice"),
        *map(setting_column, common.varying_settings(first_sides)),
        Column("at", _swept, "text"),
        Column("winner", lambda ranking: ranking.winners[0], "code"),
        Column("against call A", against_a, value=lambda ranking: ranking.ratio),
        Column("too close to tell from", lambda ranking: "; ".join(ranking.winners[1:]), "code"),
    ]
    yield table(columns, rankings, "Winners", most=_MOST_WINNERS)
    for before, after in list(winners.changes(rankings))[:_FEW]:
        change = f"from {before.winners[0]} to {after.winners[0]}"
        yield f"In {before.row.direction}, the winner changes {change} between {_swept(before)} and {_swept(after)}."


def _operators_table(row: ComparisonRow) -> Table:
    """Return the operators of a model whose time changed most, with the sum of the others and of all."""

    def summed(name: str, operators: Sequence[OperatorChange]) -> OperatorChange:
        return OperatorChange(name, sum(op.a_us for op in operators), sum(op.b_us for op in operators))

    columns: list[Column[OperatorChange]] = [
        field_column("op", style="code"),
        number_column("A", lambda op: op.a_us, format_time),
        number_column("B", lambda op: op.b_us, format_time),
        number_column("ratio", lambda op: op.b_us / op.a_us if op.a_us and op.b_us else None, format_ratio),
        number_column("change", lambda op: op.b_us - op.a_us, common.signed_time),
    ]
    operators = row.operators or []
    totals = [summed("(all)", operators)]
    if others := operators[_MOST_OPERATORS:]:
        totals.insert(0, summed(f"({plural(len(others), 'other')})", others))
    title = f"{row.case}, {row.direction}: each operator's best time under the profiler, over all its calls"
    return table(columns, operators[:_MOST_OPERATORS], title, folded=row.verdict in _CALM, totals=totals)


# The charts


def _charts(result: ComparisonResult) -> Iterator[Chart]:
    """Yield the largest changes, all ratios if that has left some out, and each case over time in merged results."""
    a, b = result.side_names
    namer = common.conditions_namer(result, [row.b or row.a or row for row in result.rows])

    def conditions(row: ComparisonRow) -> str:
        return namer(row.b or row.a or row)

    def detail(row: ComparisonRow) -> str:
        against = _case_b(row) != row.case and f"against {row.names[0] if row.names else row.case}"
        return common.joined([row.verdict, against, _pass_and_metric(row), conditions(row)])

    rated = [row for row in result.rows if row.ratio]
    rated.sort(key=lambda row: (row.verdict in _CALM, -abs(math.log(row.ratio or 1))))
    count = min(max(sum(row.verdict not in _CALM for row in rated), _LEAST_DOTS), _MOST_DOTS)
    dots = charts.dots(
        sorted(rated[:count], key=lambda row: (row.verdict in _CALM, -(row.ratio or 1))),
        _ratio_column(result),
        interval=lambda row: row.interval,
        label=_case_b,
        detail=detail,
        tone=lambda row: charts.tone_of(row.verdict),
        threshold=result.threshold,
    )
    note = f"{b} divided by {a}, with its interval: to the right, {b} is slower. The shaded band is the threshold."
    yield Chart("What changed", note + charts.shown_of(count, len(rated), "the largest changes"), dots, wide=True)

    if len(rated) > count:
        timed = charts.grouped([row for row in rated if row.a_us], lambda row: row.verdict)
        series = []
        for verdict in reversed(Verdict):  # so that the gravest lie on top
            points = [Point(row.a_us or 0, row.ratio or 1, Link(row)) for row in timed.get(verdict, ())]
            series.append(PlotSeries(str(verdict), points, tone=charts.tone_of(verdict)))
        plot = Plot(Axis(f"time of {a}", "time"), Axis(f"{b} divided by {a}", "ratio"), series, [Guide("equal", 1, 0)])
        note = "Each point is a row. If only the short calls have changed, the cause is the fixed cost of a call."
        yield Chart("Every ratio", note, plot, wide=True)

    cases = several_runs.histories(result, lambda row: (row.case, row.b and row.b.key))
    y = Axis(f"{b} divided by {a}", "ratio", log=False)
    yield several_runs.over_time(cases, conditions, lambda row: [(row.direction, row.ratio, row.interval)], y)


def records(result: Result) -> list[dict[str, Any]]:
    """Return a flat row for each verdict, with the amounts as each side measured them."""
    amounts = ["a_us", "b_us", *result.keys_among(*AMOUNTS)]
    named = {name for row in result.rows for side in row.sides for name in side.settings}
    settings = [name for name in KEY_SETTINGS if name in named]
    optional = result.keys_among("returned_ratio", "machine", "created")
    has_sweep = any(row.sweep for row in result.rows)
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
