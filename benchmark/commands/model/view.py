"""The view of `model`: where the time of a model's step goes, by operator and by shape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from benchmark.analysis.limits import LARGE_FAULT_SHARE
from benchmark.base.settings import SETTINGS
from benchmark.base.units import format_time, plural
from benchmark.commands.model.listing import parts_of
from benchmark.results.document import (
    Column,
    Document,
    Figure,
    Figures,
    Listing,
    Part,
    field_column,
    number_column,
    table,
)
from benchmark.results.rows.common import KEY_SETTINGS
from benchmark.results.rows.profile import ModelResult, ModelSummary, PhaseTotal, model_key
from benchmark.results.views import common, profile

# Outside these shares of the time without the profiler, the sum of the operators needs explaining.
_LOW_SHARE = 0.85
_HIGH_SHARE = 1.1


def document(result: ModelResult) -> Document:
    """Return the tables and charts of each model, under each of its settings."""
    if result.case_lists:
        parts = [part for cases in result.case_lists for part in parts_of(cases, result.saved_cases is not None)]
        return Document("The cases of a model", parts)
    return Document(
        "Operator times in a model", [part for summary in result.models for part in _parts(result, summary)]
    )


def _parts(result: ModelResult, summary: ModelSummary) -> Iterator[Part]:
    """Yield what is shown of one model under one set of settings."""
    rows = [row for row in result.rows if model_key(row) == model_key(summary)]
    step = "a training step (forward and backward)" if summary.train else "inference"
    # A training step records gradients, whatever the setting says.
    named = [name for name in KEY_SETTINGS if not (summary.train and name == "grad_mode")]
    if summary.timed_steps:
        step = "a whole training step"
        named = [name for name in named if name != "dtype" or summary.value(name) != "float32"]  # it has its own
    machine = common.machine(result.environment_of(summary))
    yield common.joined([f"{summary.model}, {step}", machine, common.settings_text(summary, named)], "; ")
    yield Figures(
        [
            Figure(format_time(summary.wall_us), "a step, without the profiler"),
            Figure(format_time(summary.sum_us), f"the sum of its {_summed(summary)}"),
            *_token_figures(summary),
        ]
    )
    yield table(_phase_columns(), summary.phases, "The parts of a step", totals=_sum_of(summary.phases))
    yield from profile.charts_of(rows)
    yield table(profile.columns_of(rows), rows, "One step", totals=[profile.total_of(rows)])
    yield table(profile.columns_of(summary.shapes), summary.shapes, "The costliest shapes (--by shape shows all)")
    yield " ".join(_sentences(summary))
    if summary.command:
        yield Listing([summary.command])
    else:
        yield "The model was given as a Python object, so no command reproduces it."


def _token_figures(summary: ModelSummary) -> Iterator[Figure]:
    """Yield the time to the first token and the time per token, for a step that generates text."""
    if summary.first_token_us is not None:
        yield Figure(format_time(summary.first_token_us), "to the first token")
    if summary.per_token_us is not None:
        yield Figure(format_time(summary.per_token_us), "for each further token")


def _phase_columns() -> list[Column[PhaseTotal]]:
    """Return the columns of the table of a step's parts."""
    meaning = (
        "the time of a part of the step as the profiler saw it, which is what the operators' rows add up to. For the"
        " time beside it, the parts are fitted to an unprofiled step, mostly by taking off the profiler's overhead."
        " On a CPU, the optimizer's time also holds the Python of its step()"
    )
    return [
        field_column("name", "part"),
        number_column("time", lambda part: part.wall_us, format_time),
        number_column("%", lambda part: part.share, lambda share: f"{100 * share:.1f}"),
        number_column("profiled", lambda part: part.profiled_us, format_time, meaning=meaning),
    ]


def _sum_of(parts: Sequence[PhaseTotal]) -> list[PhaseTotal]:
    """Return the last row of the table of a step's parts, if it has any."""
    if not parts:
        return []
    return [PhaseTotal(name="step", wall_us=sum(part.wall_us for part in parts), share=1.0)]


def _summed(summary: ModelSummary) -> str:
    """Name what a summary's `sum_us` is the sum of."""
    return "kernels" if summary.clock == "device" else "operators"


def _sentences(summary: ModelSummary) -> Iterator[str]:
    """Yield how the operators' sum compares with a step's real time, and why they differ."""
    low, high = map(format_time, summary.wall_range_us)
    share = summary.sum_over_wall
    yield (
        f"Without the profiler, a step takes {format_time(summary.wall_us)}"
        f" ({low} to {high} over {plural(summary.timed_steps or summary.steps, 'step')})."
        f" The {_summed(summary)} sum to {format_time(summary.sum_us)}, which is {share:.0%} of that."
    )
    if summary.first_token_us is not None:
        yield f"The first token takes {format_time(summary.first_token_us)}."
    if summary.per_token_us and summary.new_tokens:
        yield (
            f"Each of the {summary.new_tokens - 1:g} after it takes {format_time(summary.per_token_us)}, which is"
            f" {1e6 / summary.per_token_us:,.1f} tokens a second for each sequence."
        )
    if summary.unusual_steps:
        yield (
            f"Another {plural(summary.unusual_steps, 'step')} began an epoch or worked far longer than usual, as in an"
            " evaluation, and did not count toward these times."
            + (f" The mean of all timed steps is {format_time(summary.loop_us)}." if summary.loop_us else "")
        )
    if (fault_share := (summary.page_fault_us or 0) / summary.wall_us) >= LARGE_FAULT_SHARE:
        yield (
            f"Page faults take about {fault_share:.0%} of the step, inside the operators that write to fresh memory,"
            " whatever their bound says; opperf advise tries other allocators."
        )
    if summary.launching_us is not None:
        yield (
            "The profiler misses this device's kernels, so the rows show only the host's time for launching them."
            f" A step is launched in {format_time(summary.launching_us)}, and the device works on for"
            f" {format_time(max(summary.wall_us - summary.launching_us, 0))}. For each operator's time on the device,"
            " pass --save-cases FILE, and then run opperf run --cases FILE."
        )
    elif share < _LOW_SHARE and summary.clock == "device":
        yield "For the rest of the step, the device is idle."
    elif share < _LOW_SHARE:
        yield "The rest is spent between operators, as in Python code or loading data."
    elif share > _HIGH_SHARE and summary.varies and summary.timed_steps:
        yield (
            "The profiler adds time to every call. Its steps also came after the timed ones, and may have done more"
            " work, so go by the rows' shares and not by their times."
        )
    elif share > _HIGH_SHARE:
        yield "The profiler adds time to every call, so small operators look costlier than they are."
    if summary.copy_share is not None and summary.inner_copy_share is not None:
        yield (
            f"Copies and layout changes take {summary.copy_share:.1%} of the sum. Copies that are made inside other"
            f" operators take a further {summary.inner_copy_share:.1%}."
        )
    if summary.varies:
        yield "The model does not call the same operators in every step, so the rows are means over the steps."


def records(result: ModelResult) -> list[dict[str, Any]]:
    """Return a flat row for each operator: a profile's columns, with the model and its settings."""
    if result.case_lists:
        return [
            {"model": cases.model, "case": case.case, "count": case.count, "input_bytes": case.input_bytes}
            | cases.values("train", *SETTINGS)
            for cases in result.case_lists
            for case in cases.cases
        ]
    return [
        {"model": row.model}
        | {name: value for name, value in record.items() if name != "source"}
        | row.values("train", *SETTINGS)
        for row, record in zip(result.rows, profile.records(result), strict=True)
    ]
