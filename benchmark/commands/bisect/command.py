"""The options of `opperf bisect`, the folder in which it works, and the outcome of its search."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import shutil
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

from benchmark.analysis.metrics import INSTRUCTIONS
from benchmark.base.errors import UsageError
from benchmark.base.files import cache_folder, is_code_file
from benchmark.base.options import option, texts
from benchmark.base.progress import tell
from benchmark.base.units import plural
from benchmark.base.vocabulary import Verdict
from benchmark.commands.bisect.bench import RevisionBench
from benchmark.commands.bisect.format import BisectResult
from benchmark.commands.bisect.revisions import Commits, Environments, Revisions
from benchmark.commands.bisect.search import GOALS, Bisection, verdict_on
from benchmark.commands.bisect.view import short
from benchmark.commands.shared import differences
from benchmark.commands.shared.command import now
from benchmark.commands.shared.destination import Destination, claim
from benchmark.commands.shared.options import (
    CompileOptions,
    check_option,
    metric_threshold_option,
    settings_for_counting,
)
from benchmark.commands.shared.test_options import TestOptions
from benchmark.comparison.stages import SCREENING, THRESHOLD, Stages
from benchmark.process.pool import Pool
from benchmark.results.rows.common import Environment
from benchmark.results.rows.comparison import ComparisonRow
from benchmark.results.rows.records import from_json

_MOST_OF_IT = 0.75  # of the change between the ends; if a commit has less, a note says that others share in it
# An interrupted search goes on even if these options have changed. The ends count by their commits, not their names.
_NOT_OF_THE_SEARCH = (
    "output",
    "output_format",
    "force",
    "verbose",
    "resume",
    "timeout",
    "compile_timeout",
    "good",
    "bad",
)


class Bisect(CompileOptions, TestOptions):
    """Finds the commit, or the environment, that made a call slower, wrong or fail. Your checkout is not touched.

    opperf bisect 'ops.swish(T([4096]))' --load ops.py --good v1.2 --bad HEAD
    opperf bisect 'ext.swish(T([4096]))' --load build/ext.so --good v1.2 --bad HEAD --build make
    opperf bisect --pytest tests/benchmarks --good v1.2
    opperf bisect 'sinh(T([65536]))' --python torch-2.12 --python torch-2.13 --python torch-2.14
    """

    heading = "what to measure"
    usual_threshold = THRESHOLD

    good: str | None = option(None, "A git revision from before the change.", "REV", lambda _, name: str(name))
    bad: str | None = option(
        None, "A git revision from after the change (default: HEAD).", "REV", lambda _, name: str(name)
    )
    build: str | None = option(
        None, "Run this shell command in each revision's checkout before measuring it.", "COMMAND"
    )
    python: tuple[str, ...] = option(
        (),
        "A Python environment to search; repeat it, from good to bad. With --good, the environment that --build makes.",
        "VENV",
        texts,
        repeatable=True,
    )
    threshold: float | None = metric_threshold_option(THRESHOLD)
    check: bool = check_option("Search by time even if the outputs of the good and the bad end differ.")
    resume: bool = option(False, "Go on with an interrupted search, and replace the -o files that it has left.")

    def __post_init__(self) -> None:
        if self.metric == INSTRUCTIONS.name:
            self.settings = settings_for_counting(self.settings)
        super().__post_init__()
        if self.is_catalogue and not (self.op or self.category):
            raise UsageError("give the call that changed, or --cases, --pytest, --op or --category")
        if len(self.requested_settings) > 1 or self.scheduler or self.shard:
            raise UsageError("bisect takes one value for each setting, and neither --scheduler nor --shard")
        self._revisions = self._read_revisions()
        self._search: Bisection | None = None

    def _read_revisions(self) -> Revisions:
        """Return what the options ask to search: commits or environments."""
        if self.good is None and (self.bad or self.build):
            raise UsageError("--bad and --build need --good, a revision from before the change")
        if self.good is None:
            return Environments(self.python, self.launch)
        if len(self.python) > 1:
            raise UsageError("search commits with --good and --bad, or environments with several --python, not both")
        return Commits(self.good, self.bad or "HEAD", self.launch, self.build, next(iter(self.python), None))

    @cached_property
    def destination(self) -> Destination:
        return Destination("bisect", self.output, self.output_format, force=self.force or self.resume, resume=False)

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[Path]:
        """Hold the search's folder in the cache. It stays after an interruption, for the same search to find."""
        search = [(name, getattr(self, name)) for name in self.options if name not in _NOT_OF_THE_SEARCH]
        code = [
            Path(name).read_bytes() for name in (*self.load, *self.cases) if is_code_file(name) and os.path.isfile(name)
        ]
        identity = search, code, self.requested_settings, self._revisions.good, self._revisions.bad, os.getcwd()
        folder = cache_folder() / "bisect" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        with claim(folder, "the same search is running already; wait for it"):
            if self.force and not self.resume:
                shutil.rmtree(folder, ignore_errors=True)
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(f"cannot make {folder}: {error.strerror}; set OPPERF_CACHE_DIR") from None
            is_interrupted = False
            try:
                yield folder
            except KeyboardInterrupt:
                is_interrupted = True
                raise
            finally:
                if not is_interrupted:
                    shutil.rmtree(folder, ignore_errors=True)

    def execute(self) -> BisectResult:
        revisions = self._revisions
        result = BisectResult(
            created=now(), complete=False, good=revisions.good, bad=revisions.bad, threshold=self.least_change
        )
        try:
            with self._workspace() as workspace, Pool(self.user_objects(), self.warn) as pool:
                stages = Stages(pool, self.plan(self.plan_for_cases(SCREENING)), self.least_change, self.judged_metric)
                bench = RevisionBench(
                    stages,
                    revisions,
                    workspace,
                    settings=self.requested_settings[0],
                    find_cases=partial(self.find, pool),
                    checks_outputs=self.check and not self.pytest,
                    announce=self._announce,
                )
                if bench.done and self.progress:
                    tell(f"resuming after {plural(bench.done, 'measurement')}; --force starts again")
                self._add_outcome(result, bench)
                result.complete = True
        except KeyboardInterrupt:
            if self._search is None:
                raise
            self.was_interrupted = True
            result.reason = f"the search was interrupted; repeat the command{' with --resume' if self.output else ''}"
        if search := self._search:
            for row in search.rows.values():
                row.case = search.ends.case
                row.subject = revisions.subject(row.commit)
            result.rows = list(search.rows.values())
            result.ends = search.ends
            result.candidates = [] if result.commit else revisions.in_order(search.candidates)
            result.always_write("candidates")
        result.environments = {
            name: from_json(environment, Environment) for name, environment in bench.environments.items() if name
        }
        return result

    def _announce(self, revision: str) -> None:
        """Say which revision is tried next, and how many candidates are left."""
        if self.progress:
            left = f"{plural(len(self._search.candidates), 'candidate')} left; " if self._search else ""
            tell(f"{left}trying {short(revision)}")

    def _add_outcome(self, result: BisectResult, bench: RevisionBench) -> None:
        """Search, and give the result the first bad commit, or the reason why there is none."""
        revisions = self._revisions
        if isinstance(ends := verdict_on(bench.measure, revisions.good, revisions.bad), str):
            raise UsageError(f"the bad end cannot be measured: {ends}")
        if ends.verdict not in GOALS:
            result.ends = ends
            result.reason = self._why_no_search(ends)
            return
        bench.keep_to(ends)
        self._search = search = Bisection(revisions, bench.measure, ends, self.least_change)
        commit = search.run()
        confirmation = search.confirmation
        if len(search.candidates) > 1:
            result.reason = "some of the revisions that are left cannot be built or measured"
        elif not isinstance(confirmation, ComparisonRow):
            result.reason = f"{short(search.candidates[0])} cannot be compared with its parent: {confirmation}"
        elif commit is None:
            result.reason = "no single revision differs enough from its parent, so the change came in small steps"
        else:
            both = [[bench.environments[side.environment]] for side in confirmation.sides]
            result.subject = revisions.subject(commit)
            result.parent = revisions.parent(commit)
            result.changed_files = revisions.changed_files(commit)
            result.confirmation = confirmation
            result.differences = differences.between_machines(*both)
            result.notes = [*_notes(ends, confirmation)]
            result.commit = commit
            result.always_write("subject", "parent", "changed_files", "differences", "notes")

    def _why_no_search(self, ends: ComparisonRow) -> str:
        """Return why the comparison of the two ends leaves nothing to search for."""
        if not ends.ratio and ends.reason:
            return f"the ends cannot be compared: {ends.reason}"
        if ends.verdict == Verdict.UNSURE:
            return "the ends differ too little for this machine's noise; try --metric instructions"
        if ends.verdict == Verdict.SAME and not self._revisions.has_own_pythons:
            return (
                "the bad end is not slower. Only committed code changes with the revision;"
                " a copy that pip has installed without -e does not"
            )
        return "the bad end is not slower"

    def has_failed(self, result: BisectResult) -> bool:
        return result.commit is None


def _notes(ends: ComparisonRow, confirmation: ComparisonRow) -> Iterator[str]:
    """Yield what to know about the commit that was found: what was searched for, and whether it is the whole cause."""
    if ends.verdict == Verdict.MISMATCH:
        yield "The outputs of the two ends differ, so the search was for that. To search by time, pass --no-check."
    if not (ends.ratio and confirmation.ratio and confirmation.interval):
        return
    if math.log(confirmation.interval[1]) < _MOST_OF_IT * math.log(ends.ratio):
        share = math.log(confirmation.ratio) / math.log(ends.ratio)
        yield (
            f"This revision accounts for {share:.0%} of the change. To find the rest, search again"
            " with its parent as the bad end, and with it as the good end."
        )
