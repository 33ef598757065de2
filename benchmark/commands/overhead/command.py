"""The command `overhead`: what a call costs before any arithmetic, layer by layer.

The *plain* call runs on tiny tensors on the CPU, so nearly all of its time is overhead. A *rung* is that call with one
layer added or taken away, such as autograd or a tensor subclass, and the *ladder* is all the rungs. Each rung is timed
in pairs with the plain call, and the difference is what its layer costs.
"""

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

OPS = ("relu", "add", "view", "mm")  # measured if the user names none
PLAN = Plan(
    passes=("forward",),
    # The operators share each round's worker, and so its start and the profiler's.
    rounds=Rounds(8, slow_count=None, batch_seconds=60),
    slices=Slices(
        round_us=4000,
        least=3,
        paired_slice_us=500,  # shorter ones would hold a call or two of a slow rung, on caches that others have used
        untimed_calls=32,  # after the other rungs' slices, a long path takes dozens of calls to regain its speed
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
        "device": "Run the rung `device` on this device; the others run on the CPU (default: the GPU if there is one).",
        "threads": "Let each operator use this many CPU threads (default: 1).",
    }

    ops: tuple[str, ...] = option(
        (),
        f"Measure this call, or the operator of this name on 1x1 tensors (default: {', '.join(OPS)}).",
        "OP",
        texts,
        positional="*",
    )
    rung: tuple[str, ...] = option(
        (),
        f"Measure only these rungs, each a layer around the call: {', '.join(LADDER)} (default: all).",
        "RUNG,...",
        names,
        show=",".join,
        repeatable=True,
        reproduces=True,
    )
    skip: tuple[str, ...] = option(
        (), "Leave these rungs out. The rung compile takes the longest.", "RUNG,...", names, repeatable=True
    )
    table: tuple[str, ...] = option(
        (),
        "Add the profiler's table of events for these rungs, or for all if none is named.",
        "RUNG,...",
        names,
        repeatable=True,
        alone="all",
    )
    fit: bool = option(True, "Do not time larger tensors to find the size at which the work overtakes the overhead.")
    timeout: float = changed(CompileOptions, "timeout", help="Give up on a rung after this many seconds.")

    def execute(self) -> OverheadResult:
        """Measure each operator's ladder.

        The plain call is always on the CPU; another device in the settings is a rung.
        """
        launch = self.launch
        requested = [replace(settings, threads=settings.threads or 1) for settings in self.requested_settings]
        wanted = [op if "(" not in op else cases_of([op], {}, {})[0] for op in self.ops or OPS]
        result = OverheadResult(created=now())
        with Pool(self.user_objects(), self.warn) as pool:
            # After `pool.resolve_settings`, no import of one worker would be kept for the next, on the CPU either.
            resolved = dict.fromkeys(
                pool.query(launch, requests.ResolveSettings(settings)).settings for settings in requested
            )
            hosts = dict.fromkeys(pool.resolve_settings(launch, _on_cpu(settings)).settings for settings in resolved)
            devices = [settings for settings in resolved if settings.device != "cpu"]
            chosen = self.chosen(pool.query(launch, ListUserRungs()), bool(devices))
            cases = {host: dict.fromkeys(pool.query(launch, FindTinyCase(op, host)) for op in wanted) for host in hosts}
            ladders = _Ladders(pool, self, result)
            on_cpu = [name for name in chosen if name != DEVICE]
            ladders.measure([(case, host) for host in hosts for case in cases[host]], on_cpu)
            if DEVICE in chosen:
                pool.retire_interpreters()  # what they have imported may have touched a GPU's driver
                devices = [pool.resolve_settings(launch, settings).settings for settings in devices]
                ladders.measure(
                    [(case, settings) for settings in devices for case in cases[_on_cpu(settings)]], [PLAIN, DEVICE]
                )
        result.rows = [row for rows in ladders.rows.values() for row in rows]
        return result

    def chosen(self, users: Sequence[str], has_device: bool) -> list[str]:
        """Return the names of the rungs to measure, in the ladder's order.

        `users` are the rungs that loaded files add.
        """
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


def _on_cpu(settings: Settings) -> Settings:
    """Return the same settings on the CPU."""
    return replace(settings, device="cpu")


class _Ladders:
    """Measures ladders and collects their rows. An operator's rungs are the sides of one job."""

    def __init__(self, pool: Pool, command: Overhead, result: OverheadResult) -> None:
        self.pool, self.command, self.result, self.launch = pool, command, result, command.launch
        self.rows: dict[tuple[Case, Settings], list[RungRow]] = {}

    def measure(self, subjects: Sequence[tuple[Case, Settings]], chosen: Sequence[str]) -> None:
        """Time the chosen rungs of each case, and add their rows with the fit and the tables.

        On a device other than the CPU, only the device's rung gets a row, since the plain call has one already.
        """
        command = self.command
        jobs = [Job(tuple(self._side(*subject, name) for name in chosen), Check.FIRST_SIDE) for subject in subjects]
        sizes = [self._larger_cases(case, settings) for case, settings in subjects]
        grown = {
            number: Job(
                tuple(Side(RungCase(case.calls, op=case.op), settings, self.launch) for _, case in sizes[number])
            )
            for number, (_, settings) in enumerate(subjects)
            if sizes[number]
        }
        plan = command.plan(PLAN)
        measurements = measure_all(self.pool, [*jobs, *grown.values()], plan, command.progress_label("measuring"))
        fits = dict(zip(grown, measurements[len(jobs) :], strict=True))
        for number, (case, settings) in enumerate(subjects):
            start = 0 if settings.device == "cpu" else 1
            rows = rows_of(measurements[number], plan)[start:]
            if command.fit and rows[0].wall_us is not None:
                counts = [count for count, _ in sizes[number]]
                rows[0].fit = fit_of(counts, fits[number].sides, rows[0].wall_us) if number in fits else None
            for row, record in zip(rows, measurements[number].sides[start:], strict=True):
                row.command = command.command_line([row.call], settings.as_dict(), rung=(row.rung,))
                row.environment = self.result.add_environment(record.environment)
                if row.status in (Status.OK, Status.MISMATCH) and {row.rung, "all"} & set(command.table):
                    rung = record.side.subject
                    assert isinstance(rung, RungCase)
                    events = self._optional_query("table", rung, ProfileRung(rung, record.side.settings))
                    row.table = None if events is None else [Event(**event) for event in events]
            self.rows.setdefault((case, _on_cpu(settings)), []).extend(rows)

    def _larger_cases(self, case: Case, settings: Settings) -> list[tuple[int, Case]]:
        """Return the case at growing sizes, each with its number of elements, or nothing under --no-fit."""
        if not self.command.fit:
            return []
        return self._optional_query("sizes", case, GrowCase(case, settings)) or []

    def _side(self, case: Case, settings: Settings, name: str) -> Side:
        """Return one rung of a case as a side of its job."""
        settings = settings if name == DEVICE else replace(_on_cpu(settings), **rungs.SETTINGS.get(name, {}))
        return Side(
            RungCase(case.calls, op=case.op, category=case.category, rung=name),
            settings,
            self.launch,
            is_checked=name != "empty",
        )

    def _optional_query(self, what: str, case: Case, request: requests.Request[Reply]) -> Reply | None:
        """Return a worker's reply, or note its refusal and return None.

        What only adds to a row must not cost the run.
        """
        try:
            return self.pool.query(self.launch, request)
        except UsageError as error:
            self.result.notes.append(public_text(f"No {what} for {case.text}: {error}"))
            return None
