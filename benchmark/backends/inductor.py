"""The `inductor` backend: `torch.compile`'s default compiler, with any of its options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from benchmark.backends import compiled
from benchmark.backends.interface import Backend, Lowered, LoweringRequest
from benchmark.base.errors import UsageError, one_line, unknown
from benchmark.base.vocabulary import Flag
from benchmark.base.worker import torch_private

# Recorded even when they are not named, because environment variables can switch them on.
_ALWAYS_RECORDED = ("freezing", "max_autotune", "cpp_wrapper")


def backend(options: Mapping[str, Any]) -> Backend:
    """Return the backend for these options. It flags a result for which Inductor generated no kernel."""
    config, dynamic = read_options(options)

    def lower(request: LoweringRequest) -> Lowered:
        metrics = torch_private.inductor_metrics
        wrapper = compiled.with_graph_count(torch_private.InductorWrapper)(None, config, dynamic)
        kernels_before = metrics.generated_kernel_count
        # Dynamo reads `freezing` before Inductor is given its options.
        with torch_private.inductor_config.patch(config):
            lowered = compiled.compile_with(wrapper, request, {"dynamic": dynamic, **options_in_force(config)})
        if wrapper.graphs and metrics.generated_kernel_count == kernels_before:
            return replace(lowered, flags=[*lowered.flags, Flag.NO_KERNEL])
        return lowered

    return lower


def read_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """Return Inductor's settings, with `mode` expanded into those that it stands for, and the option `dynamic`.

    Raises UsageError for a wrong name or type.
    """
    config = dict(options)
    dynamic = compiled.pop_dynamic(config)
    if not config:
        return {}, dynamic
    modes = torch_private.inductor.list_mode_options()
    if (mode := config.pop("mode", "default")) not in modes:
        raise unknown("Inductor mode", mode, modes)
    known = torch_private.inductor.list_options()
    for key in config:
        if key not in known:
            raise unknown("Inductor option", key, ["dynamic", "mode", *known])
    try:
        return torch_private.InductorWrapper(mode, config, False).config, dynamic
    except RuntimeError as error:
        raise UsageError(f"wrong Inductor option: {one_line(error)}") from None


def options_in_force(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are saved with a result: the given ones, and those that are always recorded."""
    return {key: getattr(torch_private.inductor_config, key) for key in _ALWAYS_RECORDED} | dict(config)
