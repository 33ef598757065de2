"""The `aoti` backend: AOTInductor compiles an exported graph into a package, which `aoti_load_package` runs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from benchmark.backends import exporting, inductor, store, toolchain
from benchmark.backends.interface import Backend, Lowered, LoweringRequest, require_dense_inference
from benchmark.base.worker import torch_private


def backend(options: Mapping[str, Any]) -> Backend:
    """Return the backend for these options, which are Inductor's and `dynamic`."""
    config, dynamic = inductor.read_options(options)

    def lower(request: LoweringRequest) -> Lowered:
        require_dense_inference("aoti", request)
        return exporting.lower_ahead_of_time("aoti", request, lambda program: _build(program, request, config), dynamic)

    return lower


def _build(program: Any, request: LoweringRequest, config: Mapping[str, Any]) -> Lowered:
    """Compile an exported program into a package, or find that in the cache, and load it."""
    from benchmark.backends import inductor_start  # noqa: F401  (torch loads a package with modules it never imports)

    def make(path: Path) -> None:
        try:
            torch_private.inductor.aoti_compile_and_package(
                program, package_path=str(path), inductor_configs=dict(config)
            )
        except Exception as error:
            raise toolchain.missing_compiler(error) or error from None

    toolchain.remember_probes()  # both compiling and loading probe
    settings = {
        key: value for key, value in torch_private.inductor_config.save_config_portable().items() if _is_plain(value)
    }
    processor = torch.cuda.get_device_name(request.device) if request.device.startswith("cuda") else None
    machine = (toolchain.identity(), torch.backends.cpu.get_cpu_capability(), processor, torch.get_num_threads())
    content = (exporting.cache_content(program), settings, config, machine)
    path, cached = store.fetch("aoti", content, "model.pt2", make)
    model = torch_private.inductor.aoti_load_package(str(path))
    return Lowered(
        model,
        exporting.distinct_tensors,
        options=inductor.options_in_force(config) | {"cpp_wrapper": True},
        cached=cached,
    )


def _is_plain(value: object) -> bool:
    """Return whether a setting can be part of a cache key. Other values do not print the same in every process."""
    return value is None or isinstance(value, int | float | str)
