"""What `range` and `minimize` share: their options, the captured model, and the rows of its ranges."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmark.analysis.metrics import WALL
from benchmark.analysis.stats import tidy, tidy_interval
from benchmark.base import files
from benchmark.base.backend_names import backend_name
from benchmark.base.errors import UsageError
from benchmark.base.options import changed, names, option
from benchmark.base.publishing import public_path, public_text
from benchmark.base.vocabulary import Status, Verdict
from benchmark.commands.shared.options import CompileOptions, ModelOptions
from benchmark.commands.shared.ranges.format import NodeRow, RangeResult, RangeRow
from benchmark.commands.shared.ranges.trials import PLAN, RangeTrial, RangeTrials
from benchmark.models.graph_summary import GraphSummary, Span
from benchmark.models.range_cases import Origin
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.process.requests import ListNodes, SaveRange
from benchmark.results.rows.common import Row

# Imported once where workers are forked from, so that each new one is quick to start.
_IMPORTS = ("benchmark.models.worker.export_start",)


def read_backends(what: str, text: str | None) -> tuple[str, ...]:
    """Read --backend as two names. A lone name is compared with eager."""
    given = names(what, text or "")
    if len(given) > 2 or not all(given):
        raise UsageError("name the two backends to compare, such as --backend eager,inductor")
    return tuple(map(backend_name, ["eager", *given][-2:]))


class RangeOptions(CompileOptions, ModelOptions):
    """The options that `range` and `minimize` share."""

    heading = "what to measure"
    without = ("backend", "cache", "inputs", "grad_mode", "autocast")

    backend: tuple[str, ...] = option(
        (),
        "Compare these two backends, as in eager,inductor. One alone is compared with eager.",
        "A,B",
        read_backends,
        show=",".join,
        reproduces=True,
    )
    save: str | None = option(
        None, "Write each range to this folder as nodes-FIRST-LAST.pt2, with its inputs and weights.", "DIR"
    )
    timeout: float = changed(
        CompileOptions, "timeout", help="Give up on a range if one slice of consecutive calls takes this many seconds."
    )

    def __post_init__(self) -> None:
        if len(self.model_cases) > 1:
            raise UsageError("this command takes one value for each variable of --sweep")
        if len(self.requested_settings) > 1:
            raise UsageError(f"{self.name} takes one value for each setting, and two backends")
        if self.save is not None:
            for path in [*Path(self.save).glob("nodes-*.pt2"), Path(self.save, "nodes.pt2")]:
                files.check_writable(path, overwrite=self.force)

    @contextlib.contextmanager
    def capture(self, threshold: float) -> Iterator[CapturedModel]:
        """Start the workers and capture the model's graph. Both last until the context ends."""
        with tempfile.TemporaryDirectory(prefix="opperf-") as folder, Pool(self.user_objects(), self.warn) as pool:
            requested = [replace(self.requested_settings[0], backend=name) for name in self.backend or ["eager"]]
            sides = [pool.resolve_settings(self.launch, settings).settings for settings in requested]
            pool.retire_workers()
            pool.note_imports(self.launch, _IMPORTS)
            file = os.path.join(folder, "graph.pt2") if self.backend else None  # for the workers that follow
            variables = self.model_cases[0].fixed
            origin = Origin(self.model, variables, str(sides[0].device), sides[0].dtype, self.seed, file)
            yield CapturedModel(self, RangeTrials(pool, self.launch, sides, origin, self.plan(PLAN), threshold))


class CapturedModel:
    """A model's graph in a running worker, with the trials of its ranges and the result that is being built."""

    def __init__(self, command: RangeOptions, trials: RangeTrials) -> None:
        self.command, self.trials, self.case = command, trials, command.model_cases[0]
        try:
            self.graph = GraphSummary(trials.request(ListNodes(trials.origin)))
        except RequestFailed as refusal:
            reason = refusal.failure.reason
            raise UsageError(reason if refusal.failure.is_usage else f"cannot run {command.model}: {reason}") from None
        self._settings = {key: value for key, value in trials.sides[0].as_dict().items() if key != "backend"}
        self.result = RangeResult(
            model=self.case.short_name,
            variables=dict(self.case.fixed),
            nodes=len(self.graph.nodes),
            settings=Row(**self._settings).write_only(*self._settings),
        )
        self.environment = self.result.add_environment(trials.pool.environment(trials.launch, trials.sides[0]))

    def nodes(self, span: Span) -> list[NodeRow]:
        """Return a row for each node of a range."""
        within = enumerate(self.graph.within(span), span.first)
        return [NodeRow(number, node.op, node.inputs, node.outputs, node.module) for number, node in within]

    def row(self, trial: RangeTrial, span: Span | None = None) -> RangeRow:
        """Return a range's row, with its latest timing if it has had one.

        `span` is an identical range for which the trial stands.
        """
        span = span or trial.span
        words = [self.case.word, *self.case.flags, "--range", str(span)]
        row = RangeRow(
            case=self.case.short_name,
            range=span,
            ops=[node.op for node in self.graph.within(span)],
            module=self.graph.module(span),
            command=self.command.command_line(words, self._settings, "range"),
            **self._settings,
            environment=self.environment,
            a_backend=self.command.backend[0],
            b_backend=self.command.backend[1],
            a_compile_us=trial.compile_us[0],
            b_compile_us=trial.compile_us[1],
            flags=list(trial.flags),
            status=Status.OK,
        )
        row.max_error, problem = trial.difference or (None, None)
        if failure := trial.failure:
            row.verdict, row.status, row.reason = Verdict.FAILED, failure.status, public_text(failure.reason)
            return row
        if comparison := trial.comparison:
            row.verdict, row.reason = comparison.verdict, comparison.reason
            row.flags = list(dict.fromkeys([*row.flags, *comparison.flags]))
        comparison = comparison and comparison.by_metric(WALL)
        if comparison and comparison.ratio and comparison.evidence:
            row.ratio, row.interval = tidy(comparison.ratio), tidy_interval(comparison.interval)
            row.confidence, row.interval_covers = comparison.criteria.confidence, comparison.evidence.covers
            if a_us := trial.a_us:
                row.a_us, row.b_us = tidy(a_us), tidy(a_us * comparison.ratio)
        if problem:
            row.verdict, row.status, row.reason = Verdict.MISMATCH, Status.MISMATCH, problem
        return row

    def save(self, span: Span) -> str | None:
        """Write the range to the folder of --save, if there is one, and return the file's path."""
        if self.command.save is None:
            return None
        path = os.path.abspath(os.path.join(self.command.save, f"nodes-{span.first}-{span.last}.pt2"))
        try:
            self.trials.request(SaveRange(self.trials.origin, span, path))
        except RequestFailed as refusal:
            reason = public_text(refusal.failure.reason)
            self.result.notes.append(f"Nodes {span} could not be saved: {reason}")
            return None
        return public_path(path, keep=2)
