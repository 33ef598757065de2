"""The command `range`: it lists a model's nodes, or times one range of them on two backends."""

from __future__ import annotations

from benchmark.base.options import option
from benchmark.base.vocabulary import Verdict
from benchmark.commands.shared.options import threshold_option
from benchmark.commands.shared.ranges.captured import CapturedModel, RangeOptions
from benchmark.commands.shared.ranges.format import RangeResult, RangeRow
from benchmark.models.graph_summary import Span, read_span

_ROUNDS = 3  # in each process
_PROCESSES = 5  # each compiles the range anew, so that the interval covers what varies between processes
_NODE_KEYS = ("node", "op", "inputs", "outputs", "module")
_UNMEASURED_KEYS = ("a_us", "b_us", "ratio", "interval")  # a listed node has them too, as null


class Range(RangeOptions):
    """Lists the nodes of a model's graph, or compares two backends on a range of them.

    opperf range hf:microsoft/resnet-50
    opperf range hf:microsoft/resnet-50 --range 140,171 --backend eager,inductor
    """

    range: Span | None = option(
        None,
        "Take the nodes with these numbers, both ends included (default: all nodes).",
        "FIRST,LAST",
        lambda _, text: read_span(text),
    )
    threshold: float = threshold_option(0.03)

    def execute(self) -> RangeResult:
        with self.capture(self.threshold) as model:
            model.graph.require(span := self.range or model.graph.whole)
            if self.backend:
                self._compare(model, span)
            else:
                self._list(model, span)
            return model.result

    def _list(self, model: CapturedModel, span: Span) -> None:
        """Add a row for each node of the range to the result, and save the range if --save is given."""
        for node in model.nodes(span):
            row = RangeRow(
                **node.values(*_NODE_KEYS), range=(node.node, node.node), ops=[node.op], environment=model.environment
            )
            model.result.rows.append(row.write_only(*_NODE_KEYS, "range", "ops", *_UNMEASURED_KEYS, "environment"))
        if file := model.save(span):
            model.result.notes.append(f"Saved as {file}.")

    def _compare(self, model: CapturedModel, span: Span) -> None:
        """Time the range on both backends, and make that the result's only row."""
        row = model.row(model.trials.time([span], _ROUNDS, _PROCESSES, with_kernels=True)[0])
        if row.verdict == Verdict.MISMATCH:  # a wrong answer is never a speed-up
            row.ratio = row.interval = None
        row.file = model.save(span)
        model.result.rows = [row]
        model.result.threshold = self.threshold
        model.result.selected = model.nodes(span)
        model.result.always_write("threshold")

    def has_failed(self, result: RangeResult) -> bool:
        return any(row.verdict in (Verdict.FAILED, Verdict.MISMATCH) for row in result.rows)
