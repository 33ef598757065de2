"""Does `advise` find the rewrites that are known, how soon, and do its suggestions hold?

    python studies/advice.py [known] [development] [held-out] [unseen]

`known` has single operators, whose known rewrite and every suggestion are measured by `ab` afterwards. The other sets
have contractions, norms, operators with several results, and selections. `development` and `held-out` were written down
before the rules for those families, and only the first was run while the rules were written. `unseen` was written by a
model that had seen neither the rules nor the manual, and no rule is tuned on it. Plain PyTorch times their best known
form and the Python that `advise` prints. Everything runs on one thread.
"""

import argparse
import math
import re
import statistics
import time
import timeit

import torch
import torch.nn.functional as F

import benchmark

_SQUARE = "x=T([512, 512])"
_TALL = "x=T([100000, 3])"
# Each set lists a call, the best form of it that is known, and their inputs.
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
DEVELOPMENT = [
    ("x.matmul(y)", "einsum('abij,bjk->abik', x, y)", "x=T([64, 16, 1, 100]), y=T([16, 100, 100])"),
    ("(x[:, :, None] * y[None]).sum(1)", "x @ y", "x=T([128, 128]), y=T([128, 128])"),
    ("bmm(x, y.expand(64, 128, 128))", "x @ y", "x=T([64, 2, 128]), y=T([128, 128])"),
    ("einsum('ij,jk,k->i', x, y, z)", "x @ (y @ z)", "x=T([256, 256]), y=T([256, 256]), z=T([256])"),
    ("(x @ y @ x.T).diagonal()", "((x @ y) * x).sum(1)", "x=T([1024, 32]), y=T([32, 32])"),
    ("torch.norm(x, 3, 1)", "x.abs().pow(3).sum(1).pow(1 / 3)", "x=T([1024, 256])"),
    ("F.normalize(x, 4, 1)", "x / x.square().square().sum(1, True).pow(0.25).clamp_min(1e-12)", "x=T([1024, 256])"),
    ("linalg.svd(x).S", "linalg.svdvals(x)", "x=T([256, 64])"),
    ("x.aminmax(dim=1)", "(x.amin(1), x.amax(1))", "x=T([512, 512])"),
    ("x.sort(1).values[:, 100]", "x.kthvalue(101, 1).values", "x=T([256, 512])"),
    ("x.argsort(1, descending=True)[:, 0]", "x.argmax(1)", "x=T([256, 512])"),
    ("x.quantile(0.9, 1)", "t = x.topk(53, 1).values; t[:, 52].lerp(t[:, 51], 0.9)", "x=T([256, 512])"),
]
HELD_OUT = [
    ("x @ y", "einsum('hij,bhjk->bhik', x, y)", "x=T([8, 96, 96]), y=T([48, 8, 96, 1])"),
    ("(x.unsqueeze(2) * y.unsqueeze(1)).mean(-1)", "x @ y.mT / 64", "x=T([8, 48, 64]), y=T([8, 56, 64])"),
    ("x @ diag_embed(y) @ z", "(x * y[:, None]) @ z", "x=T([4, 64, 256]), y=T([4, 256]), z=T([4, 256, 8])"),
    ("trace(x.T @ y)", "(x * y).sum()", "x=T([256, 384]), y=T([256, 384])"),
    ("tensordot(x, y, 1).sum(0)", "x.sum(0) @ y", "x=T([32, 32, 128]), y=T([128, 128])"),
    ("cdist(x, y, 3)", "(x[:, None] - y).abs_().pow_(3).sum(-1).pow_(1 / 3)", "x=T([64, 48]), y=T([80, 48])"),
    (
        "F.pairwise_distance(x, y, 5)",
        "d = (x - y + 1e-6).abs_(); (d.square().square_() * d).sum(-1).pow(0.2)",
        "x=T([2048, 64]), y=T([2048, 64])",
    ),
    ("linalg.eigh(x).eigenvalues", "linalg.eigvalsh(x)", "x=T([128, 128])"),
    (
        "max_pool2d(x, 2, return_indices=True)[0]",
        "p = maximum(x[..., ::2, :], x[..., 1::2, :]); maximum(p[..., ::2], p[..., 1::2])",
        "x=T([4, 16, 56, 56])",
    ),
    ("x.sort(0).values[-8:]", "x.topk(8, 0).values.flip(0)", "x=T([2048, 32])"),
    ("x.sort(descending=True).indices[..., :5]", "x.topk(5).indices", "x=T([4, 8, 4000])"),
    ("x.quantile(0.25)", "x.kthvalue(25000).values.lerp(x.kthvalue(25001).values, 0.75)", "x=T([100000])"),
]
UNSEEN = [
    ("(x.unsqueeze(2) * y.unsqueeze(1)).mean(0)", "x.t() @ y / x.shape[0]", "x=T([256, 96]), y=T([256, 128])"),
    (
        "torch.einsum('bnd,bmd->bnm', x, y).mean(-1)",
        "(x @ y.mean(1).unsqueeze(-1)).squeeze(-1)",
        "x=T([8, 256, 64]), y=T([8, 256, 64])",
    ),
    ("x @ torch.diag_embed(y) @ z", "(x * y.unsqueeze(-2)) @ z", "x=T([8, 64, 256]), y=T([8, 256]), z=T([8, 256, 32])"),
    (
        "(x.softmax(-1).unsqueeze(-1) * y).sum(1)",
        "torch.bmm(x.softmax(-1).unsqueeze(1), y).squeeze(1)",
        "x=T([64, 128]), y=T([64, 128, 256])",
    ),
    (
        "(x.unsqueeze(1) - y.unsqueeze(0)).norm(dim=-1) ** 2",
        "x.square().sum(1, keepdim=True) + y.square().sum(1) - 2 * x @ y.t()",
        "x=T([256, 64]), y=T([128, 64])",
    ),
    ("x.abs().pow(1.5).mean(-1)", "a = x.abs(); (a * a.sqrt()).mean(-1)", "x=T([512, 512])"),
    ("x.norm(p=4, dim=-1)", "x.square().square().sum(-1).sqrt().sqrt()", "x=T([512, 512])"),
    (
        "x / (1 + 1e-4 * y.square()).pow(0.75)",
        "a = (1 + 1e-4 * y.square()).rsqrt(); x * a * a.sqrt()",
        "x=T([4, 64, 28, 28]), y=T([4, 64, 28, 28])",
    ),
    (
        "torch.var_mean(x, dim=-1, unbiased=False)",
        "m = x.mean(-1, keepdim=True); ((x - m).square().mean(-1), m.squeeze(-1))",
        "x=T([512, 512])",
    ),
    ("torch.linalg.svd(x)[1]", "torch.linalg.svdvals(x)", "x=T([256, 96])"),
    ("x.flatten(2).max(-1)[0]", "x.flatten(2).amax(-1)", "x=T([16, 128, 14, 14])"),
    ("torch.linalg.eigh(x @ x.t())[0]", "torch.linalg.eigvalsh(x @ x.t())", "x=T([128, 256])"),
    ("x.argsort(dim=-1, descending=True)[:, :5]", "x.topk(5, -1).indices", "x=T([64, 1000])"),
    (
        "x.abs().flatten().sort().values[int(0.9 * x.numel())]",
        "x.abs().flatten().kthvalue(int(0.9 * x.numel()) + 1).values",
        "x=T([256, 256])",
    ),
    (
        "torch.cdist(x, y).sort(1)[0][:, 1:9].mean(1)",
        "torch.cdist(x, y).topk(9, 1, largest=False)[0][:, 1:].mean(1)",
        "x=T([256, 3]), y=T([512, 3])",
    ),
    (
        "x.masked_fill(x < x.sort(-1, descending=True)[0][:, 49:50], float('-inf'))",
        "x.masked_fill(x < x.topk(50, -1)[0][:, -1:], float('-inf'))",
        "x=T([8, 8000])",
    ),
]
_REACHED = 0.8  # of the known form's gain


def compare(call: str, other: str, settings: dict | None = None) -> dict:
    """Return `ab`'s row for two calls."""
    return benchmark.ab(call, other, b=settings, check=False, passes="forward", threads=1).rows[0]


def print_header() -> None:
    print("\n| call | known form's gain | best exact suggestion | its gain | over the known | seconds |")
    print("|---|--:|---|--:|--:|--:|")


def print_row(call: str, known_gain: float, gains: dict[str, float], seconds: float) -> float:
    """Print a call's best suggestion, and return its gain over the known form's. The keys of `gains` are Python."""
    best = max(gains, key=gains.get, default="")
    gain = gains.get(best, 1)
    share = gain / known_gain
    print(f"| `{call}` | {known_gain:.1f} | `{best}` | {gain:.1f} | {share:.2f} | {seconds:.0f} |", flush=True)
    return share


def score_by_ab(calls: list[tuple[str, str, str]]) -> None:
    """Print what `advise` finds for each call, and how many of all its suggestions hold."""
    print_header()
    held = []
    for call, known, lets in calls:
        case = f"{call} with {lets}"
        start = time.perf_counter()
        rows = benchmark.advise(case, threads=1).rows
        seconds = time.perf_counter() - start
        gains = {}
        for row in rows:
            later = compare(case, row["suggestion"], row["settings"])
            held.append(later["verdict"] == "faster")
            if not row["lowers_precision"]:
                gains[row["python"]] = 1 / later["ratio"]
        print_row(call, 1 / compare(case, f"{known} with {lets}")["ratio"], gains, seconds)
    print(f"\n{sum(held)} of {len(held)} suggestions are faster again by ab.")


def plain_gain(call: str, other: str, lets: str) -> float:
    """Return how many times faster `other` is in plain PyTorch, as the median of alternating timings."""
    names = vars(torch) | {"torch": torch, "F": F, "max_pool2d": F.max_pool2d, "float": float, "int": int}
    for name, shape in re.findall(r"(\w+)=T\(\[(.*?)\]\)", lets):
        names[name] = torch.randn([int(size) for size in shape.split(",")])
    timers = [timeit.Timer(text, globals=names) for text in (call, other)]
    counts = [math.ceil(0.005 / min(timer.repeat(2, 1))) for timer in timers]  # of the calls that take 5 ms
    ratios = []
    for _ in range(9):
        first, second = (timer.timeit(count) / count for timer, count in zip(timers, counts, strict=True))
        ratios.append(first / second)
    return statistics.median(ratios)


def score_by_plain_pytorch(calls: list[tuple[str, str, str]]) -> None:
    """Print what `advise` finds for each call, counting only suggestions of other operators in the same precision."""
    print_header()
    shares = []
    for call, known, lets in calls:
        start = time.perf_counter()
        rows = benchmark.advise(f"{call} with {lets}", threads=1).rows
        seconds = time.perf_counter() - start
        exact = [row for row in rows if "spelling" in row["kind"] and not row["lowers_precision"]]
        gains = {row["python"]: plain_gain(call, row["python"], lets) for row in exact}
        shares.append(print_row(call, plain_gain(call, known, lets), gains, seconds))
    print(f"\n{sum(share >= _REACHED for share in shares)} of {len(shares)} reach {_REACHED:.0%} of the known gain.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sets = {"known": KNOWN, "development": DEVELOPMENT, "held-out": HELD_OUT, "unseen": UNSEEN}
    parser.add_argument("sets", nargs="*", help=f"The sets of calls to score: {', '.join(sets)} (default: all).")
    chosen = parser.parse_args().sets or [*sets]
    if unknown := [name for name in chosen if name not in sets]:
        parser.error(f"there is no set {unknown[0]!r}; choose from {', '.join(sets)}")
    torch.set_num_threads(1)
    for name in chosen:
        print(f"\n## {name}")
        score = score_by_ab if name == "known" else score_by_plain_pytorch
        score(sets[name])


if __name__ == "__main__":
    main()
