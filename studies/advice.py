"""Does `advise` find the cures that are known, how soon, and do its suggestions hold?

    python studies/advice.py

The known cure and every suggestion are measured by `ab` afterwards, on one thread.
"""

import argparse
import time

import benchmark

_SQUARE, _TALL = "x=T([512, 512])", "x=T([100000, 3])"
KNOWN = [
    ("x @ y", "(x.float() @ y.float()).bfloat16()", "x=T([128, 256], bf16), y=T([256, 256], bf16)"),
    ("gelu(x[:, ::2])", "gelu(x[:, ::2].contiguous())", _SQUARE),
    (
        "max_pool2d(x, 2)",
        "max_pool2d(x.contiguous(memory_format=channels_last), 2).contiguous()",
        "x=T([4, 32, 56, 56])",
    ),
    ("x.softmax(-1)", "x.t().contiguous().softmax(0).t()", _TALL),
    ("x.max(1).values", "x.amax(1)", _SQUARE),
    ("x.norm(dim=0)", "x.square().sum(0).sqrt()", _SQUARE),
    ("x.sum(-1)", "x @ x.new_ones(3)", _TALL),
    ("x ** 4", "x.square().square()", _SQUARE),
    ("where(x > 0, x, 0)", "x.relu()", _SQUARE),
    ("x.var(1)", "(x - x.mean(1, keepdim=True)).square().sum(1) / 511", _SQUARE),
    ("x.any(1)", "x.view(u8).amax(1).bool()", "x=T([512, 512], b8)"),
]


def again(call: str, other: str, settings: dict | None = None) -> dict:
    return benchmark.ab(call, other, b=settings, check=False, passes="forward", threads=1).rows[0]


def main() -> None:
    print("| call | known cure's gain | best exact suggestion | its gain | over the known | seconds |")
    print("|---|--:|---|--:|--:|--:|")
    held = []
    for call, fix, lets in KNOWN:
        case, start = f"{call} with {lets}", time.perf_counter()
        rows = benchmark.advise(case, threads=1).rows
        seconds, gains = time.perf_counter() - start, {}
        for row in rows:
            later = again(case, row["suggestion"], row["settings"])
            held.append(later["verdict"] == "faster")
            gains |= {} if row["lowers_precision"] else {row["python"]: 1 / later["ratio"]}
        known, best = 1 / again(case, f"{fix} with {lets}")["ratio"], max(gains, key=gains.get, default="")
        gain = gains.get(best, 1)
        print(f"| `{call}` | {known:.1f} | `{best}` | {gain:.1f} | {gain / known:.2f} | {seconds:.0f} |", flush=True)
    print(f"\n{sum(held)} of {len(held)} suggestions are faster again by ab.")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    main()
