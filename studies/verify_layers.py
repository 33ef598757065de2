"""Does `verify` name a wrong module that is planted in a public model, and how long does it take?

    python studies/verify_layers.py [--trials N]

Models and faults take turns. The module is drawn among those that are called and have no others inside.
"""

import argparse
import os
import random
import time
from pathlib import Path

import torch

import benchmark

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "microsoft/resnet-50")


class _OtherGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * 1.05


def _without_last_column(result):
    return torch.cat([result[..., :-1], torch.zeros_like(result[..., -1:])], -1)


FAULTS = {
    "1% too large": lambda result: result * 1.01,
    "rounded to bfloat16": lambda result: result + (result.bfloat16().float() - result).detach(),
    "a last column of zeros": _without_last_column,
    "a gradient 5% too large": _OtherGradient.apply,
}


def _loaded(name):
    from transformers import AutoModel

    model, generator = AutoModel.from_pretrained(name).eval(), torch.Generator().manual_seed(0)
    model.config.use_cache = False
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(1, 3, 224, 224, generator=generator)}
    return model, {"input_ids": torch.randint(1000, 20000, (1, 64), generator=generator)}


def right():
    return _loaded(os.environ["STUDY_MODEL"])


def wrong():
    model, inputs = right()
    module, fault = model.get_submodule(os.environ["STUDY_MODULE"]), FAULTS[os.environ["STUDY_FAULT"]]
    forward = module.forward
    module.forward = lambda *args, **kwargs: fault(forward(*args, **kwargs))
    return model, inputs


def _called_leaves(name):
    (model, inputs), called = _loaded(name), {}
    for place, module in model.named_modules():
        if not [*module.children()]:
            module.register_forward_hook(lambda *_, place=place: called.update({place: None}))
    model(**inputs)
    return [*called]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first trial")
    options = parser.parse_args()
    leaves, named = {name: _called_leaves(name) for name in MODELS}, 0
    print("| model | module | fault | named | seconds |\n|---|---|---|---|--:|")
    for trial in range(options.first, options.first + options.trials):
        name, fault = MODELS[trial % len(MODELS)], [*FAULTS][trial % len(FAULTS)]
        module = random.Random(trial).choice(leaves[name])
        os.environ.update(STUDY_MODEL=name, STUDY_MODULE=module, STUDY_FAULT=fault)
        start, calls = time.monotonic(), (f"{Path(__file__).stem}.{side}" for side in ("right", "wrong"))
        rows = benchmark.verify(*calls, load=__file__, time=False).rows
        where = next((row["where"] for row in rows if row.get("where")), "nothing")
        named += where.startswith(f"{module} (")
        print(f"| {name} | {module} | {fault} | {where} | {time.monotonic() - start:.0f} |", flush=True)
    print(f"{named} of {options.trials} are named.")


if __name__ == "__main__":
    main()
