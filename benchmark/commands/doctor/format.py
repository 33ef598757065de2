"""The rows and the header of `doctor`."""

from benchmark.base.vocabulary import DoctorVerdict
from benchmark.results.result import Result
from benchmark.results.rows.common import Row


class FindingRow(Row, kw_only=True):
    """The outcome of one check of the machine. A check of one device names that as its `device`."""

    check: str
    verdict: DoctorVerdict
    reason: str


class DoctorResult(Result[FindingRow], kw_only=True):
    """The result of `doctor`."""

    kind: str = "doctor"
