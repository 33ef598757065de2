"""Other work on the machine, for as long as a study needs it."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

SPINNING = "while True: pass"


@contextlib.contextmanager
def beside(program: str, count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
