"""Runs on behalf of MXNet OpPerf's functions: its way to give inputs, and its shape of results."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmark import api
from benchmark.base.errors import UsageError
from benchmark.commands.run.command import Run
from benchmark.commands.shared.objects import Objects
from benchmark.results.exports.opperf import by_operator, opperf_row
from benchmark.worker.signatures import bind

Rows = dict[str, list[dict[str, Any]]]


def run_catalogue(
    ctx: object, dtype: object, profiler: str, int64_tensor: str, warmup: int | None, runs: int | None, **options: Any
) -> Rows:
    given = {"ctx": ctx, "dtype": dtype, "profiler": profiler, "int64_tensor": int64_tensor, **options}
    return by_operator(api.run(warmup=warmup, runs=runs, **given)._to_result())


def run_inputs(op: str | Callable[..., Any], inputs: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> Rows:
    """One row for each of `inputs`, which it holds as given."""
    if isinstance(inputs, Mapping) or not all(isinstance(one, Mapping) for one in inputs):
        raise UsageError('inputs must be a list of dictionaries, such as [{"input": (1024, 1024)}]')
    objects = Objects(as_opperf=True)
    name, function = (op, None) if isinstance(op, str) else (objects.function(op), op)
    texts = [str(objects.call(name, *bind(function, name, one))) for one in inputs]
    command = Run.read(options, calls=tuple(texts), objects=objects)
    if len(command.asked) > 1:
        raise UsageError("run_performance_test takes one value for each setting; benchmark.run takes lists")
    rows = dict(zip(dict.fromkeys(texts), command.perform().rows, strict=True))
    short = re.sub(r"^(torch\.(ops\.)?|nn\.functional\.|Tensor\.|user\.)+", "", name).replace("lambda_", "lambda")
    return {short: [opperf_row(rows[text], short, given) for text, given in zip(texts, inputs, strict=True)]}
