"""Reads the results of opperf and of other benchmark tools, and recognises each format by its content.

Each format has a module with a function `read`. That returns None for what is not in its format, and raises UsageError
for what is but cannot be read. Another tool's result becomes one of `run`.
"""

from __future__ import annotations

import json
import re
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.results.readers import (
    gbench,
    gbench_console,
    gbench_csv,
    liger,
    nvbench,
    operator_benchmark,
    operator_benchmark_console,
    operator_benchmark_csv,
    opperf_json,
    opperf_markdown,
    own_csv,
    own_gbench,
    own_json,
    pytest_json,
    timer_tables,
    triton_perf_report,
    tritonbench,
)
from benchmark.results.result import Result

# Tried in this order, each on the decoded document or on the text.
_JSON_READERS = (own_json, own_gbench, pytest_json, nvbench, gbench, operator_benchmark, opperf_json)
_TEXT_READERS = (
    own_csv,
    opperf_markdown,
    operator_benchmark_csv,
    gbench_csv,
    liger,
    operator_benchmark_console,
    timer_tables,
    tritonbench,
    gbench_console,
    triton_perf_report,  # last, as its headings are the least distinctive
)
_JSON_START = re.compile(r'^[ \t]*(\[\s*)?\{\s*"', re.MULTILINE)
_TRACE = re.compile(r'"traceEvents"\s*:\s*\[|"ph"\s*:\s*"\w"')
_TRACE_SHOWS_WITHIN = 1 << 20  # characters; the metadata before the first event is shorter
_KNOWN = (
    "give opperf's JSON or a run's CSV, or results of operator_benchmark, torch.utils.benchmark.Compare, TritonBench"
    " (CSV), Triton's perf_report (CSV), Liger-Kernel (CSV), nvbench (JSON), Google Benchmark, pytest-benchmark (JSON)"
    " or OpPerf"
)


class NotAResult(UsageError):
    """No reader knows the text. It may be a profiler's dump, so `text` keeps it: a pipe would not give it again."""

    text = ""


def starts_like_a_trace(text: str) -> bool:
    """Return whether a profiler's trace begins near the start of the text."""
    return bool(_TRACE.search(text, 0, _TRACE_SHOWS_WITHIN))


def read_ours(text: str) -> Result:
    """Return the result in opperf's own JSON, and refuse every other format."""
    if not text.lstrip().startswith("{"):
        problem = "not JSON" if text.strip() else "empty"
        raise UsageError(f"it is {problem}; give a result saved with -o FILE.json")
    if (result := own_json.read(_decode_json(text)[0])) is None:
        raise UsageError("it is not a result saved by opperf")
    return result


def read_any(text: str) -> Result:
    """Return the result in a text of any known format, or raise NotAResult."""
    text = text.lstrip("\ufeff")
    if not text.strip():
        raise UsageError(f"it is empty; {_KNOWN}")
    if starts_like_a_trace(text):
        raise _not_a_result(text, "it is a profiler's trace, not a benchmark result; `opperf parse` reads it")
    result = None if _JSON_START.match(text.lstrip()) else _try_readers(_TEXT_READERS, text)
    if result is None and (start := _JSON_START.search(text)):  # a program's other output may surround it
        document, end = _decode_json(text, start.end() - len(start[0].lstrip()))
        if _JSON_START.search(text[end:]):
            raise UsageError("it holds several JSON documents; give each in a file of its own")
        result = _try_readers(_JSON_READERS, document)
    if result is None:
        raise _not_a_result(
            text, f"it is not a benchmark result that opperf reads; {_KNOWN}. Unpack a packed result first"
        )
    return result


def _not_a_result(text: str, message: str) -> NotAResult:
    """Return the error for a text that no reader knows, with the text attached."""
    error = NotAResult(message)
    error.text = text
    return error


def _try_readers(readers: tuple[Any, ...], content: Any) -> Result | None:
    """Return the result of the first reader that knows the content, or None."""
    for reader in readers:
        if (result := reader.read(content)) is not None:
            return result
    return None


def _decode_json(text: str, start: int | None = None) -> tuple[Any, int]:
    """Return the JSON document that is the whole text, or that begins at `start`, and the index where it ends."""
    try:
        return (json.loads(text), len(text)) if start is None else json.JSONDecoder().raw_decode(text, start)
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "it is cut short" if is_cut else f"{error.msg} at line {error.lineno}"
        raise UsageError(f"it is not valid JSON ({cause})") from None
    except (RecursionError, ValueError):
        raise UsageError("it is not valid JSON") from None
