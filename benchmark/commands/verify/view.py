"""The view of `verify`: the checks of one candidate, or a line for each of several. Failures come first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from benchmark.analysis.metrics import OP
from benchmark.base.settings import PASSES, SETTINGS
from benchmark.base.units import format_change, format_time, plural
from benchmark.base.vocabulary import CheckName, CheckVerdict, Verdict
from benchmark.commands.verify import device_survey
from benchmark.commands.verify.format import CheckRow, LayerRecord, VerifyResult
from benchmark.results.charts import grouped
from benchmark.results.document import Column, Document, Listing, Part, Table, field_column, number_column, table
from benchmark.results.views import common

_MOST_LAYERS = 24
_MOST_LISTED = 40  # failures with their commands
_VERDICT_ORDER = list(CheckVerdict)
_CHECK_MEANINGS = {check.value: check.meaning for check in CheckName}
_VERDICT = field_column("verdict", style="choice")


class Candidate:
    """The rows of one candidate against one reference, and what they come to."""

    def __init__(self, rows: Sequence[CheckRow]) -> None:
        self.rows = rows
        self.first = rows[0]  # the check `outputs`, without which no other is made
        self.failures = [row for row in rows if row.verdict is CheckVerdict.FAIL]
        self.speeds = {row.direction: row for row in rows if row.ratio}
        self.flags = list(dict.fromkeys(flag for row in rows for flag in row.flags))
        self.is_right = not self.failures and self.first.verdict is CheckVerdict.PASS

    @property
    def is_faster(self) -> bool:
        """True if the candidate is right, and faster in the first pass that was timed."""
        timed = next(iter(self.speeds.values()), None)
        return self.is_right and timed is not None and timed.speed is Verdict.FASTER

    @property
    def verdict(self) -> CheckVerdict:
        """The outcome of all its checks together."""
        if self.failures:
            return CheckVerdict.FAIL
        return CheckVerdict.PASS if self.is_right else CheckVerdict.SKIPPED

    @property
    def name(self) -> str:
        """The candidate, with its backend unless that is eager."""
        backend = self.first.value("backend")
        return self.first.candidate if backend in (None, "eager") else f"{self.first.candidate} on {backend}"

    @property
    def failed_checks(self) -> list[str]:
        """The names of the checks that it fails."""
        return list(dict.fromkeys(row.check for row in self.failures))

    @property
    def untried(self) -> list[str]:
        """What a pass leaves open, as the check `coverage` has listed it."""
        return [gap for row in self.rows for gap in row.untried or ()] if self.is_right else []

    @property
    def remark(self) -> str:
        """A remark for its line among several: what it fails, why it was not checked, or which inputs it refuses."""
        if self.failures:
            return f"fails {', '.join(self.failed_checks)}"
        if not self.is_right:
            return self.first.reason or ""
        refusing = ", ".join(row.check for row in self.rows if row.refused)
        remarks = [f"raises an error on some inputs of: {refusing}"] if refusing else []
        for row in self.rows:  # one that was saved without `untried` has that list only in its reason
            if row.check == CheckName.COVERAGE and row.verdict is CheckVerdict.PASS and row.reason and not row.untried:
                remarks.append(row.reason)
        return "; ".join(remarks)


def document(result: VerifyResult) -> Document:
    """Return the conclusion, the table that fits what was verified, and a command for each failure."""
    groups = grouped(result.rows, lambda row: (row.key, row.candidate, row.environment, row.created))
    candidates = [Candidate(rows) for rows in groups.values()]
    summary = _conclusion(candidates[0]) if len(candidates) == 1 else _tally(candidates)
    shown = Document("opperf verify", [summary if result.complete else f"{summary} The run was interrupted."])
    references = list(dict.fromkeys(row.case for row in result.rows))
    if len(references) == 1:
        shown.parts.append(f"The reference is {references[0]}.")
    shown.parts += common.conditions_paragraphs(result, result.rows)
    if len(candidates) == 1:
        shown.parts += _checks(candidates[0])
    elif result.surveyed_device:
        shown.parts += device_survey.parts(result.rows)
        skipped = [candidate for candidate in candidates if candidate.verdict is CheckVerdict.SKIPPED]
        unchecked = [candidate for candidate in skipped if not candidate.first.missing_kernels]
        shown.parts.append(_candidates_table(unchecked, False, "Could not be checked"))
    else:
        shown.parts.append(_candidates_table(candidates, len(references) > 1))
        shown.parts += _untried(candidates)
    shown.parts += _failure_commands(candidates)
    return shown


# One candidate


def _conclusion(candidate: Candidate) -> str:
    """Say whether one candidate passes, and where it is wrong or what was not tried."""
    if candidate.is_right:
        untried = f" Not tried: {'; '.join(candidate.untried)}." if candidate.untried else ""
        return f"{candidate.name} passes.{untried}"
    if not candidate.failures:
        return f"{candidate.name} could not be checked."
    failed = candidate.failed_checks
    text = f"{candidate.name} fails {plural(len(failed), 'check')}: {', '.join(failed)}."
    if where := next((row.where for row in candidate.failures if row.where), None):
        text += f" The first module that is wrong by itself is {where}."
    return text


def _checks(candidate: Candidate) -> Iterator[Part]:
    """Yield a table of the checks that were made, the failed ones first, and a paragraph on those that were not."""
    rows = sorted(candidate.rows, key=lambda row: _VERDICT_ORDER.index(row.verdict))
    first_with_flag = {flag: row for row in reversed(rows) for flag in row.flags}  # some flags are on every row

    def flags(row: CheckRow) -> list[str]:
        return [flag for flag in row.flags if first_with_flag[flag] is row]

    def has_own_line(row: CheckRow) -> bool:
        return row.verdict is not CheckVerdict.SKIPPED or bool(flags(row) or _kernel_gaps(row))

    columns: list[Column[CheckRow]] = [
        field_column("check"),
        _VERDICT,
        Column("trials", lambda row: row.trials or None, meaning="on how many inputs the candidate gave an answer"),
        common.error_column("the largest absolute difference from the reference's result"),
        Column(
            "notes",
            lambda row: common.joined([_finding(row), ", ".join(flags(row))], "; "),
            "text",
            terms=lambda row: common.known_flags(flags(row)),
        ),
    ]
    details: list[Column[CheckRow]] = [
        Column("it checks that", lambda row: _CHECK_MEANINGS.get(row.check), "text"),
        Column("inputs that it refused", lambda row: row.refused or None),
    ]
    yield table(columns, [row for row in rows if has_own_line(row)], details=details, copied=lambda row: row.command)
    skipped = [row for row in rows if not has_own_line(row) and row.asked is not False]
    if by_reason := grouped(skipped, lambda row: row.reason or "there was nothing to try"):
        entries = [
            f"{', '.join(dict.fromkeys(row.check for row in group))} ({why})" for why, group in by_reason.items()
        ]
        yield f"Skipped checks: {'; '.join(entries)}."
    for row in rows:
        if row.layers:
            yield _layers_table(row.layers)


def _finding(row: CheckRow) -> str:
    """Say what a check found. For one that found nothing, that is what it looked for."""
    if row.ratio and row.interval:
        return _speed_finding(row)
    return _kernel_gaps(row) or row.reason or _CHECK_MEANINGS.get(row.check, "")


def _speed_text(row: CheckRow) -> str:
    """Say how a timed pass compares with the reference's, as firmly as its verdict allows."""
    if row.speed is Verdict.SAME:
        return "as fast"
    change = format_change(row.ratio or 1)
    return change if row.speed in (Verdict.FASTER, Verdict.SLOWER) else f"perhaps {change}"


def _speed_finding(row: CheckRow) -> str:
    """Describe a timed pass, with both of an accelerator's times if it has two."""
    text = f"{row.direction}: {_speed_text(row)}"
    if row.a_us:
        text += f", {format_time(row.b_us)} against the reference's {format_time(row.a_us)}"
    text += f" (ratio {common.interval_text(row.interval)})"
    if other := row.other_time:
        clocks = ["the kernels' time", "the elapsed time"]
        judged, second = clocks if row.metric == OP.name else reversed(clocks)
        times = f"{format_time(other.b_us)} against {format_time(other.a_us)}"
        text += f". That is {judged}; by {second}, the verdict is {other.verdict}, {times}"
    return text


def _kernel_gaps(row: CheckRow) -> str:
    """Name the operators that the device lacks or runs on the CPU, after the reason if the check failed."""
    kinds = {"no kernel for": row.missing_kernels, "falls back to the CPU for": row.cpu_fallbacks}
    gaps = [f"{kind} {', '.join(names)}" for kind, names in kinds.items() if names]
    if gaps and row.verdict is CheckVerdict.FAIL and row.reason:
        gaps.insert(0, row.reason)
    return "; ".join(gaps)


def _layers_table(layers: Sequence[LayerRecord]) -> Table:
    """Return the errors of a model's wrong modules, among as many levels of its outer modules as there is room for."""
    depths = [layer.module.count(".") for layer in layers]
    first_too_deep = sorted(depths)[_MOST_LAYERS] if len(depths) > _MOST_LAYERS else max(depths) + 1
    wrong = [layer for layer in layers if layer.is_wrong][:_MOST_LAYERS]
    shown = [layer for layer, depth in zip(layers, depths, strict=True) if depth < first_too_deep or layer in wrong]
    own = "the module's relative error when it is given the reference's inputs"
    accumulated = "its relative error in a run of the whole model, with the errors of the modules before it"
    columns: list[Column[LayerRecord]] = [
        field_column("module", style="code"),
        field_column("kind", "class"),
        number_column("own error", lambda layer: layer.own_error, "{:.2g}".format, meaning=own),
        number_column("accumulated", lambda layer: layer.accumulated_error, "{:.2g}".format, meaning=accumulated),
        Column("verdict", lambda layer: "wrong" if layer.is_wrong else None, "choice"),
    ]
    return table(columns, shown, "Each module's error")


# Several candidates


def _tally(candidates: Sequence[Candidate]) -> str:
    """Count the candidates that pass, and those that are also faster. One that lacks a kernel was not checked."""
    checked = [
        candidate
        for candidate in candidates
        if candidate.failures or (candidate.is_right and not candidate.first.missing_kernels)
    ]
    right = sum(candidate.is_right for candidate in checked)
    text = f"{right:,} of {plural(len(checked), 'candidate')} {'passes' if right == 1 else 'pass'}"
    if any(candidate.speeds for candidate in checked):
        faster = sum(candidate.is_faster for candidate in checked)
        text += f", and {faster:,} ({faster / len(checked):.0%}) {'is' if faster == 1 else 'are'} both right and faster"
    unchecked = len(candidates) - len(checked)
    if not checked:
        return f"None of the {plural(unchecked, 'candidate')} could be checked."
    return f"{text}. {unchecked:,} more could not be checked." if unchecked else f"{text}."


def _candidates_table(candidates: Sequence[Candidate], names_reference: bool, title: str | None = None) -> Table:
    """Return a line for each candidate, the failing ones first. On the page, a line opens on its checks."""

    def speed_column(direction: str) -> Column[Candidate]:
        return Column(
            direction,
            lambda candidate: (row := candidate.speeds.get(direction)) and _speed_text(row),
            meaning="its speed against the reference's. Only a candidate that passes is timed",
            value=lambda candidate: row.ratio if (row := candidate.speeds.get(direction)) else None,
        )

    def check_column(check: str) -> Column[Candidate]:
        def outcome(candidate: Candidate) -> str:
            rows = [row for row in candidate.rows if row.check == check and row.asked is not False]
            return "; ".join(
                _finding(row) if row.ratio else common.joined([row.verdict, row.reason], ": ") for row in rows
            )

        return Column(check, outcome, "text")

    has_two = names_reference and any(candidate.first.case != candidate.first.candidate for candidate in candidates)
    columns: list[Column[Candidate]] = [
        _VERDICT,
        Column("reference", lambda candidate: candidate.first.case if has_two else None, "code"),
        field_column("name", "candidate", "code"),
        *map(speed_column, PASSES),
        common.notes_column(lambda candidate: candidate.remark),
    ]
    checks = dict.fromkeys(row.check for candidate in candidates for row in candidate.rows)
    return table(
        columns,
        sorted(candidates, key=lambda candidate: _VERDICT_ORDER.index(candidate.verdict)),
        title,
        details=[*map(check_column, checks)],
        copied=lambda candidate: (candidate.failures or candidate.rows)[0].command,
    )


def _untried(candidates: Sequence[Candidate]) -> Iterator[str]:
    """Say once what was not tried for any candidate that passes, and then what was left out for each besides."""
    untried = {candidate.name: candidate.untried for candidate in candidates if candidate.is_right}
    shared = [part for part in next(iter(untried.values()), []) if all(part in own for own in untried.values())]
    if shared:
        yield f"Not tried: {'; '.join(shared)}."
    others = {name: [part for part in own if part not in shared] for name, own in untried.items()}
    yield from [f"Not tried for {name}: {'; '.join(own)}." for name, own in others.items() if own][:_MOST_LISTED]


def _failure_commands(candidates: Sequence[Candidate]) -> Iterator[Part]:
    """Yield the command that shows each failure again. Among several candidates, its reason is given here too."""
    failures = [(candidate, row) for candidate in candidates for row in candidate.failures]
    for candidate, row in failures[:_MOST_LISTED]:
        commands = [row.command] if row.command else []
        if len(candidates) > 1:
            comments = [f"{candidate.name} fails {row.check}: {row.reason}"]
            if row.where:
                comments.append(f"The first module that is wrong by itself is {row.where}.")
            yield Listing(commands, comments)
        elif commands:
            yield Listing(commands, [f"To repeat the failure of {row.check}:"])
    if len(failures) > _MOST_LISTED:
        yield f"The CSV and JSON have {plural(len(failures) - _MOST_LISTED, 'more failure')}."


def records(result: VerifyResult) -> list[dict[str, Any]]:
    """Return a flat row for each check of each candidate."""
    return [
        {
            **row.values("case", "candidate", "check"),
            "verdict": row.verdict.value,
            **row.values("reason", "max_error", "trials", "refused"),
            "pass": row.direction,
            "speed": row.speed and row.speed.value,
            **row.values("a_us", "b_us", "ratio"),
            **common.ends(row.interval),
            "flags": " ".join(row.flags),
            **{key: " ".join(row.value(key) or ()) for key in result.keys_among("missing_kernels", "cpu_fallbacks")},
            **row.values(*SETTINGS, *result.keys_among("created", "where"), "command"),
        }
        for row in result.rows
    ]
