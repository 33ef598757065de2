"""What `verify` found: the checks of one candidate, or a line for each of several."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from benchmark.analysis.metrics import OP
from benchmark.base.settings import SETTINGS
from benchmark.base.units import format_time, plural
from benchmark.base.vocabulary import CheckName, CheckVerdict, Verdict
from benchmark.commands.verify import device_survey
from benchmark.commands.verify.format import CheckRow, LayerRecord, VerifyResult
from benchmark.results.document import Column, Document, Listing, field_column, table
from benchmark.results.views import common

_MOST_LAYERS = 24
_MOST_LISTED = 40  # failures with their commands


class Candidate:
    def __init__(self, rows: Sequence[CheckRow]) -> None:
        self.rows, self.first = rows, rows[0]
        self.failures = [row for row in rows if row.verdict is CheckVerdict.FAIL]
        self.speeds = {row.direction: row for row in rows if row.ratio}
        self.is_right = not self.failures and self.first.verdict is CheckVerdict.PASS
        self.is_faster = self.is_right and any(row.speed is Verdict.FASTER for row in [*self.speeds.values()][:1])

    @property
    def verdict(self) -> CheckVerdict:
        return CheckVerdict.FAIL if self.failures else CheckVerdict.PASS if self.is_right else CheckVerdict.SKIPPED

    @property
    def name(self) -> str:
        backend = self.first.value("backend")
        return self.first.candidate + (f" on {backend}" if backend not in (None, "eager") else "")

    @property
    def untried(self) -> list[str]:
        reason = next((row.reason for row in self.rows if row.check == CheckName.COVERAGE and self.is_right), None)
        return reason.removeprefix("not tried: ").split("; ") if reason and reason.startswith("not tried") else []

    @property
    def remark(self) -> str:
        """A sentence on where it is wrong, or on what a pass has not tried."""
        if where := next((row.where for row in self.failures if row.where), None):
            return f" The first module that is wrong by itself is {where}."
        return f" Not tried: {'; '.join(self.untried)}." if self.untried else ""

    @property
    def notes(self) -> str:
        """What a pass leaves open."""
        if self.failures:
            return ", ".join(dict.fromkeys(row.check for row in self.failures))
        if not self.is_right:
            return self.first.reason or ""
        refusing = ", ".join(row.check for row in self.rows if row.refused)
        flags = dict.fromkeys(flag for row in self.rows for flag in row.flags)
        return ", ".join([*flags, *([f"refuses some {refusing}"] if refusing else [])])


def document(result: VerifyResult) -> Document:
    groups: dict[tuple[Any, ...], list[CheckRow]] = {}
    for row in result.rows:
        groups.setdefault((row.key, row.candidate, row.environment, row.created), []).append(row)
    candidates = [*map(Candidate, groups.values())]
    shown = Document("opperf verify", [_summary(candidates, result.complete)])
    references = list(dict.fromkeys(row.case for row in result.rows))
    shown.parts += [f"The reference is {references[0]}."] if len(references) == 1 else []
    machines = dict.fromkeys(map(common.machine, result.environments.values()))
    shown.parts += filter(None, ["; ".join(filter(None, [*machines, common.shared_settings(result.rows)]))])
    if len(candidates) == 1:
        columns: list[Column[CheckRow]] = [
            field_column("check"),
            field_column("verdict"),
            Column("trials", lambda row: row.trials or None),
            common.ERROR,
            Column("notes", _note, "text"),
        ]
        shown.parts.append(table(columns, [row for row in result.rows if row.asked is not False]))
        shown.parts += [part for row in result.rows if row.layers for part in _by_layer(row.layers)]
    elif result.surveyed_device:
        shown.parts += device_survey.parts(result.rows)
        unchecked = [one for one in candidates if one.verdict is CheckVerdict.SKIPPED and not one.first.missing_kernels]
        shown.parts += [table(_columns(unchecked, False), unchecked, "Could not be checked")] if unchecked else []
    else:
        ranked = sorted(candidates, key=lambda one: [*CheckVerdict].index(one.verdict))
        shown.parts.append(table(_columns(candidates, len(references) > 1), ranked))
        shown.parts += _untried(candidates)
    if lines := list(_failures(candidates)):
        shown.parts.append(Listing(lines[1:]))
    return shown


def _untried(candidates: Sequence[Candidate]) -> Iterator[str]:
    """Say once what all that pass leave out, and then what each does besides."""
    parts = {candidate.name: candidate.untried for candidate in candidates if candidate.is_right}
    shared = [part for part in next(iter(parts.values()), []) if all(part in own for own in parts.values())]
    yield from [f"Not tried: {'; '.join(shared)}."] if shared else []
    others = {name: [part for part in own if part not in shared] for name, own in parts.items()}
    yield from [f"Not tried for {name}: {'; '.join(own)}." for name, own in others.items() if own][:_MOST_LISTED]


def _by_layer(layers: Sequence[LayerRecord]) -> list[Any]:
    """Show the wrong modules, among the outer ones."""
    depths = [layer.module.count(".") for layer in layers]
    first_too_deep = sorted(depths)[_MOST_LAYERS] if len(depths) > _MOST_LAYERS else max(depths) + 1
    wrong = [layer for layer in layers if layer.is_wrong][:_MOST_LAYERS]
    shown = [layer for layer, depth in zip(layers, depths, strict=True) if depth < first_too_deep or layer in wrong]
    columns: list[Column[LayerRecord]] = [
        field_column("module", style="code"),
        field_column("kind", "class"),
        Column("own error", lambda layer: _error(layer.own_error)),
        Column("accumulated", lambda layer: _error(layer.accumulated_error)),
        Column("verdict", lambda layer: "wrong" if layer.is_wrong else None, "text"),
    ]
    legend = "Errors are relative. A module's own is on the reference's inputs; the accumulated one is in a whole run."
    return [table(columns, shown), legend]


def _error(error: float | None) -> str | None:
    return None if error is None else f"{error:.2g}"


def _summary(candidates: Sequence[Candidate], is_complete: bool) -> str:
    end = "" if is_complete else " The run was interrupted."
    if len(candidates) == 1:
        one = candidates[0]
        found = "passes" if one.is_right else f"fails {one.notes}" if one.failures else "could not be checked"
        return f"{one.name} {found}.{one.remark}{end}"
    checked = [one for one in candidates if one.verdict != CheckVerdict.SKIPPED]
    checked = [one for one in checked if one.failures or not one.first.missing_kernels]
    right, faster = sum(one.is_right for one in checked), sum(one.is_faster for one in checked)
    text = f"{right:,} of {plural(len(checked), 'candidate')} pass"
    if any(one.speeds for one in checked):
        text += f", and {faster:,} ({faster / len(checked):.0%}) are both right and faster"
    unchecked = len(candidates) - len(checked)
    return f"{text}.{f' {unchecked:,} more could not be checked.' if unchecked else ''}{end}"


def _columns(candidates: Sequence[Candidate], names_reference: bool) -> list[Column[Candidate]]:
    def speed(name: str) -> Column[Candidate]:
        return Column(f"{name} ratio", lambda one: (row := one.speeds.get(name)) and f"{row.ratio:.3g} {row.speed}")

    has_two = names_reference and any(one.first.case != one.first.candidate for one in candidates)
    return [
        field_column("verdict"),
        Column("reference", lambda one: one.first.case if has_two else None, "code"),
        field_column("name", "candidate", "code"),
        speed("forward"),
        speed("backward"),
        field_column("notes"),
    ]


def _kernel_gaps(row: CheckRow) -> str:
    kinds = {"no kernel for": row.missing_kernels, "falls back to the CPU for": row.cpu_fallbacks}
    gaps = [f"{kind} {', '.join(names)}" for kind, names in kinds.items() if names]
    return "; ".join([row.reason, *gaps] if gaps and row.verdict is CheckVerdict.FAIL and row.reason else gaps)


def _note(row: CheckRow) -> str:
    if row.ratio and row.interval:
        times = f", {format_time(row.b_us)} against {format_time(row.a_us)}" if row.a_us else ""
        low, high = row.interval
        text = f"{row.direction}: {row.speed}, {row.ratio:.3g} of the time ({low:.3g} to {high:.3g}){times}"
        if other := row.other_time:
            first, second = ("kernels", "elapsed") if row.metric == OP.name else ("elapsed", "kernels")
            text += (
                f" ({first}); {other.verdict}, {format_time(other.b_us)} against {format_time(other.a_us)} ({second})"
            )
        return text
    if gaps := _kernel_gaps(row):
        return gaps
    meaning = CheckName(row.check).meaning if row.check in list(CheckName) else ""
    return row.reason or meaning


def _failures(candidates: Sequence[Candidate]) -> Iterator[str]:
    failures = [(one, row) for one in candidates for row in one.failures]
    for one, row in failures[:_MOST_LISTED]:
        yield ""
        yield f"# {row.check}" if len(candidates) == 1 else f"# {one.name}, {row.check}: {row.reason}"
        yield from [f"# first wrong: {row.where}"] if row.where and len(candidates) > 1 else []
        yield from filter(None, [row.command])
    if len(failures) > _MOST_LISTED:
        yield from ["", f"# The CSV and JSON have {plural(len(failures) - _MOST_LISTED, 'more failure')}."]


def records(result: VerifyResult) -> list[dict[str, Any]]:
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
