"""Results of `list`."""

from typing import Any

from benchmark.results.rows.common import Row, TypedResult


class ListRow(Row, kw_only=True):
    """A case, an operator, a category, or a gap in the catalogue."""

    op: str | None = None
    category: str | None = None
    backward: bool | None = None
    operators: int | None = None
    cases: int | list[str] | None = None
    status: str | None = None
    reason: str | None = None


class ListResult(TypedResult[ListRow], kw_only=True):
    coverage: dict[str, Any] | None = None
