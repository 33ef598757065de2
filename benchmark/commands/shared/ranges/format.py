"""Results of `range` and `minimize`."""

from typing import Any

from benchmark.base.vocabulary import Verdict
from benchmark.results.rows.common import Row, TypedResult
from benchmark.results.rows.records import Amount, Count, Interval, Ratio, Record, Signed, Sparse

Nodes = tuple[Count, Count]  # the first and the last


class NodeRow(Record):
    node: Count
    op: str
    inputs: str
    outputs: str
    module: str


class Inside(Record):
    """A range's figures inside the running model."""

    a_us: Amount | None = None
    b_us: Amount | None = None
    ratio: Ratio | None = None
    interval: Interval | None = None
    interval_covers: str | None = None


class RangeRow(Row, kw_only=True):
    range: Nodes
    ops: list[str] = []
    module: str = ""
    command: str = ""
    a_backend: str | None = None
    b_backend: str | None = None
    a_us: Amount | None = None
    b_us: Amount | None = None
    ratio: Ratio | None = None
    interval: Interval | None = None
    interval_covers: str | None = None
    verdict: Verdict | None = None
    reason: str | None = None
    a_compile_us: Amount | None = None
    b_compile_us: Amount | None = None
    flags: list[str] = []
    max_error: float | None = None
    confidence: Sparse[float] = None
    status: str | None = None
    # Of what `minimize` finds.
    copies: Sparse[list[Nodes]] = None
    allowance_us: Sparse[Signed] = None
    lost_us: Sparse[Signed] = None
    share: Sparse[Signed] = None
    confirmed: Sparse[bool] = None
    inside: Sparse[Inside] = None
    file: Sparse[str] = None
    where: Sparse[str] = None  # of a mismatch: the first module that is wrong by itself
    # Where `range` lists the nodes.
    node: Sparse[Count] = None
    op: Sparse[str] = None
    inputs: Sparse[str] = None
    outputs: Sparse[str] = None

    @property
    def gap_us(self) -> float:
        return (self.b_us or 0) - (self.a_us or 0)


class Block(Record, kw_only=True):
    """A part of `minimize`'s first survey, and its identical copies."""

    range: Nodes
    copies: Count
    spans: list[Nodes] = []
    ops: list[str] = []
    module: str = ""
    ratio: Ratio | None = None
    interval: Interval | None = None
    a_us: Signed
    b_us: Signed
    gap_us: Signed  # of all copies
    named_us: Sparse[Signed] = None  # the part of a loss that findings within it account for

    @property
    def unnamed_us(self) -> float:
        return max(self.gap_us - (self.named_us or 0), 0)


class RangeResult(TypedResult[RangeRow], kw_only=True):
    model: str
    variables: dict[str, Any]
    nodes: Count
    settings: Row
    threshold: Ratio = 0
    selected: list[NodeRow] | None = None  # None: the rows list the nodes


class MinimizeResult(RangeResult, kw_only=True):
    on: str
    backends: tuple[str, str]
    budget_s: Amount
    search_s: Amount
    lowerings: Count
    measured: Count
    stopped: str | None = None
    survey: list[Block] = []
    whole: RangeRow | None = None
    explained_us: Signed | None = None
    unexplained_us: Signed | None = None
    rejected: list[RangeRow] = []
    failed: list[RangeRow] = []
    mismatched: list[RangeRow] = []
