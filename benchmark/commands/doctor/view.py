"""The view of `doctor`: whether this machine can be measured, and what each check found."""

from __future__ import annotations

from typing import Any

from benchmark.base.vocabulary import DoctorVerdict
from benchmark.commands.doctor.format import DoctorResult
from benchmark.results.document import Document, field_column, table
from benchmark.results.views import common

_TIMED = ("wait", "copy", "product")  # the checks that time something whose time is known
_COLUMNS = [
    field_column("check"),
    common.setting_column("device"),
    field_column("verdict", style="choice"),
    field_column("reason", "finding"),
]


def document(result: DoctorResult) -> Document:
    """Return the conclusion, the machine, and a row for each check."""
    machines = dict.fromkeys(map(common.machine, result.environments.values()))
    return Document("opperf doctor", [_summary(result), *machines, table(_COLUMNS, result.rows)])


def _summary(result: DoctorResult) -> str:
    """Say whether the machine can be measured, and name the checks that did not pass."""

    def checks(verdict: DoctorVerdict) -> str:
        return ", ".join(dict.fromkeys(row.check for row in result.rows if row.verdict is verdict))

    if failed := checks(DoctorVerdict.FAIL):
        return (
            f"These checks measured something known, and got it wrong: {failed}."
            " Do not trust such measurements on this machine, and please report this result."
        )
    if not any(row.verdict is DoctorVerdict.PASS for row in result.rows if row.check in _TIMED):
        text = "Nothing of known duration could be timed, so it is not known whether this machine can be measured."
    elif warned := checks(DoctorVerdict.WARN):
        text = f"This machine can be measured, but see the warnings below about: {warned}."
    else:
        text = "This machine can be measured."
    skipped = checks(DoctorVerdict.SKIPPED)
    return f"{text} These checks could not be made: {skipped}." if skipped else text


def records(result: DoctorResult) -> list[dict[str, Any]]:
    """Return a flat row for each check."""
    return [
        {**row.values("check", "device"), "verdict": row.verdict.value, "reason": row.reason} for row in result.rows
    ]
