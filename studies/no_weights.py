"""Whether `model --no-weights` gives the cases of the real model, and what it takes for a model of 70B weights.

python studies/no_weights.py [MODEL ...]

The models are downloaded. The last table holds the time per token against that of plain `generate`.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch
import transformers

import benchmark
from benchmark.calls.case_files import read_cases

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TASKS = [{"task": "generate"}, {"task": "decode"}, {"task": "loss", "train": True}]
LLAMA_3_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
PROMPT_TOKENS = 128
NEW_TOKENS = 16
PLAIN_RUNS = 5


def saved_cases(name: str, path: Path, **options: object) -> Counter[str]:
    """Return the cases that `model` saves, with their counts."""
    benchmark.model(f"hf:{name}", save_cases=path, force=True, **options)
    return Counter({str(call): count for call, count in read_cases(path)})


def compare_cases(names: list[str], folder: Path) -> None:
    print("| model | task | cases | calls | cases that differ |\n|---|---|--:|--:|--:|")
    for name in names:
        for task in TASKS:
            real = saved_cases(name, folder / "cases.txt", runs=1, warmup=1, **task)
            listed = saved_cases(name, folder / "cases.txt", weights=False, **task)
            differing = len((real - listed) + (listed - real))
            print(f"| {name} | {task['task']} | {len(real)} | {real.total()} | {differing} |", flush=True)


def list_70b(folder: Path) -> None:
    """Print the seconds of the whole command, and the most memory that its processes have held together."""
    (folder / "config.json").write_text(json.dumps(LLAMA_3_70B))
    words = ["model", f"hf:{folder}", "--no-weights", "--task", "generate", "--save-cases", f"{folder}/70b.txt"]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "benchmark.opperf", *words], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children(recursive=True))))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    seconds = time.perf_counter() - start
    print(f"\nLlama 3 70B: {len(read_cases(folder / '70b.txt'))} cases in {seconds:.1f} s and {peak / 1e9:.2f} GB")


def compare_token_times(name: str) -> None:
    (summary,) = benchmark.model(f"hf:{name}", task="generate", threads=1).header["models"]
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = torch.randint(1000, (1, PROMPT_TOKENS))

    def plain_ms(tokens: int) -> float:
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0)
        return (time.perf_counter() - start) * 1000

    print(f"\n| {name} | opperf | plain | ratio |\n|---|--:|--:|--:|")
    first, whole = (statistics.median(plain_ms(tokens) for _ in range(PLAIN_RUNS)) for tokens in (1, NEW_TOKENS))
    for key, plain in (("first_token_us", first), ("per_token_us", (whole - first) / (NEW_TOKENS - 1))):
        own = summary[key] / 1000
        print(f"| {key.removesuffix('_us')} | {own:.1f} ms | {plain:.1f} ms | {own / plain:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        compare_cases(sys.argv[1:] or MODELS, Path(temporary))
        list_70b(Path(temporary))
    compare_token_times((sys.argv[1:] or MODELS)[0])
