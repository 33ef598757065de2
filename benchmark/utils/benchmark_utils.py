"""MXNet OpPerf's functions for timing chosen operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from benchmark.utils._running import run_catalogue, run_inputs

__all__ = ["run_op_benchmarks", "run_performance_test"]

_Operator = str | Callable[..., Any]


def run_performance_test(
    ops: _Operator | Sequence[_Operator],
    inputs: Sequence[Mapping[str, Any]],
    run_backward: bool = True,
    dtype: object = "float32",
    ctx: object = None,
    profiler: str = "native",
    warmup: int | None = None,
    runs: int | None = None,
    **settings: Any,
) -> list[dict[str, list[dict[str, Any]]]]:
    """Time each operator on each of `inputs`, and return one `{op: [row, ...]}` for each operator.

    An operator is one of torch's, a catalogue name, or any function or module. Each input maps parameter names to
    values; for a tensor parameter the value is a shape as a tuple, a `T`, or a real tensor.
    """
    options = {"dtype": dtype, "ctx": ctx, "profiler": profiler, "warmup": warmup, "runs": runs, **settings}
    options["passes"] = "both" if run_backward else "forward"
    operators = [ops] if isinstance(ops, str) or callable(ops) else list(ops)
    return [run_inputs(op, inputs, options) for op in operators]


def run_op_benchmarks(
    ops: Iterable[str],
    dtype: object = "float32",
    ctx: object = None,
    profiler: str = "native",
    int64_tensor: str = "off",
    warmup: int | None = None,
    runs: int | None = None,
    **options: Any,
) -> dict[str, list[dict[str, Any]]]:
    """Time the default cases of the named operators. `ops` may be what `op_registry_utils` returns."""
    names = [ops] if isinstance(ops, str) else list(ops)
    if not names:  # an empty selection would mean the whole catalogue
        return {}
    return run_catalogue(ctx, dtype, profiler, int64_tensor, warmup, runs, op=names, **options)
