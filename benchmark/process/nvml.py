"""What NVIDIA's management library says of a GPU: its clocks, its temperature, and who else is using it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

# Of the highest clock, as in nvbench. A large product meets the power limit on any GPU, and loses less than this.
_THROTTLED = 0.75
IDLE = "idleness"
_REASONS = {
    "SwPowerCap": "power limit",
    "SwThermalSlowdown": "temperature",
    "HwThermalSlowdown": "temperature",
    "HwPowerBrakeSlowdown": "power supply",
    "HwSlowdown": "hardware",
}


class GpuState(NamedTuple):
    """None for what this GPU does not tell."""

    sm_mhz: int | None
    most_sm_mhz: int | None
    memory_mhz: int | None
    temperature_c: int | None
    reasons: tuple[str, ...]  # for a lower clock, other than the user's own setting
    other_processes: int

    def beside(self, warm_mhz: int | None) -> GpuState:
        """Return the state with idleness as a reason, if the clock lies far below the one that it has under load."""
        is_idle = self.sm_mhz and warm_mhz and self.sm_mhz < _THROTTLED * warm_mhz and not self.reasons
        return self._replace(reasons=(IDLE,)) if is_idle else self

    @property
    def is_throttled(self) -> bool:
        return bool(self.reasons and self.sm_mhz and self.most_sm_mhz and self.sm_mhz < _THROTTLED * self.most_sm_mhz)


@cache
def _handle(uuid: str) -> Any:
    """By its UUID, since the library numbers GPUs without regard to CUDA_VISIBLE_DEVICES."""
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.removeprefix('GPU-')}")
    except pynvml.NVMLError:
        return None


def state_of(uuid: str, own_pids: Collection[int]) -> GpuState | None:
    import pynvml

    if (handle := _handle(uuid)) is None:
        return None

    def ask(function: Callable[..., Any], *arguments: int) -> Any:
        try:
            return function(handle, *arguments)
        except pynvml.NVMLError:
            return None

    sm_mhz = ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)
    bits = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
    reasons = [text for name, text in _REASONS.items() if (bits or 0) & getattr(pynvml, f"nvmlClocksEventReason{name}")]
    pids = [process.pid for process in ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()]
    # In a container the library gives the host's numbers, and then any of them may be ours.
    own = sum(pid in own_pids for pid in pids) or len(own_pids)
    return GpuState(
        sm_mhz,
        ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
        ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
        ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        tuple(dict.fromkeys(reasons)),
        max(len(pids) - own, 0),
    )
