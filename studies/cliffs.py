"""The worst cliffs of the catalogue: calls that another spelling, layout or dtype beats by far.

    python studies/cliffs.py FOLDER

Each default case of middling size gets `advise`'s proposals, with their rough times, on one thread. The most promising
case of each operator then gets all of `advise`. Each exact gain is written as plain PyTorch, which is run by itself.
FOLDER gets the page, cliffs.md. Stages whose results it already has are not made again.
"""

import argparse
import contextlib
import json
import math
import subprocess
import sys
from pathlib import Path

import benchmark
from benchmark import nd_operations
from benchmark.base.dtypes import dtype_of
from benchmark.base.settings import Launch, Settings
from benchmark.base.units import format_time
from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.parser import parse_call
from benchmark.calls.tensor_spec import SPARSE_LAYOUTS, T, strides_of
from benchmark.calls.tree import tensors_of
from benchmark.calls.worker import resolve, selection
from benchmark.commands.advise.requests import Propose
from benchmark.commands.advise.worker.expressions import python_of, with_named_inputs
from benchmark.process.messages import Selection
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.results import views

_ELEMENTS = (2**12, 2**21)  # of a case's largest input: overhead binds a smaller one, and memory a larger one
_MOST_SEARCHED, _LEAST_GAIN = 30, 2
_SECONDS = 20  # for one case's proposals
_SETTINGS = Settings("cpu", threads=1)
_SCRIPT = """\
import timeit, torch, torch.nn.functional as F

torch.set_num_threads(1)
{inputs}
for code in {codes}:
    print(min(timeit.repeat(code, number=5, repeat=20, globals=globals())) / 5)"""


def rough_ratios() -> dict:
    cases = selection.select(Selection(), "float32")
    largest = [max((math.prod(spec.shape) for spec in tensors_of(case.calls[0])), default=0) for case in cases]
    cases = [case for case, size in zip(cases, largest, strict=True) if _ELEMENTS[0] <= size <= _ELEMENTS[1]]
    found = {}
    with Pool() as pool:
        settings = pool.resolve_settings(Launch(), _SETTINGS).settings
        for case in cases:
            with contextlib.suppress(RequestFailed):
                proposed = pool.request(pool.worker(Launch(), settings), Propose(case, settings, 0, []), _SECONDS)
                exact = [one for one in proposed.proposals if not (one.idea.lowers_precision or one.idea.changes)]
                found[case.text] = case.op, min((one.rough_ratio for one in exact), default=1)
    return {"cases": len(cases), "ratios": found}


def plain_input(spec: T) -> str | None:
    """None for what takes more than a line."""
    if not isinstance(spec.values, tuple) or spec.layout in (*SPARSE_LAYOUTS, "mkldnn", "expanded") or spec.scale:
        return None
    dtype, shape = dtype_of(spec.dtype), list(spec.shape)
    if dtype.kind == "bool":
        return None if spec.layout or spec.stride else f"torch.rand({shape}) < {spec.density or 0.5}"
    typed = "" if dtype.name == "float32" else f", dtype=torch.{dtype.name}"
    empty = f"empty_strided({shape}, {list(strides_of(spec))}" if spec.layout or spec.stride else f"empty({shape}"
    text = f"torch.{empty}{typed}).{'uniform_' if dtype.kind in ('float', 'complex') else 'random_'}{spec.values}"
    return text if spec.density is None else f"{text} * (torch.rand({shape}) < {spec.density})"


def plain_inputs(case: str) -> list[str] | None:
    """None also for an operator that only the catalogue has."""
    call = with_named_inputs(parse_call(case))
    if not python_of(call).startswith(("torch.", "F.", "x")):
        return None
    lets = resolve.resolve(call, _SETTINGS).lets
    texts = [plain_input(let.value) for let in lets]
    return None if None in texts else [f"{let.name} = {text}" for let, text in zip(lets, texts, strict=True)]


def chosen(ratios: dict[str, tuple[str, float]]) -> list[str]:
    """One case of an operator."""
    worst_last = sorted(ratios.items(), key=lambda item: -item[1][1])
    by_op = {op: (ratio, case) for case, (op, ratio) in worst_last if ratio < 1 / _LEAST_GAIN and plain_inputs(case)}
    return [case for _, case in sorted(by_op.values())[:_MOST_SEARCHED]]


def page(result: benchmark.Results, screened: dict) -> str:
    typed = result._to_result()
    exact = [row for row in typed.rows if not (row.lowers_precision or row.changes) and row.ratio < 1 / _LEAST_GAIN]
    exact = [
        row for row in exact if row.kind not in (SuggestionKind.ALLOCATOR, SuggestionKind.IN_PLACE, SuggestionKind.OUT)
    ]
    rows = sorted({row.case: row for row in sorted(exact, key=lambda row: -row.ratio)}.values(), key=lambda r: r.ratio)
    (environment,) = typed.environments.values()
    lines = [
        "# The worst cliffs of the catalogue\n",
        f"{views.common.machine(environment)}; float32, one thread, forward. Made by `python studies/cliffs.py`.\n",
        f"Of {screened['cases']:,} default cases of middling size, {len(screened['ratios']):,} could be screened, and"
        f" the worst of {len(typed.searched)} operators were searched by `advise`. These have an equivalent that it"
        " confirmed to be over twice as fast, at the same precision. Each script prints the seconds of both, and the"
        " last column is their ratio, on one set of inputs, which a branch predictor may learn.\n",
        "| # | case | time | kind | gain | gain in plain PyTorch |\n|--:|---|--:|---|--:|--:|",
    ]
    scripts = []
    for number, row in enumerate(rows, 1):
        codes = "(\n" + "".join(f"    {json.dumps(code)},\n" for code in (row.original, row.python)) + ")"
        script = _SCRIPT.format(inputs="\n".join(plain_inputs(row.case)), codes=codes)
        before, after = map(float, subprocess.check_output([sys.executable, "-c", script], text=True).split())
        cells = [number, f"`{row.case}`", format_time(row.a_us), row.kind, f"{1 / row.ratio:.1f}"]
        lines.append(f"| {' | '.join(map(str, cells))} | {before / after:.1f} |")
        caveat = f"Caveat: {row.caveat}.\n\n" if row.caveat else ""
        scripts.append(f"\n## {number}. `{row.case}`\n\n{caveat}```python\n{script}\n```")
    return "\n".join([*lines, *scripts, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(exist_ok=True)
    nd_operations._load_all()
    if not (rough := folder / "rough.json").exists():
        rough.write_text(json.dumps(rough_ratios()))
    screened = json.loads(rough.read_text())
    if not (advice := folder / "advice.json").exists():
        benchmark.advise(chosen(screened["ratios"]), ctx="cpu", threads=1, output=advice)
    (folder / "cliffs.md").write_text(page(benchmark.load(advice), screened))


if __name__ == "__main__":
    main()
