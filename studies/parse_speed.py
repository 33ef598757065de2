"""Measures `parse` on large traces against HolisticTraceAnalysis, and on a live profile against `key_averages()`.

    pip install --target build/hta HolisticTraceAnalysis
    python studies/parse_speed.py --hta build/hta [--seed-trace TRACE]

The traces repeat a real one, with new times and ids for each copy: by default a few training steps of an encoder layer,
recorded here. Every reading runs in a fresh process. Times leave out imports, on both sides; memory is the whole
process's peak.
"""

import argparse
import gzip
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# VmHWM starts anew with each program, where ru_maxrss would carry over this process's own peak.
REPORT = """
import json, re, time
{imports}
start = time.perf_counter()
{work}
seconds = time.perf_counter() - start
print(json.dumps([seconds, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6]))
"""
OURS = "from benchmark import parse; import benchmark.dumps.reading, benchmark.dumps.chrome_trace"
NUMBERED = re.compile(rb'("(?:ts|External id|correlation|Sequence number|id|Ev Idx)": ?|ProfilerStep#)(\d+)')


def training_profile(steps):
    import torch

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, device=device)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(2, 8, 32, device=device)
    with torch.profiler.profile(record_shapes=True) as profile:
        for step in range(steps):
            with torch.profiler.record_function(f"ProfilerStep#{step}"):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
    return profile


def write_trace(seed, path, size):
    """Repeats the seed's events in their own layout until the file has `size` bytes."""
    text = seed.decode()
    opening = re.search(r'"traceEvents":\s*\[', text).end()
    events, closing = json.JSONDecoder().raw_decode(text, opening - 1)
    stamps = [event["ts"] + event.get("dur", 0) for event in events if "ts" in event]
    span = int(max(stamps) - min(event["ts"] for event in events if "ts" in event)) + 1000
    parts = NUMBERED.split(text[opening : closing - 1].rstrip().encode())
    template = b"%d".join(b"".join(parts[at : at + 2]).replace(b"%", b"%%") for at in range(0, len(parts), 3))
    numbers = [
        (int(number), span if b'"ts"' in key else 10 * len(events))
        for key, number in zip(parts[1::3], parts[2::3], strict=True)
    ]
    with open(path, "wb") as file:
        file.write(text[:opening].encode())
        copy = 0
        while file.tell() < size:
            file.write(b"," * (copy > 0) + template % tuple(number + copy * step for number, step in numbers))
            copy += 1
        file.write(text[closing - 1 :].encode())


class Cost(NamedTuple):
    seconds: float  # without the imports
    peak_mb: float
    process_seconds: float


def measure(imports, work, path=None, python=sys.executable):
    environment = os.environ | ({"PYTHONPATH": path} if path else {})
    command = [python, "-c", REPORT.format(imports=imports, work=work)]
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return Cost(*json.loads(done.stdout.splitlines()[-1]), time.perf_counter() - start)


def show(label, path, seconds, peak):
    size = path.stat().st_size / 1e6
    print(f"{label:32} {size:6.0f} MB {seconds:7.2f} s {size / seconds:6.0f} MB/s   peak {peak:5.0f} MB", flush=True)


def files(arguments, folder):
    if arguments.seed_trace:
        seed = arguments.seed_trace.read_bytes()
        seed = gzip.decompress(seed) if seed.startswith(b"\x1f\x8b") else seed
    else:
        training_profile(3).export_chrome_trace(str(folder / "seed.json"))
        seed = (folder / "seed.json").read_bytes()
    cost = []
    for size in arguments.sizes:
        path = folder / "trace.json"
        write_trace(seed, path, size * 1e6)
        runs = [measure(OURS, f"parse({str(path)!r})") for _ in range(arguments.repeats)]
        seconds = statistics.median(run.seconds for run in runs)
        show("parse", path, seconds, max(run.peak_mb for run in runs))
        cost.append(seconds / path.stat().st_size)
        if size == arguments.sizes[0] and arguments.hta:
            load = f"TraceAnalysis(trace_files={{0: {str(path)!r}}}, trace_dir={str(folder)!r})"
            theirs = measure("from hta.trace_analysis import TraceAnalysis", load, arguments.hta)
            show("HolisticTraceAnalysis", path, *theirs[:2])
            print(f"parse is {theirs[0] / seconds:.1f} times as fast (target: 8)")
        if size == arguments.sizes[-1]:
            show("parse --by shape", path, *measure(OURS, f"parse({str(path)!r}, by='shape')")[:2])
    print(f"time a byte, largest over smallest: {cost[-1] / cost[0]:.2f} (linear: 1); memory target: 500 MB at 1 GB")


def live(repeats):
    from benchmark import parse

    parse(training_profile(1))
    for steps in (10, 40):
        ratios = []
        for _ in range(repeats):
            profile = training_profile(steps)  # key_averages() keeps its work, so each pair needs a new profile
            start = time.perf_counter()
            parse(profile)
            middle = time.perf_counter()
            profile.key_averages()
            ours, theirs = middle - start, time.perf_counter() - middle
            ratios.append((theirs / ours, ours, theirs))
        ratio, ours, theirs = sorted(ratios)[len(ratios) // 2]
        print(
            f"live profile of {len(profile.events()):,} events: parse {ours:.3f} s, key_averages() {theirs:.3f} s, "
            f"{ratio:.1f} times as fast (target: 5)"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hta", help="the folder in which HolisticTraceAnalysis is installed")
    parser.add_argument("--seed-trace", type=Path, help="a Kineto trace with shapes, to repeat")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 300, 1000], help="in MB")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files(arguments, Path(folder))
    live(arguments.repeats)


if __name__ == "__main__":
    main()
