"""The rows and the header of `list`."""

from typing import Any

from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.records import Sparse


class ListRow(Row, kw_only=True):
    """A case, an operator, a category, or a gap in the catalogue."""

    environment: Sparse[str] = None  # nothing is measured
    op: Sparse[str] = None
    category: Sparse[str] = None
    backward: Sparse[bool] = None  # whether the operator's backward pass is measured
    operators: Sparse[int] = None  # how many a category has
    cases: Sparse[int | list[str]] = None  # a category's count, or an operator's calls
    status: Sparse[str] = None  # the kind of gap
    reason: Sparse[str] = None


class ListResult(Result[ListRow], kw_only=True):
    """The result of `list`."""

    kind: str = "list"
    coverage: Sparse[dict[str, Any]] = None  # with --uncovered: torch's version, and counts of its operators
