"""Makes each category's `run_<category>_operators_benchmarks`, the function that MXNet OpPerf has for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def category_runner(category: str | None) -> Callable[..., dict[str, list[dict[str, Any]]]]:
    """Return the function that times a category, or the whole catalogue if `category` is None."""

    def run_benchmarks(
        ctx: object = None,
        dtype: object = "float32",
        profiler: str = "native",
        int64_tensor: str = "off",
        warmup: int | None = None,
        runs: int | None = None,
        **options: Any,
    ) -> dict[str, list[dict[str, Any]]]:
        from benchmark.utils._running import run_catalogue  # not above: workers import this module too

        return run_catalogue(ctx, dtype, profiler, int64_tensor, warmup, runs, category=category, **options)

    name = f"run_{category}_operators_benchmarks" if category else "run_all_operator_benchmarks"
    run_benchmarks.__name__ = run_benchmarks.__qualname__ = name
    subject = f"the {category} operators" if category else "the whole catalogue"
    run_benchmarks.__doc__ = f"""Time {subject}.

    Returns `{{op: [row, ...]}}` in MXNet OpPerf's shape. Without `warmup` and `runs`, sampling is adaptive.
    `options` are those of `benchmark.run`, such as `preset` and `threads`.
    """
    return run_benchmarks
