"""Turns what a user selects into cases: calls, files of calls, or a part of the catalogue."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from benchmark.base.errors import UsageError
from benchmark.base.files import is_file
from benchmark.base.options import names, option, switch, texts
from benchmark.base.progress import tell
from benchmark.base.settings import PRESETS, Launch, Settings
from benchmark.calls.case_files import read_cases
from benchmark.calls.cases import Case, Variables, cases_of, check_count, read_lets
from benchmark.calls.parser import Lets
from benchmark.commands.shared.destination import Destination
from benchmark.commands.shared.options import LoadOptions, SweepOptions, variables_option
from benchmark.measure.jobs import Job
from benchmark.measure.measuring import open_pool
from benchmark.measure.sampling import TimeLimits
from benchmark.models.cases import is_model, model_cases
from benchmark.process.local_pool import Host, LocalPool
from benchmark.process.messages import Selection
from benchmark.process.pool import Pool
from benchmark.process.requests import IdentifyCases, SelectCases
from benchmark.rules.user_rules import USER_RULES
from benchmark.rules.weights import as_one_step

# Measuring a slow case takes a few dozen calls. One whose size is a model's is tried on a CPU only if this many would
# fit into the time-out, which keeps the preset `llm` to minutes.
_CALLS_IN_TIMEOUT = 200


class CatalogueOptions(LoadOptions):
    """The options that select a part of the catalogue."""

    category: tuple[str, ...] = option(
        (),
        "Take only the operators of these categories, which `opperf list categories` shows.",
        "NAME,...",
        names,
        repeatable=True,
    )
    op: tuple[str, ...] = option(
        (), "Take only the catalogue's operators that match, as in add,conv*.", "GLOB", names, repeatable=True
    )
    preset: str = option("default", "Take this set of each operator's cases from the catalogue.", choices=PRESETS)
    int64_tensor: bool = option(
        False, "With on, take the catalogue's cases of more than 2^31 elements (default: off).", "on|off", switch
    )

    @property
    def selection(self) -> Selection:
        """The selected part of the catalogue, in the form that a worker takes."""
        return Selection(self.category, self.op, "int64" if self.int64_tensor else self.preset)


def _read_shard(what: str, shard: str) -> tuple[int, int]:
    """Read "I/N" as the shard's number and the number of shards."""
    match = re.fullmatch(r"(\d+)/(\d+)", shard.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"cannot read the shard {shard!r}; write I/N with I from 1 to N, such as 2/4")
    return int(match[1]), int(match[2])


class CaseOptions(SweepOptions, CatalogueOptions):
    """The options that say which cases to measure: calls and files of them, or else the catalogue or a part of it."""

    without: ClassVar[tuple[str, ...]] = ()

    calls: tuple[str, ...] = option(
        (),
        "Measure this call, such as 'T([1024, 1024]).relu()', or this model: mine.NAME, FILE.pt2 or hf:ORG/NAME.",
        "CALL",
        texts,
        positional="*",
    )
    let: Lets = option(
        (),
        "Name an input or some untimed set-up for the calls to use, as in 'x=T([1024, 1024])'.",
        "NAME=VALUE",
        lambda _, given: read_lets(given),
        repeatable=True,
    )
    cases: tuple[str, ...] = option(
        (),
        "Read the calls from this file, which is a list of calls or a PyTorch input log.",
        "FILE",
        texts,
        repeatable=True,
    )
    rotate: Variables | None = variables_option(
        "Cycle through a variable's values from call to call within one case, as in n=64,256."
    )
    repeat: bool = option(
        True, "Use each value of --rotate only once in a process, so that every shape is new to it.", reproduces=True
    )
    shard: tuple[int, int] | None = option(
        None, "Split the cases into N parts, and measure only part I, counted from 1.", "I/N", _read_shard
    )
    scheduler: Any = option(
        None,
        "Measure on the Dask cluster at tcp://HOST:PORT, or that of a scheduler file (default: this machine).",
        "ADDRESS",
    )
    host: Host | None = None  # with isolate=False, the caller's own process

    def __post_init__(self) -> None:
        """Read and check all that can be read without torch."""
        super().__post_init__()
        for text in self.calls:
            if not text.endswith(".pt2") and is_file(text):
                raise UsageError(f"{text} is a file; pass calls with --cases {text}, or code with --load")
        self.require_isolation(scheduler=self.scheduler, no_repeat=not self.repeat)
        if not self.repeat and not self.calls:
            raise UsageError("--no-repeat needs a call and --rotate")
        if len(set(map(self._is_model, self.calls))) > 1:
            raise UsageError("give models or calls, not both; a call has its arguments, as in mine.swish(T([64]))")
        self._named = self.named_cases()
        if self.let and not self.cases and all(map(self._is_model, self.calls)):
            name = self.let[0][0]
            raise UsageError(f"no call uses {name}, which --let names; write one, as in '{name}.sum()'")
        self._read: dict[str, list[Case]] = {}
        check_count((len(self._named) + len(self._from_files("cpu"))) * len(self.requested_settings), "the settings")
        if self.calls and (self.category or self.op):
            raise UsageError("give calls, or narrow the catalogue with --category and --op, not both")
        if self.int64_tensor and not self.is_catalogue:
            raise UsageError("--int64-tensor chooses the catalogue's shapes; a call has the shapes that it names")

    def require_isolation(self, **wanted: Any) -> None:
        """Refuse, in the caller's own process, any of these options that is set."""
        for name, value in wanted.items():
            if value and self.host is not None:
                raise UsageError(f"{name.replace('_', ' ')} needs processes of its own; leave out isolate=False")

    def check_budget(self, budget: float | None) -> None:
        """Refuse a budget on a cluster."""
        if budget and self.scheduler is not None:
            raise UsageError("--budget is for one machine; on a cluster, take a smaller --preset or more machines")

    def named_cases(self, together: bool = False) -> list[Case]:
        """Return the cases that were given as calls or models.

        With `together`, each call gets a case for every swept value, even of a variable that it does not use.
        """
        if any(map(self._is_model, self.calls)):
            return [*model_cases(self.calls, self.swept, self.rotate or {}, self.repeat)]
        cases = cases_of(self.calls, self.swept, self.rotate or {}, self.repeat, together, self.let)
        return [self.objects.marked(case, USER_RULES) for case in cases]

    def _is_model(self, text: str) -> bool:
        """Return whether the text names a model, and not an attribute of something that --let names."""
        return is_model(text) and text.partition(".")[0] not in dict(self.let)

    def _from_files(self, device: str) -> list[Case]:
        """Return the cases in the files of --cases, with an input log's calls fitted to the device.

        They are cached, and standard input is read for one device only, since it can be read only once.
        """
        device = "cpu" if "-" in self.cases else device
        if device not in self._read:
            self._read[device] = []
            for file in (read_cases(path, device, self.let) for path in self.cases):
                cases = [Case((call,), count=count, page_faults=file.page_faults.get(call, 0)) for call, count in file]
                cases = [self.objects.marked(case, USER_RULES) for case in cases]
                self._read[device] += as_one_step(cases, file.order) if file.has_counts else cases
        return self._read[device]

    @property
    def is_catalogue(self) -> bool:
        """True if the cases come from the catalogue, because the user gave none."""
        return not self.calls and not self.cases

    def destination_for(self, kind: str, **more: Any) -> Destination:
        """Return where the result goes, with a fallback file for the catalogue.

        A run of the catalogue is too long to lose for want of `-o`.
        """
        return super().destination_for(
            kind, fallback="results" if self.in_shell and self.is_catalogue else None, **more
        )

    def open_pool(self, *launches: Launch) -> Pool:
        """Return the pool that measures: the caller's own process, this machine's workers, or a cluster."""
        if self.host is not None:
            return LocalPool(self.host, self.warn)
        return open_pool(self.scheduler, self.user_objects(), launches, self._named, self.warn)

    def find(self, pool: Pool, launch: Launch, settings: Settings) -> list[Case]:
        """Return the selected cases, as a worker of `launch` selects or identifies them."""
        if self.is_catalogue:
            selected = pool.query(launch, SelectCases(self.selection, settings.dtype))
            most_seconds = getattr(self, "timeout", TimeLimits.timeout) / _CALLS_IN_TIMEOUT
            selected = [replace(case, most_call_seconds=most_seconds) if case.miniature else case for case in selected]
            return [self.objects.marked(case, USER_RULES) for case in selected] if USER_RULES else selected
        return self.identify(pool, launch, self.given_cases(settings))

    def given_cases(self, settings: Settings) -> list[Case]:
        """Return the calls and those of the files, as they are written."""
        return self._named + self._from_files(settings.device or "cpu")

    def identify(self, pool: Pool, launch: Launch, given: Sequence[Case]) -> list[Case]:
        """Return the cases under their canonical names, each once."""
        merged: dict[str, Case] = {}
        for case in pool.query(launch, IdentifyCases(given, self.selection)):
            earlier = merged.get(case.text)
            merged[case.text] = (
                replace(case, count=earlier.count + (case.count or 0)) if earlier and earlier.count else case
            )
        return list(merged.values())

    def share_of(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """Return the jobs of this shard.

        They are dealt out like cards, so each shard gets some of every category and size.
        """
        if self.shard is None:
            return jobs
        if self.progress and self.shard[0] > len(jobs):
            tell("this shard is empty: there are more shards than cases")
        return jobs[self.shard[0] - 1 :: self.shard[1]]
