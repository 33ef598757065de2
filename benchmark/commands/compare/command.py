"""The command `compare`: its options and its exit status. comparing.py does the work."""

from __future__ import annotations

from benchmark.analysis.verdicts import NO_INTERVAL
from benchmark.base.files import StrPath
from benchmark.base.options import names, option
from benchmark.base.vocabulary import Verdict
from benchmark.commands.compare.comparing import compare
from benchmark.commands.shared.gate import Gate
from benchmark.commands.shared.options import VerdictOptions, metric_threshold_option
from benchmark.results.public import Results
from benchmark.results.result import Result
from benchmark.results.rows.comparison import ComparisonResult, ComparisonRow


class Compare(VerdictOptions):
    """Compares two saved results: opperf's JSON or CSV, profiler dumps, or the results of operator_benchmark,
    torch.utils.benchmark, TritonBench, nvbench, Google Benchmark, pytest-benchmark or MXNet OpPerf.

      opperf compare before.json after.json --fail-on-slower -o comment.md
    """

    heading = "verdicts"
    usual_threshold = 0.10

    base: StrPath | Results = option("", "Take this file as the earlier result, the baseline.", "BASE", positional="1")
    new: StrPath | Results = option("", "Judge this later result against BASE.", "NEW", positional="1")
    threshold: float | None = metric_threshold_option(usual_threshold)
    ignore: tuple[str, ...] = option(
        (), "Match rows even if they differ in this setting, such as dtype.", "SETTING", names, repeatable=True
    )

    def execute(self) -> ComparisonResult:
        gate = Gate(self.gated, self.least_change) if self.gated else None
        return compare(self.base, self.new, self.least_change, self.metric, self.ignore, self.passes, gate)

    def has_failed(self, result: Result[ComparisonRow]) -> bool:
        return not any(row.ratio or row.verdict == Verdict.SAME for row in result.rows)

    def exit_status(self, result: Result[ComparisonRow]) -> int:
        """Return the exit status.

        A gate over files that have ratios, but no spread to judge any of them by, is refused as wrong usage.
        """
        if self.gated and all(row.reason == NO_INTERVAL for row in result.rows) and result.rows:
            return 2
        return super().exit_status(result)
