"""Renders a result in each output format. Each format of another tool has a module here, imported on first use."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmark.base import files
from benchmark.base.errors import UsageError, unknown
from benchmark.base.files import StrPath
from benchmark.base.garbage import without_collection
from benchmark.base.publishing import public_text
from benchmark.results import json_format, text, views
from benchmark.results.result import Result
from benchmark.results.rows.run import RunResult

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def records_as_csv(records: list[dict[str, Any]]) -> str:
    """Return flat records as CSV, with a column for every key that any of them has."""
    records = [{_escape_formula(name): _escape_formula(value) for name, value in record.items()} for record in records]
    columns = dict.fromkeys(name for record in records for name in record)
    table = io.StringIO()
    writer = csv.DictWriter(table, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return table.getvalue()


def _escape_formula(value: Any) -> Any:
    """Put an apostrophe before text that starts like a formula, so that a spreadsheet does not run it."""
    if not isinstance(value, str):
        return value
    value = value.replace("\r\n", "\n").replace("\r", "\n")
    return f"'{value}" if value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS) else value


def _require_time(result: RunResult, field: str, name: str) -> None:
    """Raise UsageError if another tool's result lacks `field`, the one kind of time that the format `name` holds."""
    passes = [timed for row in result.rows for timed in row.passes]
    if result.source and passes and all(timed.value(field) is None for timed in passes):
        raise UsageError(
            f"-f {name} has a place only for the time {field}, which this result lacks; use -f csv or -f json"
        )


def _render_opperf(result: RunResult) -> str:
    from benchmark.results.exports.opperf import by_operator

    _require_time(result, "op_us", "opperf")
    return json.dumps(by_operator(result), indent=4) + "\n"


def _render_html(result: Result) -> str:
    from benchmark.results.page import as_page

    byline = f"opperf {result.tool_version}"
    if result.created:
        byline += f" · {result.created[:10]}"
    return as_page(views.document(result), byline)


def _render_gbench(result: RunResult) -> str:
    from benchmark.results.exports.gbench import as_gbench

    _require_time(result, "wall_us", "gbench")
    return _indented_json(as_gbench(result))


def _render_bencher(result: RunResult) -> str:
    from benchmark.results.exports.bencher import as_bencher

    return _indented_json(as_bencher(result))


def _render_pytorch(result: RunResult) -> str:
    from benchmark.results.exports.pytorch import as_database_records

    return _indented_json(as_database_records(result))


def _indented_json(document: Any) -> str:
    return json.dumps(document, indent=2) + "\n"


FORMATS: dict[str, Callable[[Any], str]] = {
    "text": lambda result: text.as_text(views.document(result)),
    "md": lambda result: text.as_markdown(views.document(result)),
    "csv": lambda result: records_as_csv(views.records(result)),
    "json": lambda result: json_format.encode_for_publishing(json_format.to_document(result)),
    "html": _render_html,
    "gbench": _render_gbench,
    "bencher": _render_bencher,
    "pytorch": _render_pytorch,
    "opperf": _render_opperf,
}
ONLY_OF_RUNS = ("gbench", "bencher", "pytorch", "opperf")
_BY_EXTENSION = {"markdown": "md", "txt": "text", "htm": "html"}  # where that is not the format's own name


def format_of(kind: str, path: StrPath | None, named: str | None) -> str:
    """Return the format to use for a result of this kind: `named`, else that of the file's extension, else text."""
    if named:
        name = named.lower()
        if name not in FORMATS:
            raise unknown("output format", named, FORMATS)
    elif path:
        extension = Path(path).suffix[1:].lower()
        name = _BY_EXTENSION.get(extension, extension)
        if name not in FORMATS:
            fix = "end the name in .json, .md, .csv, .html or .txt, or pass -f"
            raise UsageError(f"{path}: cannot tell the format; {fix}")
    else:
        name = "text"
    if name in ONLY_OF_RUNS and kind != "run":
        raise UsageError(f"-f {name} is for results of run, not of {kind}")
    return name


@without_collection()
def render(result: Result, name: str) -> str:
    """Return the result in a format. Users' calls, labels and messages may name their home, which no file does."""
    if name != "json":
        result = _without_home(result)
    return FORMATS[name](result)


def render_for_screen(result: Result, name: str) -> str:
    """Return the result for standard output: as `render` does, but with text fitted to a terminal if it is one."""
    if name == "text":
        return text.as_text(views.document(_without_home(result)), text.screen_width())
    return render(result, name)


def _without_home(result: Result) -> Result:
    """Return the result with `~` for the user's home, before any table has cut or wrapped that path."""
    saved = json_format.encode(json_format.to_document(result))
    public = public_text(saved)
    return result if public == saved else json_format.from_document(json.loads(public))


def write(result: Result, path: StrPath, name: str) -> None:
    """Save the result as a file in the format `name`."""
    files.write_text(path, render(result, name))
