"""Reads a GPU's clocks, its temperature and its other users from NVIDIA's management library (NVML)."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

# A GPU counts as throttled below this share of its highest clock, as in nvbench. A large matrix product meets the power
# limit on any GPU, but stays above this.
_THROTTLED = 0.75
IDLE = "idleness"  # the one reason for a low clock that opperf infers itself
# NVML's reasons for a low clock, in the words that are saved.
_REASONS = {
    "SwPowerCap": "power limit",
    "SwThermalSlowdown": "temperature",
    "HwThermalSlowdown": "temperature",
    "HwPowerBrakeSlowdown": "power supply",
    "HwSlowdown": "hardware",
}


class GpuState(NamedTuple):
    """A GPU's condition at one moment. A field is None if this GPU does not report it."""

    sm_mhz: int | None  # the clock of its streaming multiprocessors
    most_sm_mhz: int | None  # the highest that this clock can be
    memory_mhz: int | None
    temperature_c: int | None
    reasons: tuple[str, ...]  # for a lower clock, other than the user's own setting
    other_processes: int

    def noting_idleness(self, warm_mhz: int | None) -> GpuState:
        """Return the state with idleness as a reason, if the clock lies far below the one that it has under load."""
        is_idle = self.sm_mhz and warm_mhz and self.sm_mhz < _THROTTLED * warm_mhz and not self.reasons
        return self._replace(reasons=(IDLE,)) if is_idle else self

    @property
    def is_throttled(self) -> bool:
        """True if the clock is well below its highest, for a reason other than the user's own setting."""
        return bool(self.reasons and self.sm_mhz and self.most_sm_mhz and self.sm_mhz < _THROTTLED * self.most_sm_mhz)


@cache
def _handle(uuid: str) -> Any:
    """Return NVML's handle for a GPU, or None if NVML cannot find it.

    It goes by the UUID, since NVML numbers GPUs without regard to CUDA_VISIBLE_DEVICES.
    """
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.removeprefix('GPU-')}")
    except pynvml.NVMLError:
        return None


def read_state(uuid: str, own_pids: Collection[int]) -> GpuState | None:
    """Return a GPU's present state, or None without NVML. `own_pids` are opperf's processes that use the GPU."""
    import pynvml

    if (handle := _handle(uuid)) is None:
        return None

    def read(function: Callable[..., Any], *arguments: int) -> Any:
        try:
            return function(handle, *arguments)
        except pynvml.NVMLError:
            return None

    sm_mhz = read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)
    bits = read(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or read(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
    reasons = [text for name, text in _REASONS.items() if (bits or 0) & getattr(pynvml, f"nvmlClocksEventReason{name}")]
    pids = [process.pid for process in read(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()]
    # In a container the library gives the host's process ids, and then any of them may be opperf's.
    own = sum(pid in own_pids for pid in pids) or len(own_pids)
    return GpuState(
        sm_mhz,
        read(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
        read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
        read(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        tuple(dict.fromkeys(reasons)),
        max(len(pids) - own, 0),
    )
