"""A result in each output format."""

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
    records = [{_inert(name): _inert(value) for name, value in record.items()} for record in records]
    columns = dict.fromkeys(name for record in records for name in record)
    writer = csv.DictWriter(table := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return table.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe keeps it text."""
    if not isinstance(value, str):
        return value
    value = value.replace("\r\n", "\n").replace("\r", "\n")
    return f"'{value}" if value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS) else value


def _check_times(result: RunResult, field: str, name: str) -> None:
    """Another tool's result may lack the one kind of time that a format has a place for."""
    passes = [timed for row in result.rows for timed in row.passes]
    if result.source and passes and all(timed.value(field) is None for timed in passes):
        raise UsageError(f"-f {name} holds {field}, which this result lacks; use -f csv or -f json")


def _opperf(result: RunResult) -> str:
    from benchmark.results.exports.opperf import by_operator

    _check_times(result, "op_us", "opperf")
    return json.dumps(by_operator(result), indent=4) + "\n"


def _html(result: Result) -> str:
    from benchmark.results.page import as_page

    byline = f"opperf {result.tool_version}"
    if result.created:
        byline += f" · {result.created[:10]}"
    return as_page(views.document(result), byline)


def _gbench(result: RunResult) -> str:
    from benchmark.results.exports.gbench import as_gbench

    _check_times(result, "wall_us", "gbench")
    return _indented(as_gbench(result))


def _bencher(result: RunResult) -> str:
    from benchmark.results.exports.bencher import as_bencher

    return _indented(as_bencher(result))


def _pytorch(result: RunResult) -> str:
    from benchmark.results.exports.pytorch import as_database_records

    return _indented(as_database_records(result))


def _indented(document: Any) -> str:
    return json.dumps(document, indent=2) + "\n"


FORMATS: dict[str, Callable[[Any], str]] = {
    "text": lambda result: text.as_text(views.document(result)),
    "md": lambda result: text.as_markdown(views.document(result)),
    "csv": lambda result: records_as_csv(views.records(result)),
    "json": lambda result: json_format.encode_for_publishing(json_format.to_document(result)),
    "html": _html,
    "gbench": _gbench,
    "bencher": _bencher,
    "pytorch": _pytorch,
    "opperf": _opperf,
}
ONLY_OF_RUNS = ("gbench", "bencher", "pytorch", "opperf")
_BY_EXTENSION = {"markdown": "md", "txt": "text", "htm": "html"}  # where that is not the format's own name


def format_of(kind: str, path: StrPath | None, named: str | None) -> str:
    """The format that is named, else the one of the file's extension."""
    name = (named or (Path(path).suffix[1:] if path else "text")).lower()
    if not named:
        name = _BY_EXTENSION.get(name, name)
    if name not in FORMATS and named:
        raise unknown("output format", named, FORMATS)
    if name not in FORMATS:
        raise UsageError(f"{path}: cannot tell the format; end the name in .json, .md, .csv, .html or .txt, or pass -f")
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
    files.write_text(path, render(result, name))
