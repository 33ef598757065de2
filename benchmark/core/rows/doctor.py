"""Results of `doctor`."""

from benchmark.core.rows.common import Row, TypedResult
from benchmark.core.vocabulary import DoctorVerdict


class FindingRow(Row, kw_only=True):
    """A check of one device has that as its `device`."""

    check: str
    verdict: DoctorVerdict
    reason: str


class DoctorResult(TypedResult[FindingRow], kw_only=True):
    pass
