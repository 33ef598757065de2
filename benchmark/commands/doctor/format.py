"""Results of `doctor`."""

from benchmark.base.vocabulary import DoctorVerdict
from benchmark.results.rows.common import Row, TypedResult


class FindingRow(Row, kw_only=True):
    """A check of one device has that as its `device`."""

    check: str
    verdict: DoctorVerdict
    reason: str


class DoctorResult(TypedResult[FindingRow], kw_only=True):
    pass
