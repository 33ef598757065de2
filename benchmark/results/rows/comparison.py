"""The rows and the header of `ab` and `compare`."""

from typing import Any

from msgspec import field

from benchmark.analysis.metrics import AMOUNTS, METRICS, WALL
from benchmark.base.vocabulary import Flag, Verdict
from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.diagnosis import StepAccount
from benchmark.results.rows.records import Amount, IfSet, Interval, Ratio, Record, Sparse, with_fields


class ComparedSide(Row, kw_only=True):
    """The case, settings and environment of side A or side B."""

    resolved: Sparse[str] = None  # the case with its dtypes, values and gradients filled in


class OperatorChange(Record):
    """The time of all calls of one operator in a model's pass, on each side, at their best under the profiler.

    On an accelerator, `op` is a kernel.
    """

    op: str
    a_us: Amount
    b_us: Amount


class OtherTime(Record, kw_only=True):
    """A row's second comparison on an accelerator: by the elapsed or the kernels' time, whichever did not decide."""

    metric: str
    verdict: Verdict
    a_us: Amount | None = None
    b_us: Amount | None = None
    ratio: Ratio | None = None
    interval: Interval | None = None


@with_fields({key: Amount for key in AMOUNTS if key not in ("a_us", "b_us")})
class ComparisonRow(Row, kw_only=True):
    """B against A, for one pass of one case. A metric that is no time adds fields such as `a_bytes`."""

    case: str
    op: str | None = None
    direction: str = field(name="pass")
    metric: str
    verdict: Verdict
    a_us: Amount | None = None
    b_us: Amount | None = None
    ratio: Ratio | None = None  # B over A, so above 1 is slower
    interval: Interval | None = None
    confidence: float | None = None
    other_time: Sparse[OtherTime] = None
    max_error: float | None = None
    where: Sparse[str] = None  # of models that mismatch: the first module that is wrong by itself
    reason: str | None = None
    command: str | None = None
    flags: list[str] = []
    explanation: list[str] = []  # what differs underneath, such as the operators that are dispatched
    a: ComparedSide | None = None
    b: ComparedSide | None = None
    category: str | None = None
    count: Sparse[Amount] = None
    # Where the ratio depends on the state of glibc's heap: `ratio` holds while it reuses memory, and these otherwise.
    returned_ratio: Sparse[Ratio] = None
    returned_interval: Sparse[Interval] = None
    heap_verdicts: Sparse[tuple[str, str]] = None  # in each state, where they differ
    round_ratios: Sparse[list[float]] = None
    layout_ratios: Sparse[list[float]] = None  # one for each pair of interpreters, where the sides cannot share one
    interval_covers: Sparse[str] = None  # the samples that the interval rests on, in words
    statuses: Sparse[list[str]] = None  # of A and of B
    confirmed: Sparse[bool] = None  # False: ab's screening suspects a change, and the second stage has not judged it
    sweep: Sparse[dict[str, Any]] = None  # with `names`, where several rows may have a winner among them
    names: Sparse[tuple[str, str]] = None  # of the sides, as they were typed
    operators: Sparse[list[OperatorChange]] = None  # of a model, the most changed first
    rewrite: Sparse[str] = None  # the pass of `model --rewrite` whose operators the row is about
    model_share: Sparse[Interval] = None  # their share of the model's time, before and after

    @property
    def sides(self) -> list[ComparedSide]:
        """The sides that the row has. A case that is new or missing has only one."""
        return [side for side in (self.a, self.b) if side]

    @property
    def counts_in_means(self) -> bool:
        """True if the ratio goes into averages, which it does not if the sides were timed under other conditions."""
        return Flag.OTHER_CONDITIONS not in self.flags

    def shown_amount(self, side: str) -> str:
        """Return the amount of side "a" or "b" as text with its unit.

        B's time is shown as A's times the ratio, since that comes from like moments, which two medians need not.
        """
        metric = METRICS.get(self.metric, WALL)
        if side == "b" and self.ratio and self.a_us:
            return metric.show(self.a_us * self.ratio)
        return metric.show(self.value(f"{side}_{metric.unit}"))


class Winners(Record, kw_only=True):
    """The quickest of `ab`'s candidates in one pass, at one value of each swept variable."""

    direction: str = field(name="pass")
    sweep: dict[str, Any]
    case: str
    winners: list[str]  # the quickest, and then those that cannot be told from it
    ratio: Ratio  # the quickest one's time over the first call's


class ComparisonResult(Result[ComparisonRow], kw_only=True):
    """The result of `ab`, of `compare`, or of `model --rewrite`, whose kind is `ab`."""

    a: list[str] = []  # what sets each side apart, such as a setting or a file's name
    b: list[str] = []
    sources: Sparse[dict[str, dict[str, str]]] = None  # of two versions: the digest of each side's source files
    threshold: Ratio | None = None  # the least relative change that gets a verdict
    geometric_mean: Ratio | None = None  # of the ratios
    common_shift: Ratio | None = None  # the median ratio, if nearly all cases have moved its way
    differences: list[str] = []  # between the sides' settings and environments
    winners: IfSet[list[Winners]] = []
    account: Sparse[StepAccount] = None  # of two traces
    rewrites: Sparse[list[Any]] = None  # of `model --rewrite`: for each model, what each pass has changed

    @property
    def side_names(self) -> tuple[str, str]:
        """What to call the two sides."""
        return ("A", "B") if self.kind == "ab" else ("base", "new")
