"""The `onnxruntime` backend: exports to ONNX, and times `session.run` on NumPy arrays, on the CPU."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from benchmark.backends import compiled, exporting, store
from benchmark.backends.interface import (
    Arguments,
    Backend,
    Lowered,
    LoweringRequest,
    as_array,
    require_dense_inference,
    require_packages,
)
from benchmark.base.errors import Unsupported, one_line, unknown
from benchmark.base.worker.torch_private import tree_tensors

_NAME = "onnxruntime"
_PACKAGES = ("onnxruntime", "onnx", "onnxscript")
_LEVELS = {"off": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
# Its threads spin between the nodes of a run, as usual, but rest once the run returns.
_DEFAULTS = {"optimize": "all", "session.force_spinning_stop": 1}
_ONLY_FATAL = 4  # the level of logging that prints only fatal errors


def backend(options: Mapping[str, Any]) -> Backend:
    """Return the backend for these options: `dynamic`, `optimize`, and any dotted key of a session's configuration."""
    settings = _DEFAULTS | dict(options)
    dynamic = compiled.pop_dynamic(settings)
    for key in settings:
        if key != "optimize" and "." not in key:
            raise unknown("ONNX Runtime option", key, ["dynamic", "optimize", "session.KEY"])
    if settings["optimize"] not in _LEVELS:
        raise unknown("level of optimisation", settings["optimize"], _LEVELS)

    def lower(request: LoweringRequest) -> Lowered:
        require_packages(_NAME, *_PACKAGES)
        require_dense_inference(_NAME, request)
        if request.device != "cpu":
            raise Unsupported(f"the {_NAME} backend runs only on the CPU; use --ctx cpu")
        if request.mutates:
            raise Unsupported("ONNX has no in-place operators; time the out-of-place form")
        for tensor in tree_tensors(request.examples[0]):
            as_array(_NAME, tensor)
        return exporting.lower_ahead_of_time(_NAME, request, lambda program: _build(program, settings), dynamic)

    return lower


def _build(program: Any, settings: Mapping[str, Any]) -> Lowered:
    """Convert an exported program to ONNX, or find that in the cache, and open a session on it."""
    import onnxruntime

    formats = {node.kwargs.get("memory_format") for node in program.graph.output_node().all_input_nodes}
    if formats & {torch.channels_last, torch.channels_last_3d}:
        raise Unsupported("ONNX has no memory formats, so it would leave this conversion out; use another backend")
    count = len(program.graph_signature.user_inputs)
    names = [f"input_{number}" for number in range(count)]

    def make(path: Path) -> None:
        try:
            converted = torch.onnx.export(program, input_names=names, dynamo=True, verbose=False)
        except Exception as error:
            raise Unsupported(f"this cannot be converted to ONNX ({_root_cause(error)}); use another backend") from None
        assert converted is not None
        converted.save(path)

    versions = [str(torch.__version__), *(importlib.metadata.version(package) for package in _PACKAGES[1:])]
    path, cached = store.fetch("onnx", (exporting.cache_content(program), versions), "model.onnx", make)
    try:
        session = onnxruntime.InferenceSession(str(path), _session_options(settings), ["CPUExecutionProvider"])
    except Exception as error:
        raise Unsupported(f"{_NAME} cannot run this ({_root_cause(error)}); use another dtype or backend") from None
    used = {item.name for item in session.get_inputs()}
    outputs = [item.name for item in session.get_outputs()]

    def convert(arguments: Arguments) -> Arguments:
        tensors = zip(names, exporting.distinct_tensors(arguments), strict=True)
        # ONNX Runtime has no strides, and would copy an input that is not contiguous in every call.
        return outputs, {name: as_array(_NAME, tensor.contiguous()) for name, tensor in tensors if name in used}

    if any(re.search("bfloat16|float8|complex", item.type) for item in session.get_outputs()):
        raise Unsupported(f"{_NAME} returns NumPy arrays, which lack this dtype; use float16 or float32")
    options = {**settings, "threads": torch.get_num_threads(), "version": onnxruntime.__version__}
    return Lowered(session.run, convert, options=options, cached=cached)


def _session_options(settings: Mapping[str, Any]) -> Any:
    """Return ONNX Runtime's `SessionOptions` for these settings, with as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
    options.log_severity_level = _ONLY_FATAL
    level = f"ORT_{_LEVELS[settings['optimize']]}"
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    for key, value in settings.items():
        if "." in key:
            options.add_session_config_entry(key, str(int(value) if isinstance(value, bool) else value))
    return options


def _root_cause(error: BaseException) -> str:
    """Return the first line of an error's innermost cause, without colours and ONNX Runtime's prefixes."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : |Load model from \S+ failed:", "", str(error))
    return one_line(text.strip().partition("\n")[0], 200)
