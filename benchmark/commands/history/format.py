"""The rows and the header of `history`."""

from benchmark.results.result import Result
from benchmark.results.rows.comparison import ComparisonRow
from benchmark.results.rows.records import Amount, Count, Ratio, Record, Sparse

ALL_CASES = "(all cases)"  # the `case` of a row that stands for them all


class ListedRun(Record):
    """One of the runs that the history is made of."""

    label: str
    created: str | None = None
    file: str | None = None


class StepRow(ComparisonRow, kw_only=True):
    """A step in the series of one pass, as a comparison: A is the level before the step, and B the one after it."""

    at: str  # the label of the first changed run
    before: str  # that of the last run before it
    run: Count  # the first changed run's place among all, from 0
    is_new: Sparse[bool] = None  # with --recent: the earlier runs alone did not show it
    points: Sparse[list[Amount | None]] = None  # by run; of all cases, their median over its level before the step
    levels: Sparse[list[tuple[Count, Count, Amount]]] = None  # the first and last run of each, and its value


class HistoryResult(Result[StepRow], kw_only=True):
    """The result of `history`."""

    kind: str = "history"
    notes: list[str] = []
    runs: list[ListedRun]
    series: Count  # how many were searched for steps
    threshold: Ratio
