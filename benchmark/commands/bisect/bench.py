"""Measures one revision against another, and keeps each answer on disk for a search that is interrupted."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmark.base import files
from benchmark.base.errors import UsageError
from benchmark.base.publishing import environment_id
from benchmark.base.settings import Launch, Settings
from benchmark.base.vocabulary import Verdict
from benchmark.calls.cases import Case
from benchmark.commands.bisect.revisions import Revisions
from benchmark.commands.bisect.search import GOALS, RevisionPair
from benchmark.commands.shared.checkouts import Unbuilt
from benchmark.commands.shared.comparison_rows import row_of
from benchmark.comparison.stages import Stages
from benchmark.measure.jobs import Check, Job, Side
from benchmark.process.messages import Sources
from benchmark.results.rows.comparison import ComparisonRow
from benchmark.results.rows.records import as_json, from_json
from benchmark.results.views.comparison import importance


@dataclass
class RevisionBench:
    """Holds a revision on each of two sides, and compares them."""

    stages: Stages
    revisions: Revisions
    workspace: Path  # for the checkouts and the saved answers
    settings: Settings
    find_cases: Callable[[Launch, Settings], Sequence[Case]]
    checks_outputs: bool
    announce: Callable[[str], None]  # is called with each revision before it is made ready
    environments: dict[str | None, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._journal = self.workspace / "trials.json"
        saved = json.loads(self._journal.read_text()) if self._journal.exists() else {}
        self._answers = saved.get("answers", {})
        self.environments = saved.get("environments", {})
        self._launches: dict[str, tuple[str, Launch]] = {}  # the revision that each side holds
        self._cases: Sequence[Case] = ()
        self._chosen: ComparisonRow | None = None

    @property
    def done(self) -> int:
        """How many pairs have been measured, also before an interruption."""
        return len(self._answers)

    def keep_to(self, ends: ComparisonRow) -> None:
        """From here on, measure only the case and pass of this row, and compare outputs only if it is a mismatch."""
        self._chosen = ends
        self.checks_outputs = ends.verdict == Verdict.MISMATCH

    def measure(self, pair: RevisionPair) -> ComparisonRow | str:
        """Return a pair's gravest comparison, or why it has none. An answer that was saved is not measured again."""
        if (key := repr(tuple(pair))) not in self._answers:
            self._answers[key] = as_json(self._measure(pair))
            files.write_text(self._journal, json.dumps({"answers": self._answers, "environments": self.environments}))
        answer = self._answers[key]
        return answer if isinstance(answer, str) else from_json(answer, ComparisonRow)

    def _measure(self, pair: RevisionPair) -> ComparisonRow | str:
        """Make both revisions ready, and compare them on fresh data."""
        if not self._cases:  # the good end says what the cases are, and which files are its own
            self._cases = self.find_cases(self._prepare_good_end(), self.settings)
        try:
            a, b = self._prepare(pair.a, "a"), self._prepare(pair.b, "b")
        except Unbuilt as error:
            return str(error)
        jobs = self._jobs(a, b)
        stages = self._fresh_stages()
        if pair.rounds is None:
            stages.run(jobs)
        else:
            stages.plan = stages.plan.with_rounds(count=pair.rounds)
            stages.screen(jobs)
        comparisons = [comparison for of_job in stages.comparisons.values() for comparison in of_job]
        for comparison in comparisons:
            for side in (comparison.a, comparison.b):
                self.environments[environment_id(side.environment)] = side.environment
        if self.revisions.has_own_pythons:  # an unlucky layout in memory must not meet the next pair too
            stages.pool.retire_interpreters()
        rows = sorted(map(row_of, comparisons), key=importance)
        telling = [row for row in rows if row.verdict in GOALS or (row.verdict == Verdict.UNSURE and row.ratio)]
        return next(iter(telling + rows), "it has nothing to measure")

    def _jobs(self, a: Launch, b: Launch) -> list[Job]:
        """Return a job for each case that is still of interest, with one revision on each side."""
        check = Check.FIRST_SIDE if self.checks_outputs else None
        return [
            Job((Side(case, self.settings, a), Side(case, self.settings, b)), check, apart=bool(a.tests))
            for case in self._cases
            if self._chosen is None or case.text == self._chosen.case
        ]

    def _fresh_stages(self) -> Stages:
        """Return the stages for one more pair, which takes its samples in another order than any before it."""
        stages = replace(self.stages, plan=replace(self.stages.plan, guards=False, stage=self.done * 2))
        if self._chosen is not None:
            stages.plan = replace(stages.plan, passes=(self._chosen.direction,))
            if self._chosen.other_time:  # ratios are compared with that of the ends, so they must be of the same time
                stages.metric = self._chosen.metric
        return stages

    def _prepare_good_end(self) -> Launch:
        try:
            return self._prepare(self.revisions.good, "a")
        except Unbuilt as error:
            raise UsageError(f"the good end cannot be measured: {error}") from None

    def _prepare(self, revision: str, side: str) -> Launch:
        """Build and load a revision on one side, unless it is there already. Raise Unbuilt if that fails."""
        held = self._launches.get(side)
        if held and held[0] == revision:
            return held[1]
        self._launches.pop(side, None)
        pool = self.stages.pool
        pool.retire_workers()
        self.announce(revision)
        launch = self.revisions.launch(revision, side, self.workspace)
        try:
            self.settings = pool.resolve_settings(launch, self.settings).settings
        except UsageError as error:
            raise Unbuilt(str(error).replace(f"{self.workspace / side}/", "")) from None
        if unbuilt := pool.sources.pop(launch, Sources()).unbuilt:
            raise Unbuilt(f"it lacks the compiled module {min(unbuilt)}; pass a --build that makes it in place")
        self._launches[side] = revision, launch
        return launch
