"""Does `verify` find the int32 overflow in Liger-Kernel's RMSNorm from before its fix, and pass the fixed kernel?

    pip install --no-deps --target OLD liger-kernel==0.5.10
    pip install --no-deps --target NEW liger-kernel==0.8.7
    python studies/verify_overflow.py OLD NEW

Each version gets all checks. Its backward is told not to work in place.
"""

import sys
import time
from pathlib import Path

import benchmark


def reference(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def liger(x, weight):
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    assert weight.shape == x.shape[-1:]
    return LigerRMSNormFunction.apply(x, weight, 1e-6, 0.0, "llama", False)


if __name__ == "__main__":
    calls = [f"{Path(__file__).stem}.{name}(T([4, 512]), T([512]))" for name in ("reference", "liger")]
    for folder in sys.argv[1:]:
        start = time.monotonic()
        result = benchmark.verify(*calls, load=__file__, ctx="cpu", threads=1, b={"env.PYTHONPATH": folder})
        print(f"{folder}: {'passes' if result.passed else 'fails'}, in {time.monotonic() - start:.0f} s")
        for row in result.rows:
            if row["check"] in ("offsets", "coverage") or row["verdict"] == "fail":
                print(f"  {row['check']}: {row['verdict']}; {row['reason']}")
