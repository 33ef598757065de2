from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from benchmark.base.errors import UsageError, unknown
from benchmark.base.options import changed, names, option, texts
from benchmark.base.publishing import public_text
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import FAILURES, Status
from benchmark.calls.cases import Case, cases_of
from benchmark.commands.overhead import rungs
from benchmark.commands.overhead.fit import fit_of
from benchmark.commands.overhead.requests import FindTinyCase, GrowCase, ListUserRungs, ProfileRung
from benchmark.commands.overhead.rows import rows_of
from benchmark.commands.overhead.rungs import DEVICE, LADDER, PLAIN, RungCase
from benchmark.commands.shared.command import now
from benchmark.commands.shared.options import CompileOptions, PreloadOptions
from benchmark.measure.jobs import Check, Job, Side
from benchmark.measure.measuring import measure_all
from benchmark.measure.plan import Plan
from benchmark.measure.sampling import Conditions, Rounds, Slices
from benchmark.process import requests
from benchmark.process.pool import Pool
from benchmark.process.requests import Reply
from benchmark.results.rows.overhead import Event, OverheadResult, RungRow

OPS = ("relu", "add", "view", "mm")
PLAN = Plan(
    passes=("forward",),
    # The operators share each round's worker, and so its start and the profiler's.
    rounds=Rounds(8, slow_count=None, batch_seconds=60),
    slices=Slices(
        round_us=4000,
        least=3,
        paired_slice_us=500,  # shorter ones would hold a call or two of a slow rung, on caches that others have used
        untimed_calls=32,  # after the others' turns, a long path takes dozens of calls to regain its speed
    ),
    conditions=Conditions(fresh_values=False, returned_memory=False),  # a layer's cost depends on neither
)


class Overhead(CompileOptions, PreloadOptions):
    """Shows what a call costs before any arithmetic, layer by layer, each against the plain call on the CPU.

    opperf overhead
    opperf overhead relu --rung subclass,dispatch_mode --table
    opperf overhead 'softmax(T([1, 1]), dim=1)' --load my_extension.py --ctx mydevice
    """

    heading = "what to measure"
    without = ("backend", "cache", "inputs", "grad_mode", "flush_denormal", "autocast")
    setting_help: ClassVar[Mapping[str, str]] = {
        "device": "the device of the rung `device`; default: the GPU if there is one",
        "threads": "default: 1",
    }

    ops: tuple[str, ...] = option(
        (), f"a name or a call; default: {', '.join(OPS)} on 1x1", "OP", texts, positional="*"
    )
    rung: tuple[str, ...] = option(
        (), f"only these of {', '.join(LADDER)}", "RUNG,...", names, show=",".join, repeatable=True, reproduces=True
    )
    skip: tuple[str, ...] = option((), "all but these; compile takes the longest", "RUNG,...", names, repeatable=True)
    table: tuple[str, ...] = option((), "add the profiler's view", "RUNG,...", names, repeatable=True, alone="all")
    fit: bool = option(True, "do not fit time against size")
    timeout: float = changed(CompileOptions, "timeout", help="for each rung")

    def execute(self) -> OverheadResult:
        """The plain call is always on the CPU. Another device among the settings is a rung."""
        asked, launch = [replace(one, threads=one.threads or 1) for one in self.requested_settings], self.launch
        wanted = [op if "(" not in op else cases_of([op], {}, {})[0] for op in self.ops or OPS]
        result = OverheadResult(created=now())
        with Pool(self.user_objects(), self.warn) as pool:
            # After `pool.resolve_settings`, no import of one worker would be kept for the next, on the CPU either.
            settled = dict.fromkeys(pool.query(launch, requests.ResolveSettings(one)).settings for one in asked)
            hosts = dict.fromkeys(pool.resolve_settings(launch, _host(one)).settings for one in settled)
            devices = [one for one in settled if one.device != "cpu"]
            chosen = self.chosen(pool.query(launch, ListUserRungs()), bool(devices))
            cases = {host: dict.fromkeys(pool.query(launch, FindTinyCase(op, host)) for op in wanted) for host in hosts}
            ladders = _Ladders(pool, self, result)
            on_cpu = [name for name in chosen if name != DEVICE]
            ladders.measure([(case, host) for host in hosts for case in cases[host]], on_cpu)
            if DEVICE in chosen:
                pool.retire_interpreters()  # what they have imported may have touched a GPU's driver
                devices = [pool.resolve_settings(launch, one).settings for one in devices]
                ladders.measure([(case, one) for one in devices for case in cases[_host(one)]], [PLAIN, DEVICE])
        result.rows = [row for rows in ladders.rows.values() for row in rows]
        return result

    def chosen(self, users: Sequence[str], has_device: bool) -> list[str]:
        known = [*LADDER, *users]
        tables = [name for name in self.table if name != "all"]
        for name in (*self.rung, *self.skip, *tables):
            if name not in known:
                raise unknown("rung", name, known)
        if PLAIN in self.skip:
            raise UsageError("the plain call cannot be skipped: every rung is measured against it")
        if both := set(self.skip) & set(tables):
            raise UsageError(f"--table {min(both)} needs the rung that --skip leaves out")
        if DEVICE in (*self.rung, *tables) and not has_device:
            raise UsageError("the rung device needs a GPU, or --ctx with a device that --load provides")
        chosen = {PLAIN, *(self.rung or known), *tables} - set(self.skip)
        return [name for name in known if name in chosen and (name != DEVICE or has_device)]

    def has_failed(self, result: OverheadResult) -> bool:
        statuses = {row.status for row in result.rows}
        return Status.OK not in statuses or not statuses.isdisjoint(FAILURES)


def _host(settings: Settings) -> Settings:
    return replace(settings, device="cpu")


class _Ladders:
    """An operator's rungs are the sides of one job."""

    def __init__(self, pool: Pool, command: Overhead, result: OverheadResult) -> None:
        self.pool, self.command, self.result, self.launch = pool, command, result, command.launch
        self.rows: dict[tuple[Case, Settings], list[RungRow]] = {}

    def measure(self, subjects: Sequence[tuple[Case, Settings]], chosen: Sequence[str]) -> None:
        """With a device among the settings, the row that counts is its rung's; the plain call has a row already."""
        command = self.command
        jobs = [Job(tuple(self._side(*subject, name) for name in chosen), Check.FIRST_SIDE) for subject in subjects]
        sizes = [(command.fit and self._ask("sizes", one[0], GrowCase(*one))) or [] for one in subjects]
        grown = {
            number: Job(tuple(Side(RungCase(case.calls, op=case.op), one, self.launch) for _, case in sizes[number]))
            for number, (_, one) in enumerate(subjects)
            if sizes[number]
        }
        plan = command.plan(PLAN)
        done = measure_all(self.pool, [*jobs, *grown.values()], plan, command.progress_label("measuring"))
        fits = dict(zip(grown, done[len(jobs) :], strict=True))
        for number, (case, settings) in enumerate(subjects):
            start = int(settings.device != "cpu")
            rows = rows_of(done[number], plan)[start:]
            if command.fit and rows[0].wall_us is not None:
                counts = [count for count, _ in sizes[number]]
                rows[0].fit = fit_of(counts, fits[number].sides, rows[0].wall_us) if number in fits else None
            for row, record in zip(rows, done[number].sides[start:], strict=True):
                row.command = command.command_line([row.call], settings.as_dict(), rung=(row.rung,))
                row.environment = self.result.add_environment(record.environment)
                if row.status in (Status.OK, Status.MISMATCH) and {row.rung, "all"} & set(command.table):
                    rung = record.side.subject
                    assert isinstance(rung, RungCase)
                    events = self._ask("table", rung, ProfileRung(rung, record.side.settings))
                    row.table = None if events is None else [Event(**event) for event in events]
            self.rows.setdefault((case, _host(settings)), []).extend(rows)

    def _side(self, case: Case, settings: Settings, name: str) -> Side:
        settings = settings if name == DEVICE else replace(_host(settings), **rungs.SETTINGS.get(name, {}))
        return Side(
            RungCase(case.calls, op=case.op, category=case.category, rung=name),
            settings,
            self.launch,
            is_checked=name != "empty",
        )

    def _ask(self, what: str, case: Case, request: requests.Request[Reply]) -> Reply | None:
        """For what adds to a row, and must not cost the run."""
        try:
            return self.pool.query(self.launch, request)
        except UsageError as error:
            self.result.notes.append(public_text(f"No {what} for {case.text}: {error}"))
            return None
