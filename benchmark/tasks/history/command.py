from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from benchmark.core.errors import UsageError
from benchmark.core.files import StrPath
from benchmark.core.options import option, whole_number
from benchmark.core.results import Result
from benchmark.tasks.common.command import now
from benchmark.tasks.common.options import VerdictOptions, metric_threshold_option


class History(VerdictOptions):
    """Finds the steps in a series of saved runs, and tells them from a change of machine and from one bad night.

    It reads what compare reads.

      opperf history nightly/*.json -o history.html
      opperf history nightly --metric instructions --fail-on-slower --recent 1
    """

    heading = "verdicts"
    usual_threshold = 0.10

    files: Sequence[StrPath | Result] = option((), "saved runs, or a folder of their JSON", "FILE", positional="+")
    threshold: float | None = metric_threshold_option(usual_threshold)
    recent: int | None = option(
        None, "only steps in the latest N runs trip the gate", "N", whole_number, is_keyword=False
    )

    def execute(self) -> Result:
        from benchmark.core.rows.records import as_json  # not for --help
        from benchmark.core.rows.steps import ListedRun
        from benchmark.tasks.history.findings import Findings
        from benchmark.tasks.history.series import SavedRuns

        saved = SavedRuns(self.metric, self.passes)
        saved.read([one for source in self.files for one in self._in(source)])
        found = Findings(saved, self.least_change)
        if not found.series:
            lack = f"; run --metric {self.metric} saves them" if self.metric == "instructions" else ""
            raise UsageError(f"no pass has {self.metric or 'a time'} in two of these runs under equal conditions{lack}")
        rows = found.rows()
        runs = [ListedRun(run.label, run.created, run.file) for run in saved.runs]
        header = {"created": now(), "threshold": self.least_change, "runs": as_json(runs), "series": len(found.series)}
        return Result("history", saved.environments, as_json(rows), header | {"notes": saved.notes + found.notes})

    def _in(self, source: StrPath | Result) -> Sequence[StrPath | Result]:
        if isinstance(source, Result) or not os.path.isdir(source):
            return [source]
        written = [Path(path).resolve() for path in self.output]
        if not (found := [path for path in sorted(Path(source).glob("*.json")) if path.resolve() not in written]):
            raise UsageError(f"{source} holds no .json file")
        return found

    def has_failed(self, result: Result) -> bool:
        first = len(result.header["runs"]) - self.recent if self.recent else 0
        return any(row["verdict"] in self.gate and row["run"] >= first for row in result.rows)
