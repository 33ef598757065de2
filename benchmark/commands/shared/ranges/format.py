"""The rows and the headers of `range` and `minimize`. A *range* is a run of consecutive nodes of a model's graph."""

from typing import Any

from benchmark.base.vocabulary import Verdict
from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.records import Amount, Count, IfSet, Interval, Ratio, Record, Signed, Sparse

Nodes = tuple[Count, Count]  # the first and the last


class NodeRow(Record):
    """One node of a model's graph."""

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
    """Backend B against backend A on one range. Where `range` only lists the graph, a row is one node."""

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
    copies: Sparse[list[Nodes]] = None  # all identical ranges of the model
    allowance_us: Sparse[Signed] = None
    lost_us: Sparse[Signed] = None  # by all copies
    share: Sparse[Signed] = None  # of all findings' loss
    confirmed: Sparse[bool] = None
    inside: Sparse[Inside] = None
    file: Sparse[str] = None  # that --save has written
    where: Sparse[str] = None  # of a mismatch: the first module that is wrong by itself
    # Where `range` lists the nodes.
    node: Sparse[Count] = None
    op: Sparse[str] = None
    inputs: Sparse[str] = None
    outputs: Sparse[str] = None

    @property
    def gap_us(self) -> float:
        """How much longer the range takes on B than on A."""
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
        """The part of the block's loss that no finding accounts for."""
        return max(self.gap_us - (self.named_us or 0), 0)


class RangeResult(Result[RangeRow], kw_only=True):
    """The result of `range`."""

    kind: str = "range"
    notes: list[str] = []
    model: str
    variables: dict[str, Any]
    nodes: Count
    settings: Row
    threshold: IfSet[Ratio] = 0
    selected: Sparse[list[NodeRow]] = None  # None: the rows list the nodes


class MinimizeResult(RangeResult, kw_only=True):
    """The result of `minimize`."""

    kind: str = "minimize"
    threshold: Ratio = 0
    on: str  # what was searched for: "time" or "mismatch"
    backends: tuple[str, str]
    budget_s: Amount
    search_s: Amount
    lowerings: Count  # while searching
    confirming_lowerings: Count = 0
    measured: Count  # ranges
    stopped: str | None = None  # why the search ended early
    failed: list[RangeRow] = []
    # Only of a search by time.
    survey: IfSet[list[Block]] = []
    whole: Sparse[RangeRow] = None
    explained_us: Sparse[Signed] = None
    unexplained_us: Sparse[Signed] = None
    rejected: IfSet[list[RangeRow]] = []
    mismatched: IfSet[list[RangeRow]] = []
