"""All that needs a GPU, in under ten minutes: doctor, the tests, two studies and the quick preset.

    make gpu-check PYTHON=python3 FLAGS='--folder results/h100'

It needs opperf's dependencies and pytest beside torch. The folder gets each step's output, and README.md sums them up.
With --ctx and --load it runs on another type of device, without the steps that need CUDA.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
OPPERF = ("-m", "benchmark.opperf")
_LEAST_FOR_THE_PRESET, _ENDING = 0.4, 0.03  # of the time


def step(name: str, words: list[object], output: Path, seconds: float) -> tuple[str, str, float]:
    print(f"{name}...", file=sys.stderr, flush=True)
    start = time.monotonic()
    with output.open("w") as file:
        command = [sys.executable, *map(str, words)]
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, start_new_session=True)
        try:
            outcome = "passed" if process.wait(max(seconds, 1)) == 0 else f"**failed** with {process.returncode}"
        except subprocess.TimeoutExpired:
            outcome = "**ran out of time**"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return f"[{name}]({output.name})", outcome, time.monotonic() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=lambda text: Path(text).absolute(), default=ROOT / "results" / "gpu")
    parser.add_argument("--seconds", type=float, default=570)
    parser.add_argument("--ctx", default="gpu")
    parser.add_argument("--load", type=os.path.abspath)
    options = parser.parse_args()
    folder, total, is_cuda = options.folder, options.seconds, options.ctx == "gpu"
    end = time.monotonic() + total * (1 - _ENDING)
    if (
        is_cuda
        and subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode
    ):
        sys.exit(f"{sys.executable} has no torch that sees a CUDA GPU")
    folder.mkdir(parents=True, exist_ok=True)
    device = ["--ctx", options.ctx, *(["--load", options.load] if options.load else []), "--force"]
    steps: list[tuple[str, list[object], str]] = [
        ("doctor", [*OPPERF, "doctor", *device, "--budget", total / 8, "-f", "md"], "doctor.md"),
        ("kernel times", ["studies/gpu_kernel_time.py"], "kernel_time.md"),
        ("signed_log1p", ["studies/kernels_signed_log1p.py", "--only-gpu", "--processes", 2], "signed_log1p.md"),
        ("tests", ["-m", "pytest", "-q", "-m", "gpu", "tests/cli/test_devices.py", "tests/kernels"], "tests.txt"),
    ]
    done = [
        step(name, words, folder / file, end - total * _LEAST_FOR_THE_PRESET - time.monotonic())
        for name, words, file in (steps if is_cuda else steps[:1])
    ]
    left = end - time.monotonic()
    files = [word for kind in ("json", "md", "csv", "html") for word in ("-o", folder / f"quick.{kind}")]
    words = [*OPPERF, "run", "--preset", "quick", *device, "--budget", int(left), *files]
    done.append(step("quick preset", words, folder / "quick.txt", left + total * _ENDING))
    lines = ["| step | outcome | seconds |", "|---|---|--:|", *(f"| {a} | {b} | {c:.0f} |" for a, b, c in done)]
    (folder / "README.md").write_text("\n".join(["# make gpu-check", "", *lines, ""]))
    print(*lines, sep="\n")
    return int(any(outcome != "passed" for _, outcome, _ in done))


if __name__ == "__main__":
    sys.exit(main())
