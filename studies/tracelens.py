"""Runs `parse` and AMD's TraceLens on the same GPU traces, and compares their answers, their time and their memory.

    git clone https://github.com/AMD-AGI/TraceLens build/TraceLens
    python -m venv build/tracelens && build/tracelens/bin/pip install build/TraceLens
    cd build/TraceLens/tests/traces
    python $OPPERF/studies/tracelens.py --python ../../../tracelens/bin/python --warm-up h100/gaunernst*.gz .

Each tool runs in a fresh process, with its default options, and writes its tables as CSV. It first reads a small trace,
so that the time that is shown has no imports. Differences are from TraceLens, and in brackets from a plain count.
A trace that has a folder `capture_traces` beside it is also parsed with that, to see how much of its graphs' time gets
an operator.
"""

import argparse
import csv
import gzip
import json
import statistics
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from parse_speed import OURS, measure

import benchmark
from benchmark.dumps import reading, roofline

THEIRS = "from TraceLens.Reporting.generate_perf_report_pytorch import generate_perf_report_pytorch as report"
OUR_CALL = "parse({trace!r}, output={folder!r} + '/ours.csv')"
THEIR_CALL = "report({trace!r}, output_csvs_dir={folder!r})"
LAUNCHES = ("cuda_runtime", "cuda_driver")
KERNELS = ("kernel", "gpu_memcpy", "gpu_memset")
PRODUCT_SHEETS = ("GEMM", "SDPA_fwd", "SDPA_bwd", "CONV_fwd", "CONV_bwd")


def sheet(folder, name):
    path = folder / f"{name}.csv"
    csv.field_size_limit(10**9)
    return list(csv.DictReader(path.open(encoding="utf-8"))) if path.exists() else []


def their_gflop(folder):
    totals = Counter()
    for name in PRODUCT_SHEETS:
        for row in sheet(folder, name):
            totals[row["name"]] += float(row["GFLOPS_first"] or 0) * int(row["name_count"])
    return totals


def our_gflop(path):
    events, attribution = reading.read(path, reading.DumpOptions()).trace
    work = roofline.count_work(events, attribution, None)
    totals = Counter()
    for call, flops in zip(work.calls, work.flops, strict=True) if work else ():
        totals[events.name_of(call)] += flops / 1e9
    return totals


def difference(ours, theirs):
    return f"{ours / theirs - 1:+.2%}" if theirs else "none" if not ours else "only ours"


def replayed_share(path):
    """Return the share of the graphs' time that their captures give to operators, or None without captures."""

    def unowned_us(**options):
        rows = benchmark.parse(path, **options).rows
        graphs = [row for row in rows if row["op"].startswith("(graph")]
        return sum(row[name]["device_us"] for row in graphs for name in ("forward", "backward") if row[name])

    captures = path.parent / "capture_traces"
    return 1 - unowned_us(capture=captures) / unowned_us() if captures.is_dir() else None


def counted_plainly(path):
    """Return the busy and the idle µs of the kernels, copies and fills that the profile launched, by a simple loop."""
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    launched = {event["args"].get("correlation") for event in events if event.get("cat") in LAUNCHES}
    kernels = [event for event in events if event.get("cat") in KERNELS]
    spans = sorted(
        (k["ts"], k["ts"] + k["dur"]) for k in kernels if k["args"]["correlation"] in launched or not launched
    )
    busy = reach = 0
    for start, end in spans:
        busy += max(end - max(start, reach), 0)
        reach = max(reach, end)
    return busy, reach - spans[0][0] - busy


def compare(path, warm_up, python, folder):
    """Print one row of the table. Return how many times as fast `parse` was, once loaded and as a whole process."""
    costs = []
    for imports, call, interpreter in ((OURS, OUR_CALL, sys.executable), (THEIRS, THEIR_CALL, python)):
        first = call.format(trace=str(warm_up), folder=str(folder / "first"))
        (folder / "first").mkdir(exist_ok=True)
        costs.append(
            measure(f"{imports}; {first}", call.format(trace=str(path), folder=str(folder)), python=interpreter)
        )
    ours, theirs = costs
    (device,) = benchmark.parse(path).header["timeline"]
    times = {row["type"]: float(row["time ms"]) * 1000 for row in sheet(folder, "gpu_timeline")}
    our_flops, their_flops = our_gflop(path), their_gflop(folder)
    counted_by_both = [name for name in their_flops if our_flops[name] and their_flops[name]]
    worst = max(counted_by_both, key=lambda name: abs(our_flops[name] / their_flops[name] - 1), default=None)
    share = replayed_share(path)
    busy_us, idle_us = counted_plainly(path)
    cells = [
        "/".join(path.parts[-2:])[:44],
        f"{difference(device['busy_us'], times['busy_time'])} ({difference(device['busy_us'], busy_us)})",
        f"{difference(device['idle_us'], times['idle_time'])} ({difference(device['idle_us'], idle_us)})",
        difference(device["exposed_communication_us"], times["exposed_comm_time"]),
        f"{difference(our_flops[worst], their_flops[worst])} ({worst})" if worst else "",
        ", ".join(name for name in their_flops if their_flops[name] and not our_flops[name]),
        "" if share is None else f"{share:.1%}",
        f"{ours.seconds:.2f} s, {theirs.seconds:.1f} s",
        f"{ours.peak_mb:.0f} MB, {theirs.peak_mb:.0f} MB",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return theirs.seconds / ours.seconds, theirs.process_seconds / ours.process_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", type=Path, nargs="+", help="traces, or folders that hold them")
    parser.add_argument("--python", required=True, help="an interpreter that can import TraceLens")
    parser.add_argument("--warm-up", type=Path, required=True, help="a small trace that each tool reads first")
    arguments = parser.parse_args()
    paths = [path for given in arguments.traces for path in (sorted(given.rglob("*.json.gz")) or [given])]
    warnings.simplefilter("ignore")
    print("| trace | busy | idle | exposed | products' FLOPs, at worst | only theirs | replays | time | memory |")
    ratios = []
    for path in paths:
        if "capture_traces" not in path.parts:
            with tempfile.TemporaryDirectory() as folder:
                ratios.append(compare(path, arguments.warm_up, arguments.python, Path(folder)))
    for name, some in zip(
        ("once loaded", "as whole processes, with the warm-up"), zip(*ratios, strict=True), strict=True
    ):
        print(f"Times as fast, {name}: {min(some):.1f} to {max(some):.1f}, median {statistics.median(some):.1f}")


if __name__ == "__main__":
    main()
