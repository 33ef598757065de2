"""The rows and the header of `verify`."""

from msgspec import field

from benchmark.base.vocabulary import CheckVerdict, Verdict
from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.comparison import OtherTime
from benchmark.results.rows.records import Amount, Count, Interval, Ratio, Record, Sparse


class LayerRecord(Record, kw_only=True):
    """How far one module's output lies from the reference's: by its own doing, and with the errors before it."""

    module: str
    kind: str
    own_error: float | None = None
    accumulated_error: float | None = None
    is_wrong: bool = False


class CheckRow(Row, kw_only=True):
    """The outcome of one check of one candidate. `case` is the reference."""

    candidate: str
    check: str
    verdict: CheckVerdict
    reason: str | None = None
    max_error: float | None = None
    command: str | None = None
    trials: Count = 0  # that the candidate answered
    refused: Count = 0  # the trials that it refused with an error
    asked: Sparse[bool] = None  # False: the user left this check out
    where: Sparse[str] = None  # the first module that is wrong by itself, with its operator and source line
    layers: Sparse[list[LayerRecord]] = None
    untried: Sparse[list[str]] = None  # of the check `coverage`: what a pass leaves open
    # Of the check `outputs`, on another device than the reference's.
    missing_kernels: Sparse[list[str]] = None
    cpu_fallbacks: Sparse[list[str]] = None
    # Of the check `speed`, which has a row for each pass.
    direction: str | None = field(name="pass", default=None)
    speed: Verdict | None = None
    a_us: Amount | None = None
    b_us: Amount | None = None
    ratio: Ratio | None = None
    interval: Interval | None = None
    metric: Sparse[str] = None  # with `other_time`: the one of an accelerator's two times that the ratio is of
    other_time: Sparse[OtherTime] = None
    flags: list[str] = []


class VerifyResult(Result[CheckRow], kw_only=True):
    """The result of `verify`."""

    kind: str = "verify"
    complete: bool = True
    passed: Sparse[bool] = None
    surveyed_device: Sparse[str] = None  # on which the catalogue was checked against another
