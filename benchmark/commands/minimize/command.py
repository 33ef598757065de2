"""The command `minimize`: its options and its exit status. minimizer.py does the work."""

from __future__ import annotations

from benchmark.base.options import choice, option, seconds
from benchmark.base.vocabulary import FAILURES
from benchmark.commands.minimize.minimizer import Minimizer, Stop
from benchmark.commands.shared.options import threshold_option
from benchmark.commands.shared.ranges.captured import RangeOptions, read_backends
from benchmark.commands.shared.ranges.format import MinimizeResult
from benchmark.process.pool import Pool


class Minimize(RangeOptions):
    """Finds the smallest ranges of a model's graph that explain why backend B is slower than A, or gives other outputs.

    opperf minimize hf:microsoft/resnet-50 --backend eager,inductor
    opperf minimize mine.net --load mine.py --backend eager,mine.backend --on mismatch --save found
    """

    on: str = option(
        "time",
        "With time, find the ranges that B runs more slowly; with mismatch, the first range whose outputs differ.",
        "time|mismatch",
        lambda _, goal: choice("--on", goal, ("time", "mismatch")),
    )
    budget: float = option(600.0, "Spend at most this many seconds on the whole search.", "SECONDS", seconds)
    threshold: float = threshold_option(
        0.02, "Report a range only if it loses at least this many percent of the model's time on A."
    )

    def __post_init__(self) -> None:
        read_backends("backend", ",".join(self.backend))  # here they are not optional
        super().__post_init__()

    def execute(self) -> MinimizeResult:
        start = Pool.clock()
        with self.capture(self.threshold) as model:
            result = Minimizer(model, self.threshold, start, self.budget, self.progress).run(self.on)
        self.was_interrupted = result.stopped == Stop.INTERRUPT
        return result

    def has_failed(self, result: MinimizeResult) -> bool:
        has_mismatch = result.mismatched or (self.on == "mismatch" and result.rows)
        has_failure = any(row.status in FAILURES for row in result.failed)
        return not result.measured or has_failure or bool(has_mismatch)
