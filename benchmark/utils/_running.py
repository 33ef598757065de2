"""The work behind MXNet OpPerf's functions: takes inputs as OpPerf does, and returns results in its shape."""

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

Rows = dict[str, list[dict[str, Any]]]  # OpPerf's shape of results: each operator's rows, by its name


def run_catalogue(
    ctx: object, dtype: object, profiler: str, int64_tensor: str, warmup: int | None, runs: int | None, **options: Any
) -> Rows:
    """Time the part of the catalogue that `options` chooses. They are those of `benchmark.run`."""
    given = {"ctx": ctx, "dtype": dtype, "profiler": profiler, "int64_tensor": int64_tensor, **options}
    return by_operator(api.run(warmup=warmup, runs=runs, **given)._to_result())


def run_inputs(op: str | Callable[..., Any], inputs: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> Rows:
    """Time one operator on each of `inputs`, and return a row for each, which holds that input as it was given."""
    if isinstance(inputs, Mapping) or not all(isinstance(arguments, Mapping) for arguments in inputs):
        raise UsageError('inputs must be a list of dictionaries, such as [{"input": (1024, 1024)}]')
    objects = Objects(as_opperf=True)
    name = op if isinstance(op, str) else objects.function(op)
    function = None if isinstance(op, str) else op
    texts = [str(objects.call(name, *bind(function, name, arguments))) for arguments in inputs]
    command = Run.read(options, calls=tuple(texts), objects=objects)
    if len(command.requested_settings) > 1:
        raise UsageError("run_performance_test takes one value for each setting; benchmark.run takes lists")
    rows = dict(zip(dict.fromkeys(texts), command.perform().rows, strict=True))
    short_name = re.sub(r"^(torch\.(ops\.)?|nn\.functional\.|Tensor\.|user\.)+", "", name).replace("lambda_", "lambda")
    return {short_name: [opperf_row(rows[text], short_name, given) for text, given in zip(texts, inputs, strict=True)]}
