"""Reads files of calls, in two formats. Ours has one call a line, with an optional count before or after it:

    17 aten.gelu.default(T([1, 141, 2048], bf16))  # page faults: 3

PyTorch's operator input logs have the arguments of each call below the name of its operator:

    Operator: aten.sum.dim_IntList
    cnt: 2, ((T([8, 4], f16), [0], True), {})
"""

from __future__ import annotations

import ast
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from benchmark.base.errors import UsageError, one_line
from benchmark.base.files import StrPath, read_text
from benchmark.calls.cases import MAX_CASES
from benchmark.calls.parser import Lets, parse_call
from benchmark.calls.reader import MAX_LENGTH
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call, has_only_functions, rebuild, tensors_of

ORDER = "# order: "  # starts a comment that goes on with the numbers of calls, in the order of a step
_PAGE_FAULTS = re.compile(r"#.*\bpage faults: (\d{1,7})\b")
_COUNT_FIRST = re.compile(r"(\d{1,18})\s*[x×,:]?\s+(?=[^\W\d]|[(\[])")
_COUNT_LAST = re.compile(r"(?<=\))[\s,]*+[x×]?\s*+(\d{1,18})$")
_STAR_AND_NUMBER = re.compile(r"^(\d{1,18})\s*\*\s+|(?<=\))\s*+\*\s*+(\d{1,18})$")
_COMMENT = re.compile(r"""('[^']*'|"[^"]*")|#.*""")
_LOG_OPERATOR = re.compile(r"Operator:\s*([\w.]+)")
_LOG_CALL = re.compile(r"cnt:\s*(\d{1,18}),\s*(.*)")
_ACCELERATOR = re.compile(r"cuda(:\d+)?")
# Overloads in the published logs that torch has since renamed.
_RENAMED = {"aten.sum.SymInt": "aten.sum.dim_IntList"}
# The positions of the weight, and of the statistics that the forward pass saved.
_SAVED_STATISTICS: dict[str, tuple[int, tuple[int, ...]]] = {
    "aten.native_batch_norm_backward.default": (2, (5, 6)),
    "aten.native_layer_norm_backward.default": (5, (3, 4)),
}


class CaseFile(list[tuple[Call, int]]):
    """The distinct calls of a file with their counts, and what else the file says about the model that makes them."""

    has_counts = False  # it says how often a model makes its calls, and is no mere list of them
    order: Sequence[Call] = ()  # in which the model makes them, if the file says so
    page_faults: Mapping[Call, int] = {}  # that each call took in the model, where it says so


def read_cases(path: StrPath, device: str = "cpu", lets: Lets = ()) -> CaseFile:
    """Return each distinct call of the file with its count, in the file's order.

    A log's calls are fitted to `device`, the run's.
    """
    counts: dict[Call, int] = {}
    operator = None
    has_counts = False
    page_faults: dict[Call, int] = {}
    by_number: dict[str, Call] = {}
    numbers_in_order: list[str] = []
    for number, raw in enumerate(read_text(path).split("\n"), 1):
        if raw.startswith(ORDER):
            numbers_in_order += raw.removeprefix(ORDER).split()
        line = _COMMENT.sub(lambda match: match[1] or "", raw).strip()
        if not line or line.startswith(("```", "~~~")):
            continue
        try:
            if match := _LOG_OPERATOR.fullmatch(line):
                operator = match[1]
                continue
            call, count = _read_line(line, operator, device, lets)
            if count == 0:
                raise UsageError("a count must be at least 1")
        except UsageError as error:
            raise UsageError(f"{path}:{number}: {error}") from None
        counts[call] = counts.get(call, 0) + (count or 1)
        if count is not None:
            has_counts = True
        if match := _PAGE_FAULTS.search(raw):
            page_faults[call] = int(match[1])
        by_number[str(len(by_number) + 1)] = call
        if len(counts) > MAX_CASES:
            raise UsageError(f"{path} holds more than the limit of {MAX_CASES:,} cases; split it")
    if not counts:
        raise UsageError(f"{path}: it holds no calls")
    case_file = CaseFile(counts.items())
    case_file.has_counts = has_counts
    case_file.page_faults = page_faults
    order = [by_number[number] for number in numbers_in_order if number in by_number]
    if Counter(order) == counts:  # else the file has been edited since
        case_file.order = order
    return case_file


def _read_line(line: str, operator: str | None, device: str, lets: Lets) -> tuple[Call, int | None]:
    """Return the call on a line of either format, and its count if it has one. `operator` is the log's latest."""
    if match := _LOG_CALL.fullmatch(line):
        return _read_logged_call(operator, match[2], device), int(match[1])
    return _read_own_line(line, lets)


def _read_own_line(line: str, lets: Lets) -> tuple[Call, int | None]:
    """Return the call on one of opperf's own lines, and its count if it has one."""
    if match := _COUNT_FIRST.match(line) or _COUNT_LAST.search(line):
        return parse_call(line[: match.start()] + line[match.end() :], lets=lets), int(match[1])
    _refuse_star_as_count(line, lets)
    return parse_call(line, lets=lets), None


def _refuse_star_as_count(line: str, lets: Lets) -> None:
    """Refuse `2 * relu(T([4]))`, which release 0.1 read as a count. To multiply would silently time something else."""
    if not (match := _STAR_AND_NUMBER.search(line)):
        return
    try:
        call = parse_call(line[: match.start()] + line[match.end() :], lets=lets)
    except UsageError:
        return
    if has_only_functions(call):
        as_count = one_line(f"{match[1] or match[2]} {call}", 80)
        raise UsageError(
            f"a * does not mark a count; write {as_count} for a count, or ({one_line(line, 80)}) to multiply"
        )


def _read_logged_call(operator: str | None, text: str, device: str) -> Call:
    """Return the call that a log writes as `((argument, ...), {'keyword': value})`, moved to `device`."""
    if operator is None:
        raise UsageError("a `cnt:` line needs an `Operator:` line above it")
    name = _RENAMED.get(operator) or re.sub(r"\.SymInt$", ".default", operator)

    def on_run_device(node: Any) -> Any:
        if isinstance(node, T) and _ACCELERATOR.fullmatch(node.device or ""):
            return node._with(device=None)
        return device if isinstance(node, str) and _ACCELERATOR.fullmatch(node) else node

    call = parse_call(f"{name}({', '.join(_logged_arguments(text))})")
    if tensors_of(call) and _ACCELERATOR.fullmatch(str(call.kwargs.get("device"))):
        # The result goes where the inputs are, so the case keeps one name on every device.
        call = Call(call.op, call.args, {key: value for key, value in call.kwargs.items() if key != "device"})
    call = rebuild(call, on_run_device)
    return _with_cpu_statistics(call) if device == "cpu" else call


def _with_cpu_statistics(call: Call) -> Call:
    """Give the saved statistics in a norm's backward call the dtype of its weight.

    A GPU saves them in float32. The CPU saves them in the weight's dtype, and takes no other.
    """
    weight, statistics = _SAVED_STATISTICS.get(call.op, (0, ()))
    args = list(call.args)
    if not statistics or len(args) <= max(weight, *statistics) or not isinstance(args[weight], T):
        return call
    for place in statistics:
        if isinstance(args[place], T):
            args[place] = args[place]._with(dtype=args[weight].dtype)
    return Call(call.op, tuple(args), call.kwargs)


def _logged_arguments(text: str) -> list[str]:
    """Return the text of each argument of a logged call, with keywords as `name=value`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text[:MAX_LENGTH], mode="eval").body
        match tree:
            case ast.Tuple(elts=[ast.Tuple(elts=args) | ast.List(elts=args), ast.Dict(keys=keys, values=values)]):
                names = [key.value if isinstance(key, ast.Constant) else None for key in keys]
                if all(isinstance(name, str) and name.isidentifier() for name in names):
                    keywords = (f"{name!s}={ast.unparse(value)}" for name, value in zip(names, values, strict=True))
                    return [*map(ast.unparse, args), *keywords]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise UsageError("cannot read the logged call; expected cnt: COUNT, ((ARGUMENTS), {KEYWORDS})")
