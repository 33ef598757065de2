"""Does `minimize` find a slowdown planted at a random node of a 300-node graph, and nothing where there is none?

    python studies/minimize_planted.py FILE --trials 20 --controls 6
    python studies/minimize_planted.py FILE > results/MACHINE/minimize-planted.md

This file is also what the workers load. No two nodes of its model are alike, so nothing is saved on identical blocks.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

NODES, BLOCK, WIDTH, ROWS = 300, 5, 128, 64
SLOWDOWN = 0.2
_STEP = 1e-6  # each node has a scalar of its own, by which a backend knows it


def mark(node: int) -> float:
    return 0.5 + node * _STEP


class Net(nn.Module):
    """Residual blocks in one flat module, which gives the search no hint of where to cut."""

    def __init__(self) -> None:
        super().__init__()
        blocks = range(NODES // BLOCK)
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / WIDTH**0.5 for _ in blocks)
        self.biases = nn.ParameterList(torch.randn(WIDTH) for _ in blocks)

    def forward(self, x: Tensor) -> Tensor:
        for first, weight, bias in zip(range(0, NODES, BLOCK), self.weights, self.biases, strict=True):
            y = nn.functional.leaky_relu(torch.addmm(bias, x, weight, beta=mark(first)), mark(first + 1))
            x = torch.add(x, (y - mark(first + 2)) * mark(first + 3), alpha=mark(first + 4))
        return x


def net() -> tuple[nn.Module, tuple[Tensor]]:
    return Net(), (torch.randn(ROWS, WIDTH),)


def plain(graph: fx.GraphModule, examples: Any) -> Callable[..., Any]:
    return graph.forward


def also_plain(graph: fx.GraphModule, examples: Any) -> Callable[..., Any]:
    return graph.forward


def spin(tensor: Tensor, nanoseconds: int) -> None:
    end = time.perf_counter_ns() + nanoseconds
    while time.perf_counter_ns() < end:
        pass


def slow(graph: fx.GraphModule, examples: Any, options: dict[str, int]) -> Callable[..., Any]:
    for node in list(graph.graph.nodes):
        if mark(options["at"]) in [item for item in (*node.args, *node.kwargs.values()) if isinstance(item, float)]:
            with graph.graph.inserting_after(node):
                graph.graph.call_function(spin, (node, options["us"] * 1000))
    graph.recompile()
    return graph.forward


def measure(file: Path, trials: int, controls: int) -> None:
    """Appends a record for each search."""
    from benchmark.commands.minimize.command import Minimize
    from benchmark.commands.minimize.minimizer import Minimizer
    from benchmark.commands.shared.ranges.captured import CapturedModel
    from benchmark.commands.shared.ranges.trials import RangeTrials
    from benchmark.results.views.common import machine

    me = Path(__file__).stem
    command = Minimize.read({"model": f"{me}.net", "backend": "eager", "load": __file__, "ctx": "cpu", "threads": 1})
    with command.capture() as first, file.open("a") as records:
        assert len(first.graph.nodes) == NODES
        ours, (environment,) = first.trials, first.result.environments.values()
        where = machine(environment)
        model_us = ours.time([first.graph.whole], 20)[0].timing()[0]

        def search(seed: int, names: Sequence[str], **about: Any) -> None:
            ours.pool.retire_workers()
            sides = [replace(ours.sides[0], backend=name) for name in names]
            trials = RangeTrials(ours.pool, ours.launch, sides, ours.origin, replace(ours.plan, seed=seed))
            model = CapturedModel(replace(command, backend=tuple(names)), trials)
            result = Minimizer(model, command.threshold, time.monotonic(), command.budget, False).run("time")
            about |= {"named": [row.range for row in result.rows], "machine": where}
            about |= {"lowerings": result.lowerings, "seconds": result.search_s}
            print(json.dumps(about), file=records, flush=True)

        choice = random.Random(0)
        for seed in range(trials):
            node = choice.randrange(NODES)
            search(seed, ["eager", f"{me}.slow+at={node}+us={round(model_us * SLOWDOWN)}"], planted=node)
        pairs = [(f"{me}.plain", f"{me}.also_plain"), ("eager", f"{me}.plain"), ("eager", "eager")]
        for seed in range(controls):
            backends = pairs[seed % len(pairs)]
            search(seed, backends, backends=", ".join(backends).replace(f"{me}.", ""))


def counts(trial: dict[str, Any]) -> bool:
    first, last = trial["named"][0] if len(trial["named"]) == 1 else (0, -1)
    return first <= trial["planted"] <= last < first + 3 and trial["lowerings"] <= 40


def show(file: Path) -> None:
    from tabulate import tabulate

    def cells(record: dict[str, Any]) -> list[Any]:
        named = "; ".join(f"{first},{last}" for first, last in record["named"])
        return [named or "nothing", record["lowerings"], record["seconds"]]

    records = [json.loads(line) for line in file.read_text().splitlines()]
    trials, controls = ([record for record in records if key in record] for key in ("planted", "backends"))
    lowerings = [trial["lowerings"] for trial in trials]
    print("# minimize on a planted slowdown\n")
    print(f"`studies/minimize_planted.py`. {records[-1]['machine']}. One thread.\n")
    print(
        f"The model has {NODES} nodes, no two alike. A is eager. B is a `torch.compile` backend that runs the graph as"
        f" it is, and spins after one random node for {SLOWDOWN:.0%} of the model's time. A trial counts if the only"
        " range named has at most 3 nodes and holds that one, after at most 40 lowerings. The searches share the"
        " capture, and no lowering.\n"
    )
    print(
        f"**{sum(map(counts, trials))} of {len(trials)}** trials count, with {min(lowerings)} to {max(lowerings)}"
        f" lowerings (median {statistics.median(lowerings):g}). Between backends that run the graph as it is,"
        f" **{sum(bool(one['named']) for one in controls)} of {len(controls)}** searches named a range.\n"
    )
    headings = ["named", "lowerings", "seconds"]
    lines = [[trial["planted"], *cells(trial), "yes" if counts(trial) else "no"] for trial in trials]
    print(tabulate(lines, ["planted at", *headings, "counts"], "pipe", disable_numparse=True), end="\n\n")
    lines = [[control["backends"], *cells(control)] for control in controls]
    print(tabulate(lines, ["backends", *headings], "pipe", disable_numparse=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--trials", type=int, default=0)
    parser.add_argument("--controls", type=int, default=0, help="searches between backends that are alike")
    given = parser.parse_args()
    measure(given.file, given.trials, given.controls) if given.trials or given.controls else show(given.file)
