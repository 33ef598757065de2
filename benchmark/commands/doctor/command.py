from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec

from benchmark.base.errors import UsageError
from benchmark.base.options import option, seconds
from benchmark.base.progress import progress
from benchmark.base.settings import SETTINGS, Launch, Settings
from benchmark.base.vocabulary import DoctorVerdict
from benchmark.commands.doctor import answers, machine
from benchmark.commands.doctor.format import DoctorResult, FindingRow
from benchmark.commands.shared.command import now
from benchmark.commands.shared.options import LoadOptions, VerboseOptions
from benchmark.process.pool import Pool

_ON_ANY_DEVICE = ("inductor", "native", "aoti")
_ON_A_CPU = ("numpy", "onnxruntime")
_ENDING_SECONDS, _STARTING_SECONDS = 2, 5


class Doctor(VerboseOptions, LoadOptions):
    """Says whether this machine can be measured, and what to change. It runs known answers on each device.

    opperf doctor
    opperf doctor --ctx gpu(1) --budget 300 -o doctor.json
    """

    heading = "what to measure"
    without = tuple(name for name in SETTINGS if name != "device")
    setting_help = {"device": "default: the CPU and each accelerator"}

    budget: float = option(55.0, "compilers that are not done by then are left out", "SECONDS", seconds)

    @property
    def launch(self) -> Launch:
        return Launch(load=(*self.load, answers.MODULE))

    def execute(self) -> DoctorResult:
        self._result, self._deadline = (
            DoctorResult(created=now()),
            Pool.clock() + self.budget - _ENDING_SECONDS,
        )
        with Pool() as pool:
            usual = pool.resolve_settings(self.launch, Settings("cpu", threads=1))
            cores = usual.environment["cores"] or 1
            rows = [machine.other_work(cores), machine.quota(cores), *machine.clocks(), *machine.tools(usual.settings)]
            devices = [one.device for one in self.requested_settings if one.device] or ["cpu", *usual.accelerators]
            settled = [pool.resolve_settings(self.launch, Settings(device, threads=1)).settings for device in devices]
            with progress(self.progress_label("timing known answers"), len(settled)) as advance:
                for settings in settled:
                    rows += self._timed(pool, settings)
                    advance(1)
        rows += self._backends(settled, cores)
        self._result.rows = rows
        return self._result

    def _timed(self, pool: Pool, settings: Settings) -> list[FindingRow]:
        before = pool.gpu_state(self.launch, settings)
        try:
            rows, records = answers.timed(pool, self.launch, settings, self._deadline)
        except UsageError as error:
            rows, records = [FindingRow(check="start", verdict=DoctorVerdict.FAIL, reason=str(error))], []
        if settings.device == "cpu":
            passes = [record.passes["forward"] for record in records]
            rows.insert(0, machine.noise([piece.reference_us for one in passes for piece in one.slices]))
        else:
            rows.insert(0, machine.gpu(before, [state for record in records for state in record.gpu_states]))
        self._result.add_environment(pool.environment(self.launch, settings))
        return [_on(settings, row) for row in rows]

    def _backends(self, settled: Sequence[Settings], cores: int) -> list[FindingRow]:
        """On the first device of each type, and an accelerator's first."""
        firsts = {str(one.device).partition(":")[0]: one for one in reversed(settled)}.values()
        wanted = [
            replace(one, backend=name)
            for one in firsts
            for name in (*(_ON_A_CPU if one.device == "cpu" else ()), *_ON_ANY_DEVICE)
        ]
        wanted.sort(key=lambda one: (one.device == "cpu", one.backend == "aoti", one.backend != "inductor"))
        threads = ThreadPoolExecutor(cores)
        try:
            with progress(self.progress_label("trying backends"), len(wanted)) as advance:
                found = []
                for settings, row in zip(wanted, threads.map(self._backend, wanted), strict=True):
                    found.append(_on(settings, row))
                    advance(1)
            return found
        finally:
            self._deadline = 0
            threads.shutdown(wait=False, cancel_futures=True)

    def _backend(self, settings: Settings) -> FindingRow:
        if Pool.clock() > self._deadline - _STARTING_SECONDS:
            return FindingRow(check=settings.backend, verdict=DoctorVerdict.SKIPPED, reason=answers.LATE)
        try:
            with Pool() as pool:
                return answers.of_backend(
                    pool, self.launch, pool.resolve_settings(self.launch, settings).settings, self._deadline
                )
        except UsageError as error:
            return FindingRow(check=settings.backend, verdict=DoctorVerdict.FAIL, reason=str(error))

    def has_failed(self, result: DoctorResult) -> bool:
        return any(row.verdict == DoctorVerdict.FAIL for row in result.rows)


def _on(settings: Settings, row: FindingRow) -> FindingRow:
    return msgspec.structs.replace(row, device=settings.device)
