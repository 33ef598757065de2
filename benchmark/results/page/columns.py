"""A view's records as the columns of the page's table."""

from __future__ import annotations

from typing import Any

from benchmark.base.vocabulary import CheckVerdict, DoctorVerdict, Status, Verdict
from benchmark.results.page.charts import tone_of

_CODE = (
    "case",
    "b_case",
    "candidate",
    "suggestion",
    "original",
    "python",
    "op",
    "ops",
    "call",
    "rung",
    "shape",
    "kernel",
    "module",
    "line",
    "model",
    "command",
)
_TERMS = {"status": Status, "verdict": Verdict}
_OWN_VERDICTS: dict[str, Any] = {"verify": CheckVerdict, "doctor": DoctorVerdict, "bisect": [*Verdict, Status.SKIPPED]}
# The table's columns, for a view without `row_columns`: always, and where they vary. An opened row shows every field.
_SHOWN = {
    "verify": (("verdict", "case", "candidate", "check", "pass", "ratio", "max_error", "reason"), ("backend",)),
    "advise": (("kind", "case", "python", "ratio", "saved_us", "backward_ratio", "caveat", "where"), ()),
}
_HEADINGS = {"created": "run", "a_us": "A", "b_us": "B", "ratio_low": "from", "ratio_high": "to"}
_MOST_SHOWN = 12
_LONG = ("command", "explanation", "environment", "interval_covers")


def columns_of(kind: str, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without those that are empty. One that has a single value holds it once."""
    columns: list[dict[str, Any]] = []
    for name in dict.fromkeys(name for record in records for name in record):
        values = [_plain(record.get(name)) for record in records]
        if distinct := set(values) - {None}:
            is_constant = len(distinct) == 1 and None not in values
            column = {"name": name, "label": _label(name), "style": _style(name, distinct)}
            columns.append(column | {"values": values[:1] if is_constant else values, "varies": not is_constant})
    if kind in _SHOWN:
        always, varying = _SHOWN[kind]
        shown = [one["name"] for one in columns if one["name"] in always or (one["name"] in varying and one["varies"])]
        names = always.index("case") + 1
        shown.sort(key=[*always[:names], *varying, *always[names:]].index)
    else:
        is_short = len(records) < 2
        shown = [one["name"] for one in columns if one["name"] not in _LONG and (one["varies"] or is_short)]
        shown = shown[:_MOST_SHOWN] or [one["name"] for one in columns[:1]]
    for one in columns:
        one["heading"] = _HEADINGS.get(one["name"], one["label"])
        one["place"] = shown.index(one["name"]) if one["name"] in shown else None
        if one["name"] in _TERMS:
            terms = _OWN_VERDICTS.get(kind, _TERMS[one["name"]])
            one["terms"] = [(str(term), tone_of(term), term.meaning) for term in terms]
    return columns


def _plain(value: Any) -> str | float | None:
    if value is None or value == "":
        return None
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, int | float) else str(value)


def _label(name: str) -> str:
    return str(name).removesuffix("_us").replace("gb_per_s", "GB/s").replace("gflop_per_s", "GFLOP/s").replace("_", " ")


def _style(name: str, values: set[Any]) -> str:
    if any(isinstance(value, str) for value in values):
        return "date" if name == "created" else "code" if name in _CODE else "text"
    if name.endswith("_us"):
        return "time"
    if name.endswith(("_bytes", "bytes_moved")):
        return "bytes"
    if name.endswith("share"):
        return "share"
    return "ratio" if "ratio" in name.split("_") or name.endswith("speedup") else "number"
