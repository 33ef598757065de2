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

_MOST_OF_IT = 0.75  # of the change between the ends; a commit with less has company
_NOT_OF_THE_SEARCH = ("output", "output_format", "force", "resume", "timeout", "compile_timeout", "good", "bad")


class Bisect(CompileOptions, TestOptions):
    """Finds the commit, or the environment, that made a call slower, wrong or fail. Your checkout is not touched.

    opperf bisect 'ops.swish(T([4096]))' --load ops.py --good v1.2 --bad HEAD
    opperf bisect 'ext.swish(T([4096]))' --load build/ext.so --good v1.2 --bad HEAD --build make
    opperf bisect --pytest tests/benchmarks --good v1.2
    opperf bisect 'sinh(T([65536]))' --python torch-2.12 --python torch-2.13 --python torch-2.14
    """

    heading = "what to measure"
    usual_threshold = THRESHOLD

    good: str | None = option(None, "a revision from before the change", "REV", lambda _, name: str(name))
    bad: str | None = option(None, "one from after it; default: HEAD", "REV", lambda _, name: str(name))
    build: str | None = option(None, "a shell command to run in each revision first", "COMMAND")
    python: tuple[str, ...] = option(
        (),
        "environments to search, from good to bad; with --good, the one that --build makes",
        "VENV",
        texts,
        repeatable=True,
    )
    threshold: float | None = metric_threshold_option(THRESHOLD)
    check: bool = check_option("search by time even if the ends' outputs differ")
    resume: bool = option(False, "replace the files of -o that an interrupted search has left")

    def __post_init__(self) -> None:
        if self.metric == INSTRUCTIONS.name:
            self.settings = settings_for_counting(self.settings)
        super().__post_init__()
        if self.is_catalogue and not (self.op or self.category):
            raise UsageError("give the call that changed, or --cases, --pytest, --op or --category")
        if len(self.asked) > 1 or self.scheduler or self.shard:
            raise UsageError("bisect takes one value for each setting, and neither --scheduler nor --shard")
        self._revisions = self._read_revisions()
        self._search: Bisection | None = None

    def _read_revisions(self) -> Revisions:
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
        """The same search finds it again, for as long as it has not come to an end."""
        search = [(name, getattr(self, name)) for name in self.options if name not in _NOT_OF_THE_SEARCH]
        code = [
            Path(one).read_bytes() for one in (*self.load, *self.cases) if is_code_file(one) and os.path.isfile(one)
        ]
        identity = search, code, self.asked, self._revisions.good, self._revisions.bad, os.getcwd()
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
                find = partial(self.find, pool)
                bench = RevisionBench(
                    stages, revisions, workspace, self.asked[0], find, self.check and not self.pytest, self._tell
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
                row.case, row.subject = search.ends.case, revisions.subject(row.commit)
            result.rows = list(search.rows.values())
            result.ends = search.ends
            result.candidates = [] if result.commit else revisions.in_order(search.candidates)
            result.always_write("candidates")
        result.environments = {name: from_json(one, Environment) for name, one in bench.environments.items() if name}
        return result

    def _tell(self, revision: str) -> None:
        left = f"{plural(len(self._search.candidates), 'candidate')} left; " if self._search else ""
        if self.progress:
            tell(f"{left}trying {short(revision)}")

    def _add_outcome(self, result: BisectResult, bench: RevisionBench) -> None:
        """Search, and give the result the first bad commit, or the reason why there is none."""
        revisions = self._revisions
        if isinstance(ends := verdict_on(bench.measure, revisions.good, revisions.bad), str):
            raise UsageError(f"the bad end cannot be measured: {ends}")
        if ends.verdict not in GOALS:
            result.ends = ends
            result.reason = self._why_not(ends)
            return
        bench.keep_to(ends)
        self._search = search = Bisection(revisions, bench.measure, ends, self.least_change)
        commit, confirmation = search.run(), search.confirmation
        if len(search.candidates) > 1:
            result.reason = "revisions that cannot be measured hide which one it is"
        elif not isinstance(confirmation, ComparisonRow):
            result.reason = f"{short(search.candidates[0])} cannot be set against its parent: {confirmation}"
        elif commit is None:
            result.reason = "no one revision differs enough from its parent, so the change came in small steps"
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

    def _why_not(self, ends: ComparisonRow) -> str:
        if not ends.ratio and ends.reason:
            return f"the ends cannot be compared: {ends.reason}"
        if ends.verdict == Verdict.UNSURE:
            return "the ends differ too little for this machine's noise; try --metric instructions"
        is_git = ends.verdict == Verdict.SAME and not self._revisions.has_own_pythons
        hint = ". Only committed code changes with the revision, and no copy of it that is installed without -e"
        return f"the bad end is not slower{hint if is_git else ''}"

    def has_failed(self, result: BisectResult) -> bool:
        return result.commit is None


def _notes(ends: ComparisonRow, confirmation: ComparisonRow) -> Iterator[str]:
    if ends.verdict == Verdict.MISMATCH:
        yield "The ends' outputs differ, so that was searched for. --no-check searches by time."
    if not (ends.ratio and confirmation.ratio and confirmation.interval):
        return
    if math.log(confirmation.interval[1]) < _MOST_OF_IT * math.log(ends.ratio):
        share = math.log(confirmation.ratio) / math.log(ends.ratio)
        yield f"It accounts for {share:.0%} of the change. For the rest, search up to its parent, and from it on."
