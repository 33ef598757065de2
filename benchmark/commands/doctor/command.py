"""The command `doctor`: it inspects the machine, times known answers on each device, and tries each backend."""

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

_ON_ANY_DEVICE = ("inductor", "native", "aoti")  # backends to try
_ON_A_CPU = ("numpy", "onnxruntime")  # backends to try there as well
_ENDING_SECONDS = 2  # of the budget are kept for ending the workers and writing the result
_STARTING_SECONDS = 5  # with less than this left, no worker is started for a backend


class Doctor(VerboseOptions, LoadOptions):
    """Says whether this machine can be measured, and what to change. It runs known answers on each device.

    opperf doctor
    opperf doctor --ctx gpu(1) --budget 300 -o doctor.json
    """

    heading = "what to measure"
    without = tuple(name for name in SETTINGS if name != "device")
    setting_help = {"device": "Check only this device, such as cpu or gpu(1) (default: the CPU and each accelerator)."}

    budget: float = option(
        55.0, "Spend at most this many seconds, and skip the checks that are not done by then.", "SECONDS", seconds
    )

    @property
    def launch(self) -> Launch:
        return Launch(load=(*self.load, answers.MODULE))

    def execute(self) -> DoctorResult:
        self._result = DoctorResult(created=now())
        self._deadline = Pool.clock() + self.budget - _ENDING_SECONDS
        with Pool() as pool:
            usual = pool.resolve_settings(self.launch, Settings("cpu", threads=1))
            cores = usual.environment["cores"] or 1
            rows = [machine.other_work(cores), machine.quota(cores), *machine.clocks(), *machine.tools(usual.settings)]
            named = [requested.device for requested in self.requested_settings if requested.device]
            devices = named or ["cpu", *usual.accelerators]
            resolved = [pool.resolve_settings(self.launch, Settings(device, threads=1)).settings for device in devices]
            with progress(self.progress_label("timing known answers"), len(resolved)) as advance:
                for settings in resolved:
                    rows += self._check_device(pool, settings)
                    advance(1)
        rows += self._check_backends(resolved, cores)
        self._result.rows = rows
        return self._result

    def _check_device(self, pool: Pool, settings: Settings) -> list[FindingRow]:
        """Time the known answers on one device. Return their findings, after one on the noise or the GPU's state."""
        before = pool.gpu_state(self.launch, settings)
        try:
            rows, records = answers.check_timing(pool, self.launch, settings, self._deadline)
        except UsageError as error:
            rows, records = [FindingRow(check="start", verdict=DoctorVerdict.FAIL, reason=str(error))], []
        if settings.device == "cpu":
            passes = [record.passes["forward"] for record in records]
            rows.insert(0, machine.noise([piece.reference_us for measured in passes for piece in measured.slices]))
        else:
            rows.insert(0, machine.gpu(before, [state for record in records for state in record.gpu_states]))
        self._result.add_environment(pool.environment(self.launch, settings))
        return [_with_device(settings, row) for row in rows]

    def _check_backends(self, resolved: Sequence[Settings], cores: int) -> list[FindingRow]:
        """Try each backend on the first device of each type, side by side. Accelerators come first."""
        firsts = {str(settings.device).partition(":")[0]: settings for settings in reversed(resolved)}.values()
        wanted = []
        for settings in firsts:
            names = (*_ON_A_CPU, *_ON_ANY_DEVICE) if settings.device == "cpu" else _ON_ANY_DEVICE
            wanted += [replace(settings, backend=name) for name in names]
        wanted.sort(
            key=lambda settings: (settings.device == "cpu", settings.backend == "aoti", settings.backend != "inductor")
        )
        threads = ThreadPoolExecutor(cores)
        try:
            with progress(self.progress_label("trying backends"), len(wanted)) as advance:
                rows = []
                for settings, row in zip(wanted, threads.map(self._check_backend, wanted), strict=True):
                    rows.append(_with_device(settings, row))
                    advance(1)
            return rows
        finally:
            self._deadline = 0
            threads.shutdown(wait=False, cancel_futures=True)

    def _check_backend(self, settings: Settings) -> FindingRow:
        """Try one backend in a pool of its own, if there is time, and return the finding."""
        if Pool.clock() > self._deadline - _STARTING_SECONDS:
            return FindingRow(check=settings.backend, verdict=DoctorVerdict.SKIPPED, reason=answers.LATE)
        try:
            with Pool() as pool:
                return answers.check_backend(
                    pool, self.launch, pool.resolve_settings(self.launch, settings).settings, self._deadline
                )
        except UsageError as error:
            return FindingRow(check=settings.backend, verdict=DoctorVerdict.FAIL, reason=str(error))

    def has_failed(self, result: DoctorResult) -> bool:
        return any(row.verdict == DoctorVerdict.FAIL for row in result.rows)


def _with_device(settings: Settings, row: FindingRow) -> FindingRow:
    """Return the finding with the device that it is about."""
    return msgspec.structs.replace(row, device=settings.device)
