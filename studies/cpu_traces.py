"""Whether `compare` tells two CPU traces of the same code from two of different code.

python studies/cpu_traces.py

Each model is traced in several processes, with and without shapes, and each trace is compared with the next: any
`slower` or `faster` is a false alarm. Each is also compared with a trace in which the model's costliest operator really
does three times the work in each call, because its batch is repeated.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

# For each model, its costliest operator.
MODELS = {"mlp": "linear", "unet": "conv2d", "decoder": "linear", "recurrent": "lstm"}
PLANTED_FACTOR = 3


def trace(name: str, batch_factor: int, has_shapes: bool, path: str) -> None:
    """Profile three training steps of a model in this process, as the manual says to."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    batch = 8 * batch_factor
    if name == "mlp":
        layers = [layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.GELU(), nn.LayerNorm(512))]
        model, x = nn.Sequential(*layers), torch.randn(batch * 128, 512)
    elif name == "unet":
        down = [nn.Conv2d(16, 48, 3, padding=1), nn.GroupNorm(4, 48), nn.SiLU(), nn.AvgPool2d(2)]
        up = [nn.Conv2d(48, 48, 3, padding=1), nn.Upsample(scale_factor=2), nn.Tanh()]
        model, x = nn.Sequential(*down, *up), torch.randn(batch, 16, 48, 48)
    elif name == "decoder":
        layer = nn.TransformerEncoderLayer(192, 3, 768, activation="gelu", batch_first=True, norm_first=True)
        model, x = nn.Sequential(nn.Embedding(2000, 192), layer, nn.Linear(192, 2000)), torch.randint(2000, (batch, 96))
    else:
        model, x = nn.LSTM(128, 256, 2), torch.randn(48, batch * 2, 128)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.profiler.schedule(wait=0, warmup=2, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, record_shapes=has_shapes) as profile:
        for _ in range(5):
            optimizer.zero_grad()
            output = model(x)
            (output[0] if name == "recurrent" else output).square().mean().backward()
            optimizer.step()
            profile.step()
    profile.export_chrome_trace(path)


def traced(folder: str, name: str, batch_factor: int, has_shapes: bool, number: int) -> Path:
    """Return the trace of a fresh process."""
    path = Path(folder, f"{name}-{batch_factor}-{has_shapes}-{number}.json")
    arguments = ["--trace", name, str(batch_factor), str(int(has_shapes)), str(path)]
    subprocess.run([sys.executable, __file__, *arguments], check=True, capture_output=True)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--traces", type=int, default=6, help="of each model")
    parser.add_argument("--trace", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trace:
        name, batch_factor, has_shapes, path = options.trace
        trace(name, int(batch_factor), has_shapes == "1", path)
        return

    import benchmark

    for has_shapes in (True, False):
        counts: Counter[str] = Counter()
        for name, operator in MODELS.items():
            with tempfile.TemporaryDirectory() as folder:
                paths = [traced(folder, name, 1, has_shapes, number) for number in range(options.traces)]
                planted = traced(folder, name, PLANTED_FACTOR, has_shapes, 0)
                for base, new in itertools.pairwise(paths):
                    rows = benchmark.compare(base, new).rows
                    alarms = [row for row in rows if row["verdict"] in ("slower", "faster")]
                    counts.update(pairs=1, rows=len(rows), alarms=len(alarms))
                    for row in alarms:
                        print(f"  false alarm in {name}: {row['case']}, {row['pass']}, {row['ratio']:.2f}")
                    rows = benchmark.compare(base, planted).rows
                    slower = {row["case"] for row in rows if row["verdict"] == "slower"}
                    counts.update(operator=operator in slower, step="(step)" in slower)
        print(
            f"{'With' if has_shapes else 'Without'} shapes: {counts['alarms']} false alarms in {counts['rows']} rows."
            f" Of {counts['pairs']} planted pairs, the step is slower in {counts['step']}, and the operator in "
            f"{counts['operator']}."
        )


if __name__ == "__main__":
    main()
