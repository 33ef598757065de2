from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

from benchmark.analysis.metrics import INSTRUCTIONS
from benchmark.base.errors import UsageError
from benchmark.base.files import StrPath
from benchmark.base.options import option, whole_number
from benchmark.base.units import plural
from benchmark.base.vocabulary import Verdict
from benchmark.commands.history.format import HistoryResult, ListedRun
from benchmark.commands.shared.command import now
from benchmark.commands.shared.gate import Gate
from benchmark.commands.shared.options import VerdictOptions, metric_threshold_option
from benchmark.results.public import Results


class History(VerdictOptions):
    """Finds the steps in a series of saved runs, and tells them from a change of machine and from one bad night.

    It reads what compare reads.

      opperf history nightly/*.json -o history.html
      opperf history nightly --metric instructions --fail-on-slower --recent 1
    """

    heading = "verdicts"
    usual_threshold = 0.10

    files: Sequence[StrPath | Results] = option((), "saved runs, or a folder of their JSON", "FILE", positional="+")
    threshold: float | None = metric_threshold_option(usual_threshold)
    recent: int | None = option(
        None, "only what the latest N runs have brought to light trips the gate", "N", whole_number
    )

    def execute(self) -> HistoryResult:
        from benchmark.commands.history.findings import Findings, mark_new
        from benchmark.commands.history.saved_runs import SavedRuns

        saved, in_folders = (
            SavedRuns(self.metric, self.passes),
            {one: _in(one) for one in self.files if _is_folder(one)},
        )
        sources = [one for given in self.files for one in (in_folders[given] if _is_folder(given) else [given])]
        distinct = {id(one) if isinstance(one, Results) else os.path.realpath(one): one for one in sources}
        saved.read([*distinct.values()], {path for paths in in_folders.values() for path in paths})
        found = Findings(saved, self.least_change)
        rows = found.rows()
        if not found.series:
            hints = [row.reason.partition(". Each")[0] for row in rows if row.verdict == Verdict.MACHINE and row.reason]
            hints = [f"between them: {hint}. Add another run under the later conditions" for hint in hints]
            hints += [f"run --metric {self.metric} saves them"] if self.metric == INSTRUCTIONS.name else []
            lack = f"no pass has {self.metric or 'a time'} in two of these runs under equal conditions"
            raise UsageError("; ".join([lack, *hints[:1]]))
        notes = saved.notes + found.notes
        if self.recent:
            earlier = Findings(replace(saved, runs=saved.runs[: -self.recent]), self.least_change)
            mark_new(rows, earlier.rows(), self.least_change)
            if known := sum(not row.is_new for row in rows):
                notes.append(
                    f"Known before the latest {plural(self.recent, 'run')}, and so tripping no gate: {known:,}."
                )
        runs = [ListedRun(run.label, run.created, run.file) for run in saved.runs]
        result = HistoryResult(
            created=now(),
            threshold=self.least_change,
            runs=runs,
            series=len(found.series),
            notes=notes,
            environments=saved.environments,
            rows=rows,
        )
        if self.gated:
            new = [row for row in rows if row.is_new is not False]
            problems = [*saved.troubles_of_latest(), *found.gaps()]
            result.gate = Gate(self.gated, self.least_change).judge(new, problems, needs_comparison=False)
        return result


def _is_folder(source: StrPath | Results) -> TypeGuard[StrPath]:
    return not isinstance(source, Results) and os.path.isdir(source)


def _in(folder: StrPath) -> list[Path]:
    if not (found := sorted(Path(folder).glob("*.json"))):
        raise UsageError(f"{folder} holds no .json file; name other files, as in {Path(folder, '*.csv')}")
    return found
