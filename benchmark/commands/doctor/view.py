"""Whether a machine can be measured."""

from __future__ import annotations

from typing import Any

from benchmark.base.vocabulary import DoctorVerdict
from benchmark.commands.doctor.format import DoctorResult, FindingRow
from benchmark.results.document import Column, Document, field_column, table
from benchmark.results.views import common

_TIMED = ("wait", "copy", "product")


def document(result: DoctorResult) -> Document:
    machines = dict.fromkeys(map(common.machine, result.environments.values()))
    return Document("opperf doctor", [_summary(result), *machines, table(row_columns(result), result.rows)])


def _summary(result: DoctorResult) -> str:
    def checks(verdict: DoctorVerdict) -> str:
        return ", ".join(dict.fromkeys(row.check for row in result.rows if row.verdict is verdict))

    if failed := checks(DoctorVerdict.FAIL):
        return (
            f"Known answers came out wrong: {failed}. Do not trust what rests on those, and please report this result."
        )
    unknown = f" Not tried: {skipped}." if (skipped := checks(DoctorVerdict.SKIPPED)) else ""
    if not any(row.verdict is DoctorVerdict.PASS for row in result.rows if row.check in _TIMED):
        return f"No known answer could be timed, so there is no telling whether this machine can be measured.{unknown}"
    if warned := checks(DoctorVerdict.WARN):
        return f"This machine can be measured, but mind: {warned}.{unknown}"
    return f"This machine can be measured.{unknown}"


def row_columns(result: DoctorResult) -> list[Column[FindingRow]]:
    return [
        field_column("check"),
        common.setting_column("device", "device"),
        field_column("verdict"),
        field_column("reason"),
    ]


def records(result: DoctorResult) -> list[dict[str, Any]]:
    return [
        {**row.values("check", "device"), "verdict": row.verdict.value, "reason": row.reason} for row in result.rows
    ]
