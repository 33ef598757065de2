"""The quick preset as it runs on macOS: each worker is a new interpreter.

python studies/without_fork.py FILE
"""

import sys
import time

import benchmark
from benchmark.process import processes

if __name__ == "__main__":
    processes.CAN_FORK, start = False, time.perf_counter()
    result = benchmark.run(preset="quick", ctx="cpu", threads=1, output=sys.argv[1], force=True)
    measured = sum(row["status"] == "ok" for row in result.rows)
    print(f"{measured} of {len(result.rows)} cases in {time.perf_counter() - start:.0f} s")
