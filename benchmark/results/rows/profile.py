"""The rows and the headers of `parse` and `model`, which sum up a profile by operator."""

from typing import Any

from msgspec import UNSET, UnsetType

from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.diagnosis import DeviceTimeline, KernelTotal, Limits, Rates, StepTimes
from benchmark.results.rows.records import Amount, Count, IfSet, Interval, Record, Signed, Sparse


class Totals(Rates, kw_only=True):
    """The calls and times of one operator in one pass, summed over a profile."""

    calls: Amount | None = None
    cpu_us: Amount | None = None
    mean_cpu_us: Signed | None = None
    device_us: Amount | None = None
    mean_device_us: Signed | None = None
    # Where a trace repeats calls: the ranges that should hold another trace's means.
    mean_cpu_interval_us: Sparse[Interval] = None
    mean_device_interval_us: Sparse[Interval] = None
    # Only from a text table.
    inclusive_cpu_us: Signed | UnsetType | None = UNSET
    inclusive_device_us: Signed | UnsetType | None = UNSET


class ProfileRow(Row, kw_only=True):
    """One operator's part of a profile, or that of one of its shapes, kernels or places."""

    op: str
    shape: str | None = None
    kernel: str | None = None
    phase: str | None = None  # "optimizer", "prefill" or "decode"
    place: Sparse[str] = None  # with `model --by place`
    input_dtype: Sparse[str] = None
    module: Sparse[str] = None  # with `line`, the costliest of `places`
    line: Sparse[str] = None
    places: Sparse[Count] = None
    forward: Totals | None = None
    backward: Totals | None = None
    cpu_share: Signed | None = None
    device_share: Signed | None = None
    model: str | None = None
    train: bool | None = None

    def in_pass(self, direction: str) -> Totals:
        """Return the totals of the pass "forward" or "backward", which are empty if the row has none."""
        return getattr(self, direction) or Totals()


class PhaseTotal(Record, kw_only=True):
    """One part of a model's step. The parts add up to the step's time without the profiler."""

    name: str  # "forward", "backward", a row's phase, "outside operators" or "loading data"
    wall_us: Amount
    share: Amount
    profiled_us: Amount | None = None  # as the profiler saw it, with its overhead


class ModelSummary(Row, kw_only=True):
    """The figures for one whole step of a model, beside the rows of its operators."""

    model: str
    train: bool
    clock: str  # "cpu" or "device": the time that `sum_us` adds up
    steps: Count
    wall_us: Signed  # of a step without the profiler
    wall_range_us: tuple[Signed, Signed]
    sum_us: Signed  # of its operators, under the profiler
    sum_over_wall: Signed
    copy_share: Signed | None = None  # of the operators that only move or view data
    inner_copy_share: Signed | None = None  # of the copies that other operators make inside
    varies: bool = False  # the model calls other operators from step to step
    launching_us: Sparse[Amount] = None  # of a step, on an accelerator whose kernels the profiler misses
    page_fault_us: Sparse[Amount] = None  # about how much of `wall_us` page faults take, on a CPU
    phases: IfSet[list[PhaseTotal]] = []
    # Only for a step that calls transformers' `generate`. Without the profiler, and the mean of those calls.
    first_token_us: Sparse[Amount] = None
    per_token_us: Sparse[Amount] = None  # of each later token, for the whole batch
    new_tokens: Sparse[Amount] = None  # of each sequence
    # Only for a whole training step, of a script or a function.
    timed_steps: Sparse[Count] = None  # behind `wall_us`
    unusual_steps: Sparse[Count] = None  # left out of it, since they held an evaluation or the like
    loop_us: Sparse[Amount] = None  # the mean of all steps, with those
    command: str | None = None
    shapes: list[ProfileRow] = []  # the costliest rows by input shapes


class ListedCase(Record, kw_only=True):
    """One distinct call of a model that was not run."""

    case: str
    count: Count
    input_bytes: Count


class CaseList(Row, kw_only=True):
    """The cases of one model, from `--no-weights`."""

    model: str
    train: bool
    weight_bytes: Count
    assumed: list[str] = []  # about the values that depend on the weights
    cases: list[ListedCase] = []
    command: str | None = None


def model_key(row: ProfileRow | ModelSummary) -> tuple[Any, ...]:
    """Return the key that a summary shares with its rows: the model, the mode, the environment and the settings."""
    return row.model, row.train, row.environment, *row.key


class SavedCaseCounts(Record, kw_only=True):
    """What `--save-cases` has written."""

    cases: Count
    calls: Count  # that the cases stand for
    assumed: Count  # the calls of which an argument had to be assumed
    left_out: Count  # the calls that could not be written


class ClockTotals(Record, kw_only=True):
    """The time of a whole profile by each clock."""

    cpu_us: Signed | None = None
    device_us: Signed | None = None


class ProfileResult(Result[ProfileRow], kw_only=True):
    """What the results of `parse` and `model` share."""

    by: str | None = None  # the field that splits an operator into several rows
    saved_cases: Sparse[SavedCaseCounts] = None


class ParseResult(ProfileResult, kw_only=True):
    """The result of `parse`."""

    kind: str = "parse"
    notes: list[str] = []
    warnings: list[str] = []
    source: str | None = None  # the dump's file name
    totals: ClockTotals | None = None
    # The rest come from a trace, and all but `steps` only from one in which a device ran kernels.
    findings: IfSet[list[str]] = []  # sentences on what limits the step
    steps: Sparse[StepTimes] = None
    timeline: IfSet[list[DeviceTimeline]] = []
    limits: Sparse[Limits] = None
    kernels: IfSet[list[KernelTotal]] = []


class ModelResult(ProfileResult, kw_only=True):
    """The result of `model`."""

    kind: str = "model"
    models: list[ModelSummary]
    case_lists: IfSet[list[CaseList]] = []  # with `--no-weights`, in place of rows and models
