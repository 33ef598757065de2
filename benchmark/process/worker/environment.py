"""Describes the software and hardware that a result was measured on, with no host name, user name or path."""

from __future__ import annotations

import os
import platform
import re
from typing import Any

import torch

from benchmark.base.secrets import may_be_secret
from benchmark.base.settings import Settings
from benchmark.process import cgroups
from benchmark.process.worker import host
from benchmark.process.worker.devices import device_for

# The environment variables that can change a time.
_VARIABLES = re.compile(
    r"(G?OMP|KMP|MKL|MKLDNN|DNNL|ONEDNN|OPENBLAS|MALLOC|TCMALLOC|MIMALLOC|ATEN|CUBLAS|TORCHINDUCTOR|TORCHDYNAMO)_\w+"
    r"|PYTORCH_\w*ALLOC_CONF|CUDA_(LAUNCH_BLOCKING|MODULE_LOADING)|NVIDIA_TF32_OVERRIDE|THP_MEM_ALLOC_ENABLE"
    r"|GLIBC_TUNABLES|LD_PRELOAD"
)
_NAMES_A_PATH = re.compile(r"DIR|PATH|ROOT")


def describe(settings: Settings) -> dict[str, Any]:
    """Return the environment that is saved with results, for settings that have been resolved."""
    assert settings.device is not None
    build = torch.__config__.show()
    return {
        "torch": str(torch.__version__),
        "torch_commit": torch.version.git_version,
        "torch_build": [line.strip(" -") for line in build.splitlines()[1:] if line.strip() and "=" not in line],
        "torch_cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "system": f"{platform.system()} {platform.machine()} {' '.join(platform.libc_ver())}".strip(),
        "cpu": host.cpu_name(),
        "cpu_model": host.cpu_model(),
        "instruction_sets": host.instruction_sets(),
        "cores": host.usable_cores(),
        **({"cpu_quota": quota} if (quota := cgroups.cpu_quota()) else {}),
        "cache_bytes": host.last_level_cache_bytes(),
        "memory_gb": round(host.total_bytes() / 1e9),
        "huge_pages": host.huge_pages(),
        "gpu": device_for(settings.device).describe(),
        "threads": settings.threads,
        "allocator": settings.allocator,
        "variables": _variables(),
    }


def _variables() -> dict[str, str]:
    """Return the variables that can change a time, with only the last part of any path."""
    names = [name for name in sorted(os.environ) if _VARIABLES.fullmatch(name) and not _NAMES_A_PATH.search(name)]
    values = {name: re.sub(r"[^\s:;,=]*/", "", os.environ[name]) for name in names}
    return {name: value for name, value in values.items() if not may_be_secret(name, value)}
