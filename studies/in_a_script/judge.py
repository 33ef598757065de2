"""Time one call or one model as an ordinary script meets it: plain PyTorch on one thread, and nothing else set.

    python studies/in_a_script/judge.py JOB QUIET_US

JOB is JSON: the arguments of `time_model` if it has a `model`, else those of `time_call`. The answer is printed as
JSON. A process takes one job, so that no call inherits another's heap.

A shared machine has slow spells that outlast a second. QUIET_US is what `yardstick_us` gives outside them, and a job
goes on until it has met that speed for long enough. Without arguments, this prints that figure.
"""

import itertools
import json
import math
import resource
import statistics
import sys
import textwrap
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import models
import recurring
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SMALL_BYTES = 256 * 1024  # a branch predictor can learn inputs below this, so they rotate
SMALL_SETS = 64
LARGE_BYTES = 4 * 1024 * 1024  # inputs from here on have one set of values, and those in between two
WINDOW_SECONDS = 0.02
BATCH_SECONDS = 0.002  # between two readings of the clock
CALL_SECONDS = 0.7
LEAST_WINDOWS = 3
QUIET_SECONDS = 0.3  # of windows outside slow spells
QUIET_FACTOR = 1.12
MOST_SECONDS = 10
WATCHING_SECONDS = 15
MODEL_SECONDS = 3
LEAST_STEPS = 8
MOST_PROFILED_STEPS = 40  # reading a longer profile takes seconds

Timer = Callable[[int], float]  # makes that many calls, and returns their seconds


def page_faults() -> int:
    """Return this process's minor page faults so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def yardstick_us() -> float:
    """Return the time of a little plain Python, which shows whether the machine is in a slow spell."""
    return min(timeit.repeat("sum(range(1000))", number=5, repeat=3)) * 1e6


def is_quiet() -> bool:
    return yardstick_us() < QUIET_FACTOR * float(sys.argv[2])


def make_tensor(shape: list[int], dtype: str, values: list[float] | str) -> Tensor:
    """Draw a tensor uniformly from a half-open range, or with rows that ascend from -1 to 1 if `values` is 'sorted'."""
    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    if values == "sorted":
        return tensor.uniform_(-1, 1).sort().values
    return tensor.uniform_(*values) if tensor.is_floating_point() else tensor.random_(*values)


def make_sets(inputs: dict[str, dict]) -> list[list[Tensor]]:
    """Draw as many sets of the inputs as their size calls for."""
    size = sum(math.prod(spec["shape"]) * getattr(torch, spec["dtype"]).itemsize for spec in inputs.values())
    count = SMALL_SETS if size < SMALL_BYTES else 2 if size < LARGE_BYTES else 1
    return [[make_tensor(**spec) for spec in inputs.values()] for _ in range(count)]


def compile_function(body: str, setup: str, first_set: dict[str, Tensor]) -> Callable[..., Any]:
    """Run `setup` once, and return `body` as a function of the inputs that also sees what `setup` named."""
    given = {"torch": torch, "F": F, "nn": nn, "recurring": recurring, **first_set}
    namespace = dict(given)
    exec(setup, namespace)
    # As parameters, so that `out += x` works in the body.
    made = [f"{name}={name}" for name in namespace if name not in given and name != "__builtins__"]
    exec(f"def timed({', '.join([*first_set, *made])}):\n{textwrap.indent(body, '    ')}", namespace)
    return namespace["timed"]


def loop_timer(function: Callable[..., Any], sets: list) -> Timer:
    """Return a timer that calls the function on each set of arguments in turn."""
    rotation = itertools.cycle(sets)

    def timer(calls: int) -> float:
        start = time.perf_counter()
        for arguments in itertools.islice(rotation, calls):
            function(*arguments)
        return time.perf_counter() - start

    return timer


def restoring_timer(function: Callable[..., Any], sets: list[list[Tensor]], written: list[int]) -> Timer:
    """Return a timer that restores the written inputs before each call, untimed, so they cannot decay to denormals."""
    rotation = itertools.cycle([(tensors, {place: tensors[place].clone() for place in written}) for tensors in sets])

    def timer(calls: int) -> float:
        seconds = 0.0
        for tensors, originals in itertools.islice(rotation, calls):
            for place, original in originals.items():
                tensors[place].copy_(original)
            start = time.perf_counter()
            function(*tensors)
            seconds += time.perf_counter() - start
        return seconds

    return timer


def forward_timer(python: str, setup: str, inputs: dict[str, dict]) -> Timer:
    """Return a timer of the statements, after one call that shows whether they write to an input."""
    sets = make_sets(inputs)
    function = compile_function(python, setup, dict(zip(inputs, sets[0], strict=True)))
    versions = [tensor._version for tensor in sets[0]]
    function(*sets[0])
    written = [place for place, tensor in enumerate(sets[0]) if tensor._version != versions[place]]
    return restoring_timer(function, make_sets(inputs), written) if written else loop_timer(function, sets)


def backward_timer(python: str, inputs: dict[str, dict]) -> Timer:
    """Return a timer of the expression's backward, with a kept graph and a gradient for each set of inputs."""
    sets = make_sets(inputs)
    function = compile_function(f"return {python}", "", dict(zip(inputs, sets[0], strict=True)))
    graphs = []
    for tensors in sets:
        leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
        output = function(*tensors)
        graphs.append((output, leaves, torch.empty(output.shape, dtype=output.dtype).uniform_(-1, 1)))
    return loop_timer(lambda out, leaves, grad: torch.autograd.grad(out, leaves, grad, retain_graph=True), graphs)


def windows(timer: Timer, least_calls: int) -> Iterator[tuple[float, float]]:
    """Yield the mean microseconds and page faults of a call, for one window after another."""
    timer(2)
    batch = max(least_calls, math.ceil(BATCH_SECONDS / timer(1)))
    start, quiet_windows, quiet_seconds, was_quiet = time.perf_counter(), 0, 0.0, is_quiet()
    for done in itertools.count():
        has_enough = quiet_windows >= LEAST_WINDOWS and quiet_seconds >= QUIET_SECONDS
        if done >= LEAST_WINDOWS and time.perf_counter() - start > (CALL_SECONDS if has_enough else MOST_SECONDS):
            return
        calls, seconds, faults_before = 0, 0.0, page_faults()
        while seconds < WINDOW_SECONDS or calls < 2:
            seconds += timer(batch)
            calls += batch
        yield seconds / calls * 1e6, (page_faults() - faults_before) / calls
        if was_quiet & (was_quiet := is_quiet()):
            quiet_windows, quiet_seconds = quiet_windows + 1, quiet_seconds + seconds


def time_call(python: str, inputs: dict[str, dict], backward: bool, least_calls: int, setup: str) -> dict[str, Any]:
    """Return the lowest mean of any window with that window's page faults, and the means of all windows."""
    timer = backward_timer(python, inputs) if backward else forward_timer(python, setup, inputs)
    measured = list(windows(timer, least_calls))
    lowest_us, faults = min(measured)
    return {"us": lowest_us, "page_faults": faults, "windows_us": [round(mean_us, 3) for mean_us, _ in measured]}


def build_model(name: str) -> Callable[[], Any]:
    """Return one step of a model. Those from Hugging Face get one image of 224 x 224, or 128 tokens."""
    if not name.startswith("hf:"):
        module, arguments = getattr(models, name.removeprefix("models."))()
        return lambda: module(*arguments)
    import transformers  # takes seconds, which the other jobs need not pay

    module = transformers.AutoModel.from_pretrained(name.removeprefix("hf:"), dtype=torch.float32).eval()
    is_for_images = module.main_input_name == "pixel_values"
    example = torch.randn(1, 3, 224, 224) if is_for_images else torch.randint(module.config.vocab_size, (1, 128))
    return lambda: module(example)


def profile_operators(step: Callable[[], Any], steps: int) -> list[float]:
    """Return the microseconds in top-level aten operators of each of several consecutive steps."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(steps):
            with torch.profiler.record_function("step"):
                step()
    return [
        sum(child.cpu_time_total for child in event.cpu_children if child.name.startswith("aten::"))
        for event in profile.events()
        if event.name == "step"
    ]


@torch.no_grad()
def time_model(model: str) -> dict[str, float]:
    """Return the lower quartiles of a step's time and of its operators' time, and a step's mean page faults.

    The profiler inflates small operators, so their time is capped at that of the unprofiled step.
    """
    step = build_model(model)
    timer = loop_timer(step, [()])
    timer(3)
    steps_us: list[float] = []
    faults_before, start, quiet_steps = page_faults(), time.perf_counter(), 0
    while time.perf_counter() - start < (
        MODEL_SECONDS if quiet_steps >= max(LEAST_STEPS, len(steps_us) / 3) else 3 * MOST_SECONDS
    ):
        steps_us.append(timer(1) * 1e6)
        quiet_steps += is_quiet()
    faults = (page_faults() - faults_before) / len(steps_us)
    step_us = statistics.quantiles(steps_us)[0]
    profiled_us = statistics.quantiles(profile_operators(step, min(len(steps_us), MOST_PROFILED_STEPS)))[0]
    return {
        "step_us": step_us,
        "operators_us": min(profiled_us, step_us),
        "profiled_us": profiled_us,
        "page_faults": faults,
    }


def main() -> None:
    if len(sys.argv) == 1:
        end = time.perf_counter() + WATCHING_SECONDS
        readings_us = list(itertools.takewhile(lambda _: time.perf_counter() < end, iter(yardstick_us, None)))
        print(json.dumps({"quiet_us": statistics.quantiles(readings_us, n=20)[0]}))
        return
    job = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(json.dumps(time_model(**job) if "model" in job else time_call(**job)))


if __name__ == "__main__":
    main()
