"""How many faults that are planted in other people's kernels does `verify` catch?

    python studies/verify_mutants.py FOLDER TUTORIALS tuning|held-out [--each N]

It needs `pip install --no-deps liger-kernel timm`. TUTORIALS is the folder python/tutorials of Triton's repository.
Each mutant has one change to a kernel's syntax tree. It counts only if it raises no error, and if plain PyTorch
shows on random inputs that it differs from the unchanged kernel. That fuzzing shares no code with `verify`.
A check that the unchanged kernel fails is reported, and skipped for its mutants. FOLDER keeps all files.
"""

import argparse
import json
import os
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"
sys.path.insert(0, str(Path(__file__).with_suffix("")))
import fuzzing
import kernels
import mutating

import benchmark


def failures(kernel: kernels.Kernel, file: Path, others: list[Path], skip: list[str]) -> dict[str, dict[str, str]]:
    """Return, for each of `others`, the reason of every check that it fails."""
    loader = file.with_name("mutants.py")
    loader.write_text(kernels.LOADER.format(names=[other.stem for other in others]))
    calls = [f"mutants.{other.stem}({kernel.inputs})" for other in others]
    reference = f"mutants.reference({kernel.inputs})"
    skip = skip if kernel.has_backward else [*skip, "gradients"]
    rows = benchmark.verify(reference, *calls, load=loader, time=False, threads=1, skip=skip, timeout=60).rows
    found: dict[str, dict[str, str]] = {other.stem: {} for other in others}
    for row in (row for row in rows if row["verdict"] == "fail"):
        found[row["candidate"].partition("(")[0].partition(".")[2]][row["check"]] = row["reason"]
    return found


def study(kernel: kernels.Kernel, folder: Path, tutorials: Path, each: int) -> tuple[int, int]:
    folder.mkdir(parents=True, exist_ok=True)
    source, original = kernel.source(tutorials), folder / "original.py"
    original.write_text(source + kernel.glue)
    changes = {}
    for number, (change, text) in enumerate(mutating.mutants(source, kernel.mutated, random.Random(kernel.name))):
        (folder / f"mutant{number}.py").write_text(text + kernel.glue)
        changes[f"mutant{number}"] = change
    chosen = fuzzing.differing(kernel.name, folder, [*changes], each)
    own = failures(kernel, original, [original], [])["original"]
    found = failures(kernel, original, [folder / f"{name}.py" for name in chosen], [*own]) if chosen else {}
    (folder / "found.json").write_text(json.dumps({changes[name]: one for name, one in found.items()}, indent=1))
    lines = [f"| {kernel.name} | {sum(map(bool, found.values()))} of {len(found)} | {', '.join(own)} |"]
    lines += [f"  unchanged, {check}: {reason}" for check, reason in own.items()]
    lines += [f"  missed: {name}, {changes[name]}" for name, one in found.items() if not one]
    print(*lines, sep="\n", flush=True)
    return sum(map(bool, found.values())), len(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("tutorials", type=Path)
    parser.add_argument("half", choices=["tuning", "held-out"])
    parser.add_argument("--each", type=int, default=10)
    parser.add_argument("--only", default="", help="a pattern for the kernels' names")
    options = parser.parse_args()
    half = [one for one in kernels.KERNELS[options.half == "held-out" :: 2] if re.search(options.only, one.name)]
    print("| kernel | mutants caught | the unchanged one fails |\n|---|--:|---|")
    with ThreadPoolExecutor(2) as pool:
        counts = [*pool.map(lambda one: study(one, options.folder / one.name, options.tutorials, options.each), half)]
    caught, total = map(sum, zip(*counts, strict=True))
    print(f"{caught} of {total} mutants are caught ({caught / total:.1%}).")


if __name__ == "__main__":
    main()
