"""Runs a search within its budget, confirms what it found inside the model, and accounts for the gap."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import StrEnum, auto

from benchmark.analysis.stats import tidy, tidy_interval
from benchmark.base.progress import tell
from benchmark.base.units import plural
from benchmark.commands.minimize.search import Gap, MismatchSearch, SlowRangeSearch, Suspect
from benchmark.commands.shared.ranges.captured import CapturedModel
from benchmark.commands.shared.ranges.format import Block, Inside, MinimizeResult, RangeRow
from benchmark.commands.shared.ranges.trials import RangeTrial
from benchmark.correctness.locating import ONLY_AS_A_WHOLE, locate_mismatch
from benchmark.measure.jobs import Job, OutOfTime, Side
from benchmark.measure.sampling import Conditions
from benchmark.measure.trust import WITHHELD
from benchmark.models.graph_summary import Span
from benchmark.models.range_cases import EMPTY

_ROUNDS = 6  # of each timing during the search
_CONFIRMING_ROUNDS = 3  # in each process
_CONFIRMING_PROCESSES = 4  # so that a finding does not rest on one process's luck
_CONFIRMING_SHARE = 0.2  # of the budget is kept for confirming, unless less will do
_LINE_SECONDS = 2.0  # between lines of progress
_HOPELESS = 8  # failures without one success, the empty range's among them
_OF_FINDINGS = ("share", "confirmed", "inside")  # in the JSON, be it as null
_OF_TIME_SEARCHES = ("survey", "whole", "explained_us", "unexplained_us", "rejected", "mismatched")  # likewise


class Stop(StrEnum):
    """Why a search ended early."""

    BUDGET = auto()
    INTERRUPT = auto()


class _Hopeless(Exception):
    """A backend runs nothing at all."""


class Minimizer:
    """Gives a search its measurements within the budget, and turns what it finds into a result."""

    def __init__(self, model: CapturedModel, threshold: float, start: float, budget: float, verbose: bool) -> None:
        self.model, self.trials = model, model.trials
        self.clock = model.trials.pool.clock
        self.threshold, self.start, self.budget, self.verbose = threshold, start, budget, verbose
        self.search = SlowRangeSearch(model.graph, self._measure, threshold)
        # A search only locates. What it finds is judged inside the running model, on the heap that it has there.
        self.trials.plan = replace(self.trials.plan, conditions=Conditions(returned_memory=False))
        self._told = 0.0
        self._stop = self.trials.deadline = start + budget  # no lowering starts that would end later
        self._seconds: dict[Span, float] = {}  # of each lowering

    def run(self, on: str) -> MinimizeResult:
        """Search for slow ranges or for a mismatch, as `on` says, and return the result."""
        a, b = self.trials.sides
        self.result = self.model.result = result = MinimizeResult(
            **self.model.result.values("model", "variables", "nodes", "settings", "environments", "notes"),
            on=on,
            threshold=self.threshold,
            backends=(a.backend, b.backend),
            budget_s=self.budget,
            search_s=0,
            lowerings=0,
            measured=0,
        )
        result.rows = self._slow_ranges() if on == "time" else self._first_mismatch()
        tried = [trial for span, trial in sorted(self.trials.items()) if span != EMPTY]
        result.measured = sum(trial.difference is not None for trial in tried)
        result.failed = self._smallest([trial for trial in tried if trial.failure])
        if on == "time":
            result.mismatched = self._smallest(
                [trial for trial in tried if trial.difference and trial.difference.problem]
            )
            result.always_write(*_OF_TIME_SEARCHES)
        else:
            result.lowerings = self.trials.lowerings
        result.confirming_lowerings = self.trials.lowerings - result.lowerings
        result.search_s = round(self.clock() - self.start, 1)
        for row in result.rows:
            row.file = self.model.save(Span(*row.range))
            row.always_write(*(_OF_FINDINGS if on == "time" else ["share"]))
        return result

    @contextlib.contextmanager
    def _until_stopped(self) -> Iterator[None]:
        """End the block without an error at the deadline, on Ctrl-C, or if a backend runs nothing at all."""
        try:
            yield
        except OutOfTime:
            self.result.stopped = self.result.stopped or Stop.BUDGET
        except _Hopeless:
            pass
        except KeyboardInterrupt:
            self.trials.pool.retire_workers()  # one may be in the middle of a request
            self.result.stopped, self.trials.deadline = Stop.INTERRUPT, 0

    def _smallest(self, trials: list[RangeTrial]) -> list[RangeRow]:
        """Return a short row for each of these trials whose range holds no other one's."""
        innermost = [
            trial for trial in trials if not any(trial.span.holds(other.span) for other in trials if other is not trial)
        ]
        keys = ("range", "ops", "module", "status", "reason", "command")
        return [RangeRow(**self.model.row(trial).values(*keys)).write_only(*keys) for trial in innermost]

    def _show_progress(self, doing: str, always: bool = False) -> None:
        """Print a line of progress, unless one has just been printed."""
        now = self.clock()
        if self.verbose and (always or now - self._told > _LINE_SECONDS):
            self._told = now
            best = "; ".join(str(suspect.span) for suspect in self.search.findings()[:4])
            done = f"{now - self.start:.0f} of {self.budget:g} s, {plural(self.trials.lowerings, 'compilation')}"
            tell(f"{done}: {doing}" + (f" (slow so far: {best})" if best else ""))

    def _lower(self, span: Span) -> RangeTrial:
        """Compile a range for both backends, once. Raise OutOfTime if that is not expected to end in time."""
        if span in self.trials and (self.trials[span].difference or self.trials[span].failure):
            return self.trials[span]
        if len(self.trials) >= _HOPELESS and all(trial.failure for trial in self.trials.values()):
            raise _Hopeless
        start = self.clock()
        # Lowering takes a fixed time and some for each node. The first ones also pay for starting the compiler.
        later = dict([*self._seconds.items()][2:])
        fixed_seconds = min(later.values(), default=0)
        seconds_per_node = sum(seconds - fixed_seconds for seconds in later.values()) / max(
            sum(lowered.size for lowered in later), 1
        )
        if start + fixed_seconds + seconds_per_node * span.size > self._stop:
            raise OutOfTime
        self._show_progress(
            "timing an empty graph, for the fixed cost of a call" if span == EMPTY else f"compiling nodes {span}"
        )
        trial = self.trials.lower(span)
        if trial.failure is None:
            self._seconds[span] = self.clock() - start
        elif span != EMPTY:
            self._show_progress(f"nodes {span} failed on {trial.failure.reason}")
        return trial

    # Time

    def _measure(self, spans: Sequence[Span]) -> list[Gap | None]:
        """Time the ranges together, beside the empty one, and return each one's gap. This is the search's `Measure`."""
        whole, wanted = self.model.graph.whole, [self._lower(EMPTY).span]
        for span in spans:
            try:
                wanted.append(self._lower(span).span)
            except OutOfTime:
                if span != whole or self.clock() > self._stop:  # the search can do without the whole
                    raise
                self.result.stopped = Stop.BUDGET
        if self.clock() > self._stop:
            raise OutOfTime
        trials = {trial.span: trial for trial in self.trials.time(wanted, _ROUNDS)}
        self._reserve_time_to_confirm()
        return [_gap(trials[span], trials[EMPTY]) if span in trials else None for span in spans]

    def _reserve_time_to_confirm(self) -> None:
        """Bring the search's end forward by the time that confirming its findings will take.

        Confirming runs the whole model for each call: of each finding, of the empty range and of the whole. Each
        further process lowers those again.
        """
        model_s = sum(block.gap.b_us * len(block.copies) for block in self.search.survey if block.gap) / 1e6
        spans = [EMPTY, self.model.graph.whole, *(suspect.span for suspect in self.search.findings())]
        calls = (len(spans) + 1) * 2 * (_CONFIRMING_ROUNDS + 1) * _CONFIRMING_PROCESSES
        needed = calls * max(1.5 * model_s, 0.02)
        needed += (_CONFIRMING_PROCESSES - 1) * sum(self._seconds.get(span, 0) for span in spans)
        self._stop = self.trials.deadline - min(needed, _CONFIRMING_SHARE * self.budget)

    def _slow_ranges(self) -> list[RangeRow]:
        """Search, confirm, and return the findings' rows, largest loss first.

        Record how much of the gap they explain.
        """
        with self._until_stopped():
            self.search.run()
        whole = self.trials.get(self.model.graph.whole)
        blocks = [self._block_of(suspect) for suspect in self.search.survey if suspect.gap]
        findings, self.result.lowerings = self.search.findings(), self.trials.lowerings
        rows = [self._row_of_finding(suspect) for suspect in findings]
        if findings and self.result.stopped != Stop.INTERRUPT:
            with self._until_stopped():
                self._confirm(findings, rows, whole)
        self.result.rejected = [row.always_write(*_OF_FINDINGS) for row in rows if row.confirmed is False]
        rows = sorted((row for row in rows if row.confirmed is not False), key=lambda row: -(row.lost_us or 0))
        for block in blocks:
            block.named_us = tidy(_named_in(block, rows))
        self.result.survey = blocks
        lost = sum(row.lost_us or 0 for row in rows)
        for row in rows:
            row.share = tidy((row.lost_us or 0) / lost)
        self.result.explained_us = tidy(lost)
        if whole and whole.failure is None and whole.comparison and whole.comparison.ratio and whole.a_us:
            row = self.model.row(whole)
            row.remove("ops")
            self.result.whole = row
            self.result.unexplained_us = tidy(row.gap_us - lost)
        return rows

    def _block_of(self, suspect: Suspect) -> Block:
        """Return the result's record of one surveyed block.

        Its figures are the survey's, though the range may have been timed again since.
        """
        gap = suspect.gap
        assert gap is not None
        row = self.model.row(self.trials[self.search.measured(suspect.span)], suspect.span)
        return Block(
            range=suspect.span,
            copies=len(suspect.copies),
            spans=list(suspect.copies),
            ops=row.ops,
            module=row.module,
            ratio=tidy(gap.b_us / gap.a_us) if gap.a_us else None,
            interval=tidy_interval(gap.interval),
            a_us=tidy(gap.a_us),
            b_us=tidy(gap.b_us),
            gap_us=tidy(gap.us * len(suspect.copies)),
        )

    def _row_of_finding(self, suspect: Suspect) -> RangeRow:
        """Return the row of a slow range, with its copies and the time that they lose together."""
        row = self.model.row(self.trials[self.search.measured(suspect.span)], suspect.span)
        row.copies = sorted(suspect.copies)
        row.allowance_us, row.lost_us = tidy(suspect.allowance), tidy(suspect.weight)
        return row

    def _confirm(self, findings: list[Suspect], rows: list[RangeRow], whole: RangeTrial | None) -> None:
        """Time the findings again inside the running model, and mark each row as confirmed or not.

        The samples are fresh, so that a range that was picked for its noise does not keep it.
        """
        self._show_progress(f"confirming {plural(len(findings), 'range')} inside the model", always=True)
        inside = [EMPTY, *(suspect.span for suspect in findings)]
        beside = [whole.span] if whole and whole.difference else []
        empty, *trials = self.trials.time([*inside, *beside], _CONFIRMING_ROUNDS, _CONFIRMING_PROCESSES, inside)
        for suspect, row, trial in zip(findings, rows, trials, strict=False):
            in_model, gap = self.model.row(trial), _gap(trial, empty)
            row.inside = Inside(**in_model.values(*Inside.field_names()))
            if gap is None:
                row.reason = f"inside the model it failed on {in_model.reason}" if trial.failure else WITHHELD
                continue
            retimed = Suspect(suspect.copies, gap, suspect.allowance)
            row.confirmed = retimed.loss > gap.margin and retimed.weight >= self.search.floor / 2
            row.lost_us = tidy(retimed.weight)

    # Outputs

    def _first_mismatch(self) -> list[RangeRow]:
        """Return a row for the first smallest range whose outputs differ, or no row if there is none."""

        def differs(span: Span) -> bool | None:
            trial = self._lower(span)
            return None if trial.failure or not trial.difference else trial.difference.problem is not None

        search = MismatchSearch(self.model.graph, differs)
        with self._until_stopped():
            self._lower(EMPTY)  # shows whether the backends run anything
            search.run()
        if search.smallest is None:
            return []
        row = self.model.row(self.trials[search.smallest])
        if self.result.stopped is None and self.result.backends[0] == "eager":
            with self._until_stopped():
                row.where = self._wrong_module()
        return [row]

    def _wrong_module(self) -> str | None:
        """Return the first module that is wrong by itself, as `verify` names it."""
        trials = self.trials
        self._show_progress("looking for the module that is wrong by itself", always=True)
        job = Job(tuple(Side(self.model.case, settings, trials.launch) for settings in trials.sides))
        where = locate_mismatch(trials.pool, job, trials.plan.until(trials.deadline), "forward")
        return None if where == ONLY_AS_A_WHOLE else where


def _named_in(block: Block, rows: Sequence[RangeRow]) -> float:
    """Return how many microseconds of the findings' loss lie in a block.

    A finding that lies across blocks is shared among them by its nodes.
    """
    lost_us = 0.0
    for row in rows:
        for first, last in row.copies or ():
            per_copy_us = (row.lost_us or 0) / len(row.copies or ())
            for start, end in block.spans:
                shared_nodes = max(min(last, end) - max(first, start) + 1, 0)
                lost_us += per_copy_us * shared_nodes / (last - first + 1)
    return lost_us


def _gap(trial: RangeTrial, empty: RangeTrial) -> Gap | None:
    """Return what B loses on a timed range, less what it loses on the empty one, or None if the range has no time."""
    a_us, ratio = trial.a_us, trial.comparison and trial.comparison.estimate
    if trial.failure is not None or not (a_us and ratio):
        return None
    low, high = ratio.interval() or (0.0, 2 * ratio.ratio)
    call = Gap(0, 0, 0, 0)
    if trial is not empty:
        call = _gap(empty, empty) or call
    margin = a_us * min(ratio.ratio - low, high - ratio.ratio) + call.margin
    return Gap(a_us, a_us * ratio.ratio, a_us * (ratio.ratio - 1) - call.us, margin, ratio.interval())
