"""Everything that needs a GPU, in under ten minutes, with the most telling checks first.

    make gpu-check PYTHON=python3 FLAGS='--folder results/h100'

It installs nothing. What that Python lacks, usually msgspec, can be on PYTHONPATH: as a folder of packages, a wheel, or
a folder of wheels. The folder's README.md is written again after each step, and the status is 1 if any step failed,
missed its target or was not reached. With --ctx and --load it runs on another device, without the steps for CUDA.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
OPPERF = ("-m", "benchmark.opperf")
NEEDED = ("torch", "msgspec", "cloudpickle", "numpy", "psutil", "pynvml", "rich", "tabulate", "pytest")
FIND_MISSING = "import importlib.util, sys; print(*(n for n in sys.argv[1:] if not importlib.util.find_spec(n)))"
LEAST_SECONDS = 10  # for which a step is worth starting


class Step(NamedTuple):
    name: str
    words: list[object]
    most_seconds: float
    needs_cuda: bool = False


class Outcome(NamedTuple):
    step: Step
    verdict: str
    seconds: float = 0
    output: str = ""


def search_path(scratch: Path) -> str:
    """Return PYTHONPATH with this checkout first. Wheels are unpacked, since compiled modules do not load from them."""
    entries = [ROOT]
    for entry in (Path(one).absolute() for one in os.environ.get("PYTHONPATH", "").split(os.pathsep) if one):
        for wheel in [entry] if entry.suffix == ".whl" and entry.is_file() else sorted(entry.glob("*.whl")):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch)
        entries.append(entry if entry.is_dir() else scratch)
    return os.pathsep.join(map(str, dict.fromkeys([*entries, scratch])))


def steps_for(device: list[str], folder: Path) -> list[Step]:
    def target(name: str, seconds: float, needs_cuda: bool = False) -> Step:
        return Step(name.replace("_", " "), ["studies/gpu_targets.py", name, *device], seconds, needs_cuda)

    tests = [
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "-p",
        "no:cacheprovider",
        "tests/measure/test_devices.py",
        "tests/kernels",
    ]
    log1p = ["studies/kernels_signed_log1p.py", "--only-gpu", "--processes", 2]
    return [
        target("first_rows", 45),
        target("kernel_times", 40, needs_cuda=True),
        target("many_profiles", 40),
        target("faulting_candidate", 50),
        target("false_alarms", 70),
        target("cold_cache", 45, needs_cuda=True),
        target("triton_candidates", 70, needs_cuda=True),
        target("cache_of_a_model", 90, needs_cuda=True),
        Step("doctor", [*OPPERF, "doctor", *device, "--budget", 40, "-f", "md"], 50),
        Step("tests", tests, 200, needs_cuda=True),
        target("inline_candidates", 200, needs_cuda=True),
        Step("signed_log1p", log1p, 60, needs_cuda=True),
        Step(
            "quick preset", [*OPPERF, "run", "--preset", "quick", *device, "--force", "-o", folder / "quick.json"], 1e9
        ),
    ]


def run(step: Step, seconds_left: float) -> Outcome:
    if seconds_left < LEAST_SECONDS:
        return Outcome(step, "not reached")
    print(f"{step.name}...", file=sys.stderr, flush=True)
    start, limit = time.monotonic(), min(step.most_seconds, seconds_left)
    budget = ["--budget", int(0.85 * limit)] if step.name == "quick preset" else []
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *map(str, [*step.words, *budget])]
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        try:
            verdict = "passed" if process.wait(limit) == 0 else "failed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        lines = [line for line in log if not line.startswith(("USDT:", "STAGE:"))]  # the profiler's own log
    return Outcome(step, verdict, time.monotonic() - start, "".join(lines).strip())


def summary(outcomes: list[Outcome]) -> str:
    rows = [f"| {one.step.name} | {one.verdict} | {one.seconds:.0f} |" for one in outcomes]
    return "\n".join(["| step | outcome | seconds |", "|---|---|--:|", *rows])


def save(outcomes: list[Outcome], folder: Path) -> None:
    sections = [f"## {one.step.name}\n\n````text\n{one.output}\n````" for one in outcomes if one.output]
    (folder / "README.md").write_text("\n\n".join(["# make gpu-check", summary(outcomes), *sections]) + "\n")


def python_output(*words: str) -> str:
    return subprocess.run([sys.executable, "-c", *words], capture_output=True, text=True).stdout.strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=lambda text: Path(text).absolute(), default=ROOT / "results" / "gpu")
    parser.add_argument("--seconds", type=float, default=560)
    parser.add_argument("--only", help="the steps whose names hold one of these words, separated by commas")
    parser.add_argument("--ctx", default="gpu")
    parser.add_argument("--load", type=os.path.abspath)
    options = parser.parse_args()
    end, is_cuda = time.monotonic() + options.seconds, options.ctx == "gpu"
    steps = steps_for(["--ctx", options.ctx, *(["--load", options.load] if options.load else [])], options.folder)
    steps = [step for step in steps if is_cuda or not step.needs_cuda]
    steps = [step for step in steps if any(word in step.name for word in (options.only or "").split(","))]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PYTHONPATH"] = search_path(Path(scratch))
        if missing := python_output(FIND_MISSING, *NEEDED):
            sys.exit(f"{sys.executable} lacks {missing}; put their wheels on PYTHONPATH")
        if is_cuda and python_output("import torch; print(torch.cuda.is_available())") != "True":
            sys.exit(f"{sys.executable} has no torch that sees a CUDA GPU")
        options.folder.mkdir(parents=True, exist_ok=True)
        outcomes = [Outcome(step, "not reached") for step in steps]
        for place, step in enumerate(steps):
            outcomes[place] = run(step, end - time.monotonic())
            save(outcomes, options.folder)
    print(summary(outcomes))
    return int(not outcomes or any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
