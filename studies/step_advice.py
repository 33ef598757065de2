"""How much of a known gain `advise` reaches on a training step and on a decode step, and how long it takes.

python studies/step_advice.py [training] [decode] [--model distilbert/distilgpt2]

The known gains are those of `fused=True` and of torch's `quantize_dynamic`. They, and the advice as it is pasted, are
timed in plain PyTorch, in turn with the unchanged step. The share that is reached is that of the time saved. The
targets are 80%, within three minutes.
"""

import argparse
import copy
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

ROUNDS = 15
BUDGET = 150
TRAIN = """import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20000, 128)
        self.layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
        self.head = nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.layer(self.table(x)).mean(1))

model = Net()
optimizer = torch.optim.AdamW(model.parameters())

def step():
    x, y = torch.randint(20000, (8, 32)), torch.randint(10, (8,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

if __name__ == "__main__":
    for _ in range(10000):
        step()
"""


def advise(*words: str) -> tuple[list[dict[str, Any]], float]:
    """Return the rows of `opperf advise`, the quickest first, and its seconds."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "benchmark.opperf", "advise", *words, "--threads", "1", "-f", "json"]
    rows = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["rows"]
    return sorted(rows, key=lambda row: row["ratio"]), time.perf_counter() - start


def ratios(steps: list[Callable[[], Any]]) -> list[float]:
    """Return each later step's time over the first one's."""
    rounds = []
    for _ in range(ROUNDS):
        seconds = []
        for step in steps:
            step()
            start = time.perf_counter()
            step(), step()
            seconds.append(time.perf_counter() - start)
        rounds.append([later / seconds[0] for later in seconds[1:]])
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def report(name: str, known: float, row: dict[str, Any], pasted: float, seconds: float) -> None:
    """Print one line of the table."""
    figures = f"{1 / known:.2f} | {1 / row['ratio']:.2f} | {1 / pasted:.2f} | {(1 - pasted) / (1 - known):.0%}"
    print(f"| {name} | {row['suggestion']} | {figures} | {seconds:.0f} |", flush=True)


def training() -> None:
    """Study a script whose optimizer takes half of its step."""

    def step_of(script: str) -> Callable[[], None]:
        exec(script, names := {"__name__": "train"})
        return names["step"]

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "train.py")).write_text(TRAIN)
        rows, seconds = advise(str(path))
    row = next(row for row in rows if row["original"] in TRAIN and row["kind"] == "optimizer")
    scripts = [TRAIN, TRAIN.replace("AdamW(model.parameters()", "AdamW(model.parameters(), fused=True")]
    known, pasted = ratios([*map(step_of, [*scripts, TRAIN.replace(row["original"], row["python"])])])
    report("training script", known, row, pasted, seconds)


def decode(name: str) -> None:
    """Study one decode step of a language model, after 16 tokens."""
    from transformers import AutoModelForCausalLM
    from transformers.pytorch_utils import Conv1D

    rows, seconds = advise(f"hf:{name}", "--task", "decode", "--seq-len", "16", "--budget", str(BUDGET))
    rows = [row for row in rows if row["kind"] == "weight dtype"]
    model = copy.deepcopy(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval())
    tokens = torch.randint(1000, (1, 16))
    known_model = copy.deepcopy(model)
    for path, layer in [*known_model.named_modules()]:
        if isinstance(layer, Conv1D):
            linear = nn.Linear(*layer.weight.shape)
            linear.weight.data, linear.bias = layer.weight.data.t().contiguous(), layer.bias
            known_model.set_submodule(path, linear)
    models = [model, torch.ao.quantization.quantize_dynamic(known_model, {nn.Linear}, inplace=True)]
    for row in rows:
        models.append(copy.deepcopy(model))
        exec(row["python"], {"torch": torch, row["original"]: models[-1]})

    def step_of(variant: nn.Module) -> Callable[[], None]:
        cache = model(tokens).past_key_values

        def step() -> None:
            variant(tokens[:, -1:], past_key_values=cache)
            cache.crop(-1)

        return step

    with torch.no_grad():
        known, *pasted = ratios([*map(step_of, models)])
    for row, ratio in zip(rows, pasted, strict=True):
        report(f"decode, error {row['relative_error']:.1%}", known, row, ratio, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["training", "decode"])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| step | advice | known gain | claimed | as pasted | reached | seconds |\n|---|---|--:|--:|--:|--:|--:|")
    if "training" in options.parts:
        training()
    if "decode" in options.parts:
        decode(options.model)
