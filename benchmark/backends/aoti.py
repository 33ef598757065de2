"""AOTInductor: an exported graph, compiled into a package and called as `aoti_load_package` returns it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from benchmark.backends import exporting, inductor, store, toolchain
from benchmark.backends.interface import Backend, Lowered, LoweringRequest, require_plain
from benchmark.base.worker import torch_private


def backend(options: Mapping[str, Any]) -> Backend:
    config, dynamic = inductor.checked(options)

    def lower(request: LoweringRequest) -> Lowered:
        require_plain("aoti", request)
        return exporting.ahead_of_time("aoti", request, lambda program: _build(program, request, config), dynamic)

    return lower


def _build(program: Any, request: LoweringRequest, config: Mapping[str, Any]) -> Lowered:
    from benchmark.backends import inductor_start  # noqa: F401  (torch loads a package with modules it never imports)

    def make(path: Path) -> None:
        try:
            torch_private.inductor.aoti_compile_and_package(
                program, package_path=str(path), inductor_configs=dict(config)
            )
        except Exception as error:
            raise toolchain.lacking(error) or error from None

    toolchain.remember_probes()  # both compiling and loading probe
    settings = {
        key: value for key, value in torch_private.inductor_config.save_config_portable().items() if _is_plain(value)
    }
    processor = torch.cuda.get_device_name(request.device) if request.device.startswith("cuda") else None
    machine = (toolchain.identity(), torch.backends.cpu.get_cpu_capability(), processor, torch.get_num_threads())
    content = (exporting.cache_content(program), settings, config, machine)
    path, cached = store.fetch("aoti", content, "model.pt2", make)
    model = torch_private.inductor.aoti_load_package(str(path))
    return Lowered(model, exporting.inputs_of, options=inductor.in_force(config) | {"cpp_wrapper": True}, cached=cached)


def _is_plain(value: object) -> bool:
    """Other settings do not read the same in every process."""
    return value is None or isinstance(value, int | float | str)
