"""The options of `opperf history`, and the way from its files to its result."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmark.analysis.metrics import INSTRUCTIONS
from benchmark.base.errors import UsageError
from benchmark.base.files import StrPath
from benchmark.base.options import option, whole_number
from benchmark.base.units import plural
from benchmark.base.vocabulary import Verdict
from benchmark.commands.history.format import HistoryResult, ListedRun, StepRow
from benchmark.commands.shared.command import now
from benchmark.commands.shared.gate import Gate
from benchmark.commands.shared.options import VerdictOptions, metric_threshold_option
from benchmark.results.public import Results


class History(VerdictOptions):
    """Finds the steps in a series of saved runs, and tells them from a change of machine and from one bad night.

    It reads the same files as compare. A step in times needs four runs at least, and about ten are better.

      opperf history nightly/*.json -o history.html
      opperf history nightly --metric instructions --fail-on-slower --recent 1
    """

    heading = "verdicts"
    usual_threshold = 0.10

    files: Sequence[StrPath | Results] = option(
        (), "The saved runs, or a folder of their JSON files.", "FILE", positional="+"
    )
    threshold: float | None = metric_threshold_option(usual_threshold)
    recent: int | None = option(
        None,
        "Fail the gate only on what the latest N runs have brought to light (default: on any finding).",
        "N",
        whole_number,
    )

    def execute(self) -> HistoryResult:
        from benchmark.commands.history.findings import Findings, mark_new
        from benchmark.commands.history.saved_runs import SavedRuns

        saved = SavedRuns(self.metric, self.passes)
        saved.read(*self._sources())
        findings = Findings(saved, self.least_change)
        rows = findings.rows()
        if not findings.series:
            raise UsageError(self._why_no_series(rows))
        notes = saved.notes + findings.notes
        if self.recent:
            earlier = Findings(replace(saved, runs=saved.runs[: -self.recent]), self.least_change)
            mark_new(rows, earlier.rows(), self.least_change)
            if known := sum(not row.is_new for row in rows):
                latest = plural(self.recent, "run")
                notes.append(
                    f"The gate ignores {plural(known, 'row')} that the history had before its latest {latest}."
                )
        runs = [ListedRun(run.label, run.created, run.file) for run in saved.runs]
        result = HistoryResult(
            created=now(),
            threshold=self.least_change,
            runs=runs,
            series=len(findings.series),
            notes=notes,
            environments=saved.environments,
            rows=rows,
        )
        if self.gated:
            new = [row for row in rows if row.is_new is not False]
            problems = [*saved.troubles_of_latest(), *findings.gaps()]
            result.gate = Gate(self.gated, self.least_change).judge(new, problems, needs_comparison=False)
        return result

    def _sources(self) -> tuple[list[StrPath | Results], set[Path]]:
        """Return each file or result once, and those of the files that were found in a folder and not named."""
        sources: list[StrPath | Results] = []
        in_folders: set[Path] = set()
        for given in self.files:
            if isinstance(given, Results) or not os.path.isdir(given):
                sources.append(given)
            else:
                paths = _json_files_in(given)
                sources += paths
                in_folders.update(paths)
        distinct = {
            id(source) if isinstance(source, Results) else os.path.realpath(source): source for source in sources
        }
        return [*distinct.values()], in_folders

    def _why_no_series(self, rows: Sequence[StepRow]) -> str:
        """Return the message for runs that have nothing in common, with what to do about it."""
        lack = f"no pass has {self.metric or 'a time'} in two of these runs under equal conditions"
        for row in rows:
            if row.verdict == Verdict.MACHINE and row.reason:
                changed = row.reason.partition(". Each")[0]
                return f"{lack}; between them: {changed}. Add another run under the later conditions"
        if self.metric == INSTRUCTIONS.name:
            return f"{lack}; opperf run --metric {self.metric} saves them"
        return lack


def _json_files_in(folder: StrPath) -> list[Path]:
    """Return the JSON files of a folder, which must have one."""
    if not (paths := sorted(Path(folder).glob("*.json"))):
        raise UsageError(f"{folder} holds no .json file; name other files, as in {Path(folder, '*.csv')}")
    return paths
