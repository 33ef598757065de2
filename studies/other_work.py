"""Other work on the machine, for as long as a study needs it."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

SPINNING = "while True: pass"
BURSTS = """
import random, time
block = bytearray(64 * 2**20)
end = time.monotonic() + 1800
while time.monotonic() < end:
    until = time.monotonic() + random.uniform(0.02, 0.3)
    while time.monotonic() < until:
        block[: 2**25] = block[2**25 :]
    time.sleep(random.uniform(0.05, 0.6))
"""


@contextlib.contextmanager
def beside(program: str, count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
