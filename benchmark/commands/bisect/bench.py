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
    stages: Stages
    revisions: Revisions
    workspace: Path
    settings: Settings
    find: Callable[[Launch, Settings], Sequence[Case]]
    checks: bool
    tell: Callable[[str], None]
    environments: dict[str | None, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._journal = self.workspace / "trials.json"
        saved = json.loads(self._journal.read_text()) if self._journal.exists() else {}
        self._answers, self.environments = saved.get("answers", {}), saved.get("environments", {})
        self._launches: dict[str, tuple[str, Launch]] = {}
        self._cases: Sequence[Case] = ()
        self._chosen: ComparisonRow | None = None

    @property
    def done(self) -> int:
        return len(self._answers)

    def keep_to(self, ends: ComparisonRow) -> None:
        """From here on only its case and pass are measured, and outputs are compared only if they are the matter."""
        self._chosen, self.checks = ends, ends.verdict == Verdict.MISMATCH

    def measure(self, trial: RevisionPair) -> ComparisonRow | str:
        if (key := repr(tuple(trial))) not in self._answers:
            self._answers[key] = as_json(self._measure(trial))
            files.write_text(self._journal, json.dumps({"answers": self._answers, "environments": self.environments}))
        answer = self._answers[key]
        return answer if isinstance(answer, str) else from_json(answer, ComparisonRow)

    def _measure(self, trial: RevisionPair) -> ComparisonRow | str:
        if not self._cases:  # the good end says what the cases are, and which files are its own
            self._cases = self.find(self._good_end(), self.settings)
        try:
            a, b = self._ready(trial.a, "a"), self._ready(trial.b, "b")
        except Unbuilt as error:
            return str(error)
        chosen, check = self._chosen, Check.FIRST_SIDE if self.checks else None
        cases = [case for case in self._cases if chosen is None or case.text == chosen.case]
        sides = [(Side(case, self.settings, a), Side(case, self.settings, b)) for case in cases]
        plan = replace(self.stages.plan, guards=False, stage=self.done * 2)
        plan = plan if chosen is None else replace(plan, passes=(chosen.direction,))
        stages, jobs = replace(self.stages, plan=plan), [Job(both, check, apart=bool(a.tests)) for both in sides]
        if chosen and chosen.other_time:  # ratios are set against that of the ends, so they must be of the same time
            stages.metric = chosen.metric
        if trial.rounds is None:
            stages.run(jobs)
        else:
            stages.plan = plan.with_rounds(count=trial.rounds)
            stages.screen(jobs)
        comparisons = [comparison for found in stages.comparisons.values() for comparison in found]
        for side in (side for comparison in comparisons for side in (comparison.a, comparison.b)):
            self.environments[environment_id(side.environment)] = side.environment
        if self.revisions.has_own_pythons:  # an unlucky layout in memory must not meet the next trial too
            stages.pool.retire_interpreters()
        rows = sorted(map(row_of, comparisons), key=importance)
        telling = [row for row in rows if row.verdict in GOALS or (row.verdict == Verdict.UNSURE and row.ratio)]
        return next(iter(telling + rows), "it has nothing to measure")

    def _good_end(self) -> Launch:
        try:
            return self._ready(self.revisions.good, "a")
        except Unbuilt as error:
            raise UsageError(f"the good end cannot be measured: {error}") from None

    def _ready(self, revision: str, side: str) -> Launch:
        held, pool = self._launches.get(side), self.stages.pool
        if held and held[0] == revision:
            return held[1]
        self._launches.pop(side, None)
        pool.retire_workers()
        self.tell(revision)
        launch = self.revisions.launch(revision, side, self.workspace)
        try:
            self.settings = pool.resolve_settings(launch, self.settings).settings
        except UsageError as error:
            raise Unbuilt(str(error).replace(f"{self.workspace / side}/", "")) from None
        if unbuilt := pool.sources.pop(launch, Sources()).unbuilt:
            raise Unbuilt(f"it lacks the compiled module {min(unbuilt)}; pass a --build that makes it in place")
        self._launches[side] = revision, launch
        return launch
