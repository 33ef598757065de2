"""Does every wrong candidate in the tests of `verify` fail and no honest one, and how long does a small call take?

python studies/verify_candidates.py verdicts   # all checks but the timing
python studies/verify_candidates.py duration   # whole commands, with the timing
"""

import argparse
import runpy
import subprocess
import sys
import time
from pathlib import Path

import benchmark

_KERNELS = Path(__file__).parent.parent / "tests/commands/verify/kernels.py"
_named, _calls_of = map(runpy.run_path(str(_KERNELS)).get, ("named", "calls_of"))
_TIMED = ("honest_rms_divides", "honest_product_transposed", "honest_block_by_functions", "wrong_rms_without_epsilon")


def verdicts() -> None:
    for kind in ("wrong", "honest"):
        failed = 0
        for name in _named(kind):
            rows = benchmark.verify(*_calls_of(name), load=_KERNELS, time=False, threads=1).rows
            failures = [f"{row['check']}: {row['reason']}" for row in rows if row["verdict"] == "fail"]
            failed += bool(failures)
            if bool(failures) != (kind == "wrong"):
                print(name, *failures, flush=True)
        print(f"{failed} of {len(_named(kind))} {kind} candidates fail", flush=True)


def _seconds(*words: str) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
    return time.perf_counter() - start


def duration() -> None:
    print("| candidate | seconds | over `import torch` |\n|---|--:|--:|")
    for name in _TIMED:
        seconds = _seconds("-m", "benchmark.opperf", "verify", *_calls_of(name), f"--load={_KERNELS}", "--threads=1")
        print(f"| `{name}` | {seconds:.1f} | {seconds / _seconds('-c', 'import torch'):.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("verdicts", "duration"))
    {"verdicts": verdicts, "duration": duration}[parser.parse_args().part]()
