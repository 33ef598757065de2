"""Where the time of a model's step goes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmark.base.settings import SETTINGS
from benchmark.base.units import format_time, plural
from benchmark.base.vocabulary import Flag
from benchmark.results.document import Document, Listing, table
from benchmark.results.rows.common import KEY_SETTINGS
from benchmark.results.rows.profile import ModelResult, ModelSummary, model_key
from benchmark.results.views import common, profile

# Beyond these shares of the unprofiled time, the sum of the operators needs explaining.
_LOW, _HIGH = 0.85, 1.1
_NO_COMMAND = f"{Flag.FROM_PYTHON.meaning[0].upper()}{Flag.FROM_PYTHON.meaning[1:]}."


def document(result: ModelResult) -> Document:
    shown = Document("Operator times in a model")
    for summary in result.models:
        rows = [row for row in result.rows if model_key(row) == model_key(summary)]
        step = "a training step (forward and backward)" if summary.train else "inference"
        machine = common.machine(result.environment_of(summary))
        named = [name for name in KEY_SETTINGS if not (summary.train and name == "grad_mode")]  # training records
        shown.parts.append(f"{summary.model}, {step}; {machine}; {common.settings_text(summary, named)}")
        shown.parts.append(table(profile.columns_of(rows), [*rows, profile.total_of(rows)], "One step"))
        if shapes := summary.shapes:
            shown.parts.append(table(profile.columns_of(shapes), shapes, "The costliest shapes (--by shape has all)"))
        shown.parts.append(" ".join(_sentences(summary)))
        shown.parts.append(Listing([summary.command]) if summary.command else _NO_COMMAND)
    if any((row.places or 0) > 1 for row in result.rows):
        shown.parts.append("The module and line are the costliest of so many places; --by place has all.")
    return shown


def _sentences(summary: ModelSummary) -> Iterator[str]:
    low, high = map(format_time, summary.wall_range_us)
    ratio, on_device = summary.sum_over_wall, summary.clock == "device"
    yield (
        f"The {'kernels' if on_device else 'operators'} sum to {format_time(summary.sum_us)}, which is {ratio:.0%}"
        f" of the {format_time(summary.wall_us)} that a step takes without the profiler"
        f" ({low} to {high} over {plural(summary.steps, 'step')})."
    )
    if summary.launching_us is not None:
        yield (
            "The profiler misses this device's kernels, so the rows show only the host's time for launching them."
            f" A step is launched in {format_time(summary.launching_us)}, and the device works on for"
            f" {format_time(max(summary.wall_us - summary.launching_us, 0))}. For each operator's time on the device,"
            " pass --save-cases FILE, and then opperf run --cases FILE."
        )
    elif ratio < _LOW:
        yield "For the rest the device waits." if on_device else "The rest is spent between operators, as in Python."
    elif ratio > _HIGH:
        yield "The profiler adds to every call, so small operators look costlier than they are."
    if summary.copy_share is not None and summary.inner_copy_share is not None:
        yield (
            f"Copies and layout changes take {summary.copy_share:.1%} of the sum, and the copies that other"
            f" operators make inside a further {summary.inner_copy_share:.1%}."
        )
    if summary.varies:
        yield "The model calls other operators from step to step, so the rows are means."


def records(result: ModelResult) -> list[dict[str, Any]]:
    return [
        {"model": row.model}
        | {name: value for name, value in record.items() if name != "source"}
        | row.values("train", *SETTINGS)
        for row, record in zip(result.rows, profile.records(result), strict=True)
    ]
