"""`minimize` on real models, eager against each compiler, on one thread.

    python studies/minimize_models.py FOLDER resnet-50:inductor:600 roberta-base:onnxruntime:600
    python studies/minimize_models.py FOLDER > results/MACHINE/minimize-models.md

Each MODEL:BACKEND:BUDGET is one search, saved in the folder. Without any, the folder's searches are printed.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from tabulate import tabulate

from benchmark.base.units import format_time
from benchmark.results.exports import render
from benchmark.results.loading import load_result

MODELS = {
    "resnet-50": ["hf:microsoft/resnet-50"],
    "roberta-base": ["hf:FacebookAI/roberta-base", "--seq-len", "32"],
}
BACKENDS = ("inductor", "aoti", "onnxruntime")


def words(model: str, backend: str, budget: str) -> list[str]:
    return ["minimize", *MODELS[model], "--backend", f"eager,{backend}", "--threads", "1", "--budget", budget]


def page(folder: Path) -> str:
    lines, sections = [], []
    for model, backend in ((model, backend) for model in MODELS for backend in BACKENDS):
        if not (path := folder / f"{model}-{backend}.json").exists():
            lines.append([model, backend, "not run"])
            continue
        result = load_result(path)
        budget = f"{result.budget_s:g}"
        whole = f"{result.whole.ratio:.2f}" if result.whole else "not measured"
        named = "; ".join("{},{}".format(*row.range) for row in result.rows) or "nothing"
        ended = "by the budget" if result.stopped else "by itself"
        lost = format_time(result.explained_us) if result.rows else ""
        lines.append([model, backend, budget, f"{result.search_s:.0f}", ended, result.lowerings, whole, named, lost])
        body = render(result, "md").partition("\n")[2].strip().replace("\n#", "\n##")
        sections += [f"## {model}, {backend}", f"`opperf {' '.join(words(model, backend, budget))}`", body]
    headings = ["model", "B", "budget, s", "took, s", "ended", "lowerings", "whole B/A", "named", "they lose"]
    summary = tabulate(
        [line + [""] * (len(headings) - len(line)) for line in lines], headings, "pipe", disable_numparse=True
    )
    intro = "`studies/minimize_models.py`: one search each, at batch 1 on one thread. A is eager."
    return "\n\n".join(["# minimize on real models", intro, summary, *sections])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("searches", nargs="*", metavar="MODEL:BACKEND:BUDGET")
    arguments = parser.parse_args()
    for search in arguments.searches:
        model, backend, budget = search.split(":")
        output = ["-o", str(arguments.folder / f"{model}-{backend}.json"), "--force"]
        subprocess.run([sys.executable, "-m", "benchmark.opperf", *words(model, backend, budget), *output], check=False)
    if not arguments.searches:
        print(page(arguments.folder))


if __name__ == "__main__":
    main()
