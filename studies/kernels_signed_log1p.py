"""The native signed_log1p against the unfused form and Inductor, forward and backward. Prints Markdown."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import torch
from kernels_common import (
    Slices,
    compiled,
    in_fresh_processes,
    micros,
    paired,
    print_heading,
    print_table,
    speedup,
    speedup_text,
    verdict,
)

from benchmark import kernels
from benchmark.kernels import plain

SIZES = (16, 64, 512, 4096, 32768, 65536, 2**20)
OTHER_SIZE = 65536
GPU_SIZE = 2**26
ROUNDS = 60

Runs = dict[str, list[Slices]]


def backward_of(function: Callable[..., torch.Tensor], x: torch.Tensor) -> Callable[[], object]:
    leaf = x.detach().requires_grad_()
    return partial(torch.autograd.grad, function(leaf), leaf, torch.randn_like(x), retain_graph=True)


def other_inputs() -> dict[str, torch.Tensor]:
    x = torch.randn(OTHER_SIZE)
    return {
        "float64": x.double(),
        "float16": x.half(),
        "bfloat16": x.bfloat16(),
        "float32, transposed": x.view(256, -1).T,
        "float32, every second element": torch.randn(2 * OTHER_SIZE)[::2],
    }


def measure() -> dict[str, Slices]:
    torch.set_num_threads(1)
    native = kernels.load("signed_log1p")
    forms = {"native": native, "torch.ops": torch.ops.opperf.signed_log1p, "unfused": plain.signed_log1p}
    results = {}
    for size in SIZES:
        x = torch.randn(size)
        forward = {**forms, "inductor": compiled(plain.signed_log1p, [(x,)])}
        for form in forward.values():
            torch.testing.assert_close(form(x), plain.signed_log1p(x))
        results[f"forward {size}"] = paired({name: partial(form, x) for name, form in forward.items()}, ROUNDS)
        backward = {"native": native, "unfused": plain.signed_log1p, "engine": torch.clone}
        results[f"backward {size}"] = paired({name: backward_of(form, x) for name, form in backward.items()}, ROUNDS)
    del forms["torch.ops"]
    for label, x in other_inputs().items():
        results[f"forward {label}"] = paired({name: partial(form, x) for name, form in forms.items()}, ROUNDS)
        results[f"backward {label}"] = paired({name: backward_of(form, x) for name, form in forms.items()}, ROUNDS)
    return results


def measure_gpu() -> Slices:
    native, x = kernels.load("signed_log1p", "cuda"), torch.randn(GPU_SIZE, device="cuda")
    torch.testing.assert_close(native(x), plain.signed_log1p(x))
    forms = {"native": native, "copy": torch.clone, "unfused": plain.signed_log1p}
    forms["inductor"] = compiled(plain.signed_log1p, [(x,)])
    calls: dict[str, Callable[[], object]] = {name: partial(form, x) for name, form in forms.items()}
    calls |= {f"{name} backward": backward_of(forms[name], x) for name in ("native", "unfused")}
    queued = 50  # calls between synchronisations, so that only the first launch is not hidden behind a kernel

    def queue(call: Callable[[], object]) -> None:
        for _ in range(queued):
            call()

    slices = paired({name: partial(queue, call) for name, call in calls.items()}, 10, torch.cuda.synchronize)
    return {name: [time / queued for time in times] for name, times in slices.items()}


def print_targets(runs: Runs) -> None:
    def row(label: str, target: float, which: str, sizes: tuple[int, ...], form: str, over: str) -> list[object]:
        worst, size = min((speedup(runs[f"{which} {size}"], form, over), size) for size in sizes)
        return [label, target, f"{worst:.2f} at {size:,}", verdict(worst >= target)]

    rows = [
        row("over unfused, 16 elements", 5.3, "forward", (16,), "native", "unfused"),
        row("over unfused, every size", 3, "forward", SIZES, "native", "unfused"),
        row("over Inductor, 65,536 and 2^20", 2.5, "forward", (65536, 2**20), "native", "inductor"),
        row("backward over unfused, every size", 2, "backward", SIZES, "native", "unfused"),
    ]
    print_table("Targets", ["speed-up on one thread", "target", "lowest", ""], rows)


def print_details(runs: Runs) -> None:
    forms = ("unfused", "inductor", "torch.ops", "native")
    pairs = (("native", "unfused"), ("torch.ops", "unfused"), ("native", "inductor"), ("torch.ops", "inductor"))
    rows = []
    for size in SIZES:
        run = runs[f"forward {size}"]
        rows.append([f"{size:,}", *(micros(run, form) for form in forms), *(speedup_text(run, *p) for p in pairs)])
    headers = ["elements", *(f"{form} µs" for form in forms), *(f"{a} over {b}" for a, b in pairs)]
    print_table("Forward, float32, one thread", headers, rows)

    backward_forms = ("unfused", "native", "engine")
    rows = []
    for size in SIZES:
        run = runs[f"backward {size}"]
        rows.append([f"{size:,}", *(micros(run, f) for f in backward_forms), speedup_text(run, "native", "unfused")])
    headers = ["elements", *(f"{form} µs" for form in backward_forms), "native over unfused"]
    note = "The whole of `torch.autograd.grad`. `engine` is that call on a node that does no work, which both pay."
    print_table("Backward, float32, one thread", headers, rows, note)

    rows = [
        [label, *(speedup_text(runs[f"{which} {label}"], "native", "unfused") for which in ("forward", "backward"))]
        for label in other_inputs()
    ]
    print_table(f"Other inputs, {OTHER_SIZE:,} elements: native over unfused", ["input", "forward", "backward"], rows)


def print_gpu(processes: int) -> None:
    if not torch.cuda.is_available():
        print("\n## GPU\n\nNot measured: this machine has no GPU. The target is 90% of a copy's speed.")
        return
    run = in_fresh_processes(measure_gpu, processes)
    rows = [[form, micros(run, form), speedup_text(run, form, "copy")] for form in run[0]]
    is_met = speedup(run, "native", "copy") >= 0.9
    note = f"Target, native at 90% of a copy's speed: {verdict(is_met)}."
    print_table(f"{torch.cuda.get_device_name()}, 2^26 float32", ["form", "µs", "over a copy"], rows, note)
    if not is_met:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=5)
    parser.add_argument("--only-gpu", action="store_true")
    options = parser.parse_args()
    processes = options.processes
    if options.only_gpu:
        print_heading("signed_log1p: speed", processes)
        return print_gpu(processes)
    results = in_fresh_processes(measure, processes)
    runs = {case: [result[case] for result in results] for case in results[0]}
    print_heading("signed_log1p: speed", processes)
    print_targets(runs)
    print_details(runs)
    return print_gpu(processes)


if __name__ == "__main__":
    main()
