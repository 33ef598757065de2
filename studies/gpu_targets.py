"""The targets that `gpu_check.py` holds on an accelerator. Each prints its figures, and exits with 1 if it is missed.

python studies/gpu_targets.py false_alarms --ctx gpu
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from peers import subject

import benchmark
from benchmark.dumps.windows import split_windows
from benchmark.measure.profiles import PROFILED_CALLS
from benchmark.measure.sampling import Rounds
from benchmark.measure.worker import profiling
from benchmark.process.messages import MARKER
from benchmark.process.worker import loading

HERE = Path(__file__).resolve().parent
SIZES = (16, 2**20, 2**26)
PEER_CALLS, PROFILES, IDENTICAL_CASES = 50, 500, 10


def is_near(ours: float, theirs: float, share: float) -> bool:
    return abs(ours / theirs - 1) <= share


def first_rows(where: dict) -> bool:
    """A small and a large call get both times, forward and backward, and no flag of a disturbance."""
    result = benchmark.run("relu(T([16]))", "relu(T([1048576]))", **where)
    print(result)
    passes = [row[name] or {} for row in result.rows for name in ("forward", "backward")]
    flags = {flag for row in result.rows for flag in row["flags"]}
    return all(one.get("best_us") and one.get("op_us") for one in passes) and not flags & {"busy", "shared-gpu"}


def profiled_us(workload) -> float | None:
    """Return the kernels' time of one call, as a round of `run` takes it."""
    profiled = profiling.trace(workload, PROFILED_CALLS)
    if profiled.stand_in:
        return profiled.stand_in.us
    windows = [window for window in split_windows(profiled.records, MARKER)[1:] if not window.has_lost_kernels]
    return statistics.median(window.device_us or 0 for window in windows)


def kernel_times(where: dict) -> bool:
    """The kernels' time lies within 10% of torch.profiler's, and the shortest takes a fifth of do_bench's time."""
    from triton.testing import do_bench

    is_met = True
    print("case, pass: our µs, the profiler's, our seconds over do_bench's")
    for size, direction in ((size, name) for size in SIZES for name in ("forward", "backward")):
        case = subject(f"tanh(T([{size}]))", "cuda")
        case.open(direction)
        profiling.trace(case.workload, 1)  # the profiler's first start takes seconds, once in a process
        start = time.perf_counter()
        ours = statistics.median(profiled_us(case.workload) for _ in range(Rounds().count))
        seconds = time.perf_counter() - start
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            case.workload.time(PEER_CALLS)
        kernels = [event.device_time for event in profile.events() if "tanh" in event.name]
        start = time.perf_counter()
        do_bench(case.workload.call)
        share, theirs = seconds / (time.perf_counter() - start), statistics.median(filter(None, kernels))
        print(f"tanh of {size}, {direction}: {ours:.2f}, {theirs:.2f}, {share:.2f}")
        is_met &= is_near(ours, theirs, 0.1) and (share <= 0.2 or (size, direction) != (SIZES[0], "forward"))
    return is_met


def many_profiles(where: dict) -> bool:
    """None of 500 profiles in one process, with idle time between them, reads under 80% of the first ones."""
    for source in where["load"]:
        loading.load(source)
    case = subject("T([262144]).tanh().exp().neg().abs()", "cuda" if where["ctx"] == "gpu" else where["ctx"])
    case.open("forward")
    times = []
    for _ in range(PROFILES if where["ctx"] == "gpu" else PROFILES // 25):
        times.append(profiled_us(case.workload))
        time.sleep(0.02)
    first = statistics.median(times[:5])
    print(f"{len(times)} profiles: {first:.2f} µs at first, and {min(times):.2f} to {max(times):.2f} in all")
    return min(times) >= 0.8 * first


def passes(reference: str, candidate: str, where: dict, *files: Path, **options) -> bool:
    loaded = where | {"load": [*where["load"], *map(str, files)]}
    result = benchmark.verify(reference, candidate, time=False, **loaded, **options)
    failures = [f"{row['check']}: {row['reason']}" for row in result.rows if row["verdict"] == "fail"]
    print(candidate, "passes" if result.passed else f"does not pass: {failures or result.rows[0]['reason']}")
    return result.passed


def faulting_candidate(where: dict) -> bool:
    """A candidate that faults the device on odd widths fails, and its twin without the fault passes."""
    file, names = HERE.parent / "tests" / "fixtures" / "device_calls.py", ("two_kernels", "faults_on_odd_widths")
    found = [passes("-T([8, 64])", f"device_calls.{name}(T([8, 64]))", where, file, only="shapes") for name in names]
    return found == [True, False]


def triton_candidates(where: dict) -> bool:
    """A right Triton kernel passes, and one that stores without a mask fails."""
    file = HERE.parent / "tests" / "commands" / "verify" / "triton_kernels.py"
    options = {"let": {"x": "T([64, 64])", "w": "T([64])"}, "passes": "forward", "only": "precision,values,shapes"}
    calls = [f"triton_kernels.scale(x, w, {fault!r})" for fault in ("", "write")]
    return [passes("(x * w * 0.5).tanh()", call, where, file, **options) for call in calls] == [True, False]


def inline_candidates(where: dict) -> bool:
    """A right kernel from `load_inline` passes, and one that leaves out the last block fails."""
    file, options = HERE / "gpu_targets" / "inline_kernels.py", {"passes": "forward", "only": "precision,values,shapes"}
    calls = [f"inline_kernels.negate(T([64, 256]), {rounds_up})" for rounds_up in (True, False)]
    return [passes("-T([64, 256])", call, where, file, **options) for call in calls] == [True, False]


def false_alarms(where: dict) -> bool:
    """Of 20 comparisons of identical code, at most one is called a change."""
    sweep = {"n": [2 ** (4 + 2 * step) for step in range(IDENTICAL_CASES)]}
    rows = benchmark.ab("tanh(T([n]))", "T([n]).tanh()", sweep=sweep, metric="op", **where).rows
    same = benchmark.ab("tanh(T([n]))", "tanh(T([n]))", sweep=sweep, **where).rows
    alarms = [sum(row["verdict"] in ("slower", "faster") for row in found) for found in (rows, same)]
    print(f"false alarms: {alarms[0]} of {len(rows)} by the kernels, {alarms[1]} of {len(same)} by both times")
    return all(row["ratio"] for row in rows + same) and max(alarms) <= 1


def cold_cache(where: dict) -> bool:
    """On a cold cache, `run` and our do_bench lie within 10% of Triton's do_bench, plus its 4 µs for two events."""
    from triton.testing import do_bench

    sizes = (2**20, 2**22, 2**26)
    rows = benchmark.run("relu(T([n]))", sweep={"n": sizes}, cache="cold", passes="forward", **where).rows
    is_met = True
    for size, row in zip(sizes, rows, strict=True):
        relu = torch.rand(size, device="cuda").relu
        theirs, ours = (1000 * bench(relu, return_mode="median") for bench in (do_bench, benchmark.do_bench))
        kernels = row["forward"]["op_us"]
        print(f"relu of {size}: run {kernels:.2f} µs, our do_bench {ours:.2f}, Triton's {theirs:.2f}")
        is_met &= is_near(ours, theirs, 0.1) and 0.9 * (theirs - 4) <= kernels <= 1.1 * theirs
    return is_met


def cache_of_a_model(where: dict) -> bool:
    """The default, a warm cache, brings a model's cases at least as near to its kernels' time as a cold one does."""
    model = "transformer_layers.model"
    options = where | {"load": [*where["load"], str(HERE / "gpu_targets" / "transformer_layers.py")]}
    with tempfile.TemporaryDirectory() as folder:
        cases = str(Path(folder, "cases.txt"))
        (summary,) = benchmark.model(model, save_cases=cases, **options).header["models"]
        if summary["clock"] != "device":
            sys.exit("The profiler sees no kernels here.")
        in_model, errors = summary["sum_us"], {}
        for cache in ("warm", "cold"):
            rows = benchmark.run(cases=cases, cache=cache, passes="forward", runs=6, **where).rows
            total = sum(row["count"] * ((row["forward"] or {}).get("op_us") or 0) for row in rows)
            errors[cache] = abs(total / in_model - 1)
            print(f"{cache}: the cases add up to {total:.0f} µs, and the model takes {in_model:.0f}")
    return errors["warm"] <= errors["cold"] + 0.02


TARGETS = {
    target.__name__: target
    for target in (
        *(first_rows, kernel_times, many_profiles, faulting_candidate, false_alarms),
        *(cold_cache, triton_candidates, inline_candidates, cache_of_a_model),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--ctx", default="gpu")
    parser.add_argument("--load", action="append", default=[])
    options = parser.parse_args()
    print(f"Target: {TARGETS[options.target].__doc__}", flush=True)
    sys.exit(0 if TARGETS[options.target]({"ctx": options.ctx, "load": options.load}) else "The target is missed.")
