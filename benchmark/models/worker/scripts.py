"""Runs an unchanged training script, or a function that does a whole step, and gets control between its steps.

The caller writes a *driver*: a generator that is started at the end of the first step. Each `yield` lets the training
make one more step, and what the generator returns is the answer.

    def driver(training: Training) -> Steps[float]:
        yield from training.warm_up()
        before = yield from training.time_steps(10)
        change(training.optimizers, training.modules)
        yield
        after = yield from training.time_steps(10)
        return typical_us(before) / typical_us(after)

    run_function(lambda: step(x, y), driver)                      # returns the answer
    run_script(case, settings, driver, reply_and_exit)            # sends it to the parent, and ends the worker

In the parent, `models.cases.is_script` recognises a script, `ScriptCase` describes it, and `Pool.plain_worker` gives
the process for it. `training.stopping_at_a_step` recognises a step function. If a script ends early, `ScriptEnded` is
raised at the driver's `yield`. The driver may catch it and return what it has.

A script's step is one cycle of its loop, and ends with an optimizer's step. So it holds all the backward passes of an
accumulated gradient, or of a closure. Of several optimizers, the one that steps least often ends it, or else the last.
If that turns out to be another than was thought, the driver is closed and started again. Without any optimizer, a
step ends with `backward()`.

A script is never unwound. The worker answers from inside it and exits, so no `finally` or `atexit` saves a checkpoint.
Until then, `kept_files` protects the files that exist. `script_processes` handles the processes that it starts.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import multiprocessing.util
import os
import runpy
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Generator, Hashable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmark.base.errors import UsageError, describe, one_line
from benchmark.base.files import is_installed
from benchmark.base.settings import Settings
from benchmark.base.units import plural
from benchmark.base.vocabulary import Status
from benchmark.models.cases import ScriptCase
from benchmark.models.step_times import StepTime
from benchmark.models.worker.kept_files import KeptFiles
from benchmark.models.worker.places import source_line, users_frame
from benchmark.models.worker.script_processes import ONLY_THIS_PROCESS, ScriptProcesses
from benchmark.models.worker.training import StepWatch, weights_of
from benchmark.process.messages import Failure
from benchmark.process.worker import host
from benchmark.process.worker.devices import hide_gpus

Answer = TypeVar("Answer")
Kind = TypeVar("Kind")
Steps = Generator[None, None, Answer]  # each `yield` lets the training make one step
Driver = Callable[["Training"], Steps[Answer]]

_WARMING_SECONDS = 0.5  # for the heap to grow, and a loader's workers to reach their pace
_MOST_WARMING_STEPS = 10
# No gradient is accumulated over more backward passes than this. An optimizer that has not stepped by then is unused.
_MOST_ACCUMULATED = 1024
_LOG_TAIL_BYTES = 2000


class ScriptEnded(Exception):
    """The script has ended or failed, and will make no more steps. Its text is a whole message for the user."""

    def __init__(self, message: str, is_failure: bool) -> None:
        super().__init__(message)
        self.is_failure = is_failure


class Training(StepWatch):
    """A training loop that is under way, as a driver sees it between two steps."""

    def __init__(self) -> None:
        super().__init__()
        self.steps = 0  # that have ended
        self.optimizers: list[Optimizer] = []  # those that have stepped, in the order of their first steps
        self.device = torch.device("cpu")  # of the weights
        self.ends_with_backward = False  # so that a step begins with the update that follows the one before
        self.is_as_under_torchrun = False  # a script was given the variables of a single rank
        self.spared_files: dict[str, None] = {}  # that a script has tried to change

    @property
    def modules(self) -> list[nn.Module]:
        """The outermost modules that exist, or with optimizers those that they train. Finding them takes a while."""
        modules = [module for module in _instances(nn.Module) if "_modules" in vars(module)]
        inner = {id(child) for module in modules for child in module.children()}
        trained = {id(weight) for optimizer in self.optimizers for weight in weights_of(optimizer)}
        return [
            module
            for module in modules
            if id(module) not in inner and any(not trained or id(weight) in trained for weight in module.parameters())
        ]

    def after_backward(self, roots: list[Tensor]) -> None:
        if roots and not self.optimizers:
            self.device = roots[0].device

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if not any(optimizer is known for known in self.optimizers):
            self.optimizers.append(optimizer)
            if self.device.type == "cpu" and (weights := weights_of(optimizer)):
                self.device = weights[0].device

    def warm_up(self, steps: int | None = None) -> Steps[None]:
        """Let the training run until it has made so many steps, or by default for half a second, up to ten steps."""
        end = time.monotonic() + _WARMING_SECONDS
        while self.steps < (_MOST_WARMING_STEPS if steps is None else steps):
            yield
            if steps is None and time.monotonic() > end:
                return

    def time_steps(self, count: int, seconds: float = 0.0, most: int = 0) -> Steps[list[StepTime]]:
        """Time `count` consecutive steps, and then more until `seconds` have passed or there are `most`.

        An accelerator is not made to wait between them: its own events mark their ends.
        """
        end = time.monotonic() + seconds
        readings = [self._read_clocks()]
        while len(readings) <= count or (len(readings) <= most and time.monotonic() < end):
            yield
            readings.append(self._read_clocks())
        return [after.since(before) for before, after in itertools.pairwise(readings)]

    def _read_clocks(self) -> _Clocks:
        now: Any = self.now_ns()
        if self.device.type != "cpu":
            now = torch.Event(self.device, enable_timing=True)
            now.record(torch.accelerator.current_stream(self.device))
        return _Clocks(now, self.loading_ns, self.loaders_started, self.optimizer_ns, host.page_faults())


class _Clocks(NamedTuple):
    """A moment between two steps, and what had been counted until then."""

    now: Any  # in nanoseconds, or as an event in the accelerator's queue
    loading_ns: int
    loaders_started: int
    optimizer_ns: int
    page_faults: int

    def since(self, before: _Clocks) -> StepTime:
        """Return the time of the step that began at `before`."""
        if isinstance(self.now, int):
            wall_us = (self.now - before.now) / 1000
        else:
            self.now.synchronize()
            wall_us = before.now.elapsed_time(self.now) * 1000
        return StepTime(
            wall_us,
            loading_us=(self.loading_ns - before.loading_ns) / 1000,
            starts_loader=self.loaders_started > before.loaders_started,
            optimizer_us=(self.optimizer_ns - before.optimizer_ns) / 1000,
            page_faults=self.page_faults - before.page_faults,
        )


def _instances(kind: type[Kind]) -> list[Kind]:
    """Return the live objects of a class. It goes by `type`, since `isinstance` would wake lazy proxies."""
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), kind)]


def run_function(step: Callable[[], Any], driver: Driver[Answer]) -> Answer:
    """Call a step function for as long as the driver wants, with gradients on, and return the driver's answer."""
    training = Training()
    with training.watching(), torch.enable_grad(), contextlib.closing(driver(training)) as steps:
        while True:
            step()
            training.steps += 1
            try:
                next(steps)
            except StopIteration as finished:
                return finished.value


def run_script(case: ScriptCase, settings: Settings, driver: Driver[Any], reply: Callable[[Any], NoReturn]) -> NoReturn:
    """Run a script as `python SCRIPT ARGUMENTS` would, and pass the driver's answer or a `Failure` to `reply`.

    Of the settings, it starts with the threads, and on the CPU without a GPU in sight.
    """
    if settings.threads:
        torch.set_num_threads(settings.threads)
        os.environ["OMP_NUM_THREADS"] = str(settings.threads)  # for its other ranks
    if settings.device == "cpu":
        hide_gpus()
    _Script(case, driver, reply).run()


class _Script(Training):
    """A running script. It finds where its steps end, and advances the driver there."""

    def __init__(self, case: ScriptCase, driver: Driver[Any], reply: Callable[[Any], NoReturn]) -> None:
        super().__init__()
        self._case = case
        self._driver = driver
        self._reply = reply
        self._driven: Steps[Any] | None = None
        self._pid = os.getpid()
        self._patches = contextlib.ExitStack()
        self._folders = [tempfile.mkdtemp(prefix="opperf-"), multiprocessing.util.get_temp_dir()]
        self._processes = ScriptProcesses(lambda reason: self._fail(f"{case.short_name} {reason}"))
        self._stopping = threading.Lock()
        self._backward_passes = 0
        self._expects_optimizer = False
        self._closer: Hashable = object()  # the optimizer, or the line with `backward()`, that ends a step
        self._calls = Counter[Hashable]()  # of each of those
        self._steps_at_last_call: dict[Hashable, int] = {}

    def run(self) -> NoReturn:
        """Run the script until the driver has its answer, or until the script ends."""
        path = os.path.abspath(self._case.name)
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        files = KeptFiles(self._folders[0])
        self.spared_files = files.spared
        self._patches.enter_context(self.watching())
        self._patches.enter_context(files.diverting())
        self._patches.enter_context(self._processes.watching())
        error = self._run_to_its_end(path)
        if error and not self._backward_passes and self._processes.imitate_torchrun_after(error):
            self.is_as_under_torchrun = True
            error = self._run_to_its_end(path)
        is_failure = bool(error.code) if isinstance(error, SystemExit) else error is not None
        ended = ScriptEnded(self._why_ended(error), is_failure)
        if self._driven is not None:
            self._advance(lambda steps: steps.throw(ended))
        self._fail(str(ended))

    def _run_to_its_end(self, path: str) -> BaseException | None:
        """Run the script as the main module, and return what it raises, unless the driver stops it first."""
        sys.argv = [self._case.name, *self._case.arguments]
        error = None
        try:
            runpy.run_path(path, run_name="__main__")
        except BaseException as raised:
            error = raised
        if os.getpid() != self._pid:  # a fork of the script's own
            os._exit(0)
        return error

    def _why_ended(self, error: BaseException | None) -> str:
        """Say in one line how the script ended."""
        name = self._case.short_name
        when = f"after {plural(self.steps, 'step')}" if self.steps else "before its first step"
        if isinstance(error, SystemExit) and error.code:
            reason = _last_printed_line() if isinstance(error.code, int) else one_line(str(error.code))
            return f"{name} exited {when}: {reason or f'status {error.code}'}"
        if error is not None and not isinstance(error, SystemExit):
            folder = os.path.dirname(os.path.abspath(self._case.name))
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(folder)]
            own = [frame for frame in frames if not is_installed(Path(frame.filename))]
            where = f", at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
            return f"{name} failed {when}{where}: {describe(error)}"
        if self.steps:
            return f"{name} ended {when}, which is too few to measure; pass it arguments, after --, that make it go on"
        if self._processes.has_started_any:
            return f"{name} ended without a training step that could be seen. {ONLY_THIS_PROCESS}"
        printed = f' Its last line was "{line}".' if (line := _last_printed_line()) else ""
        return (
            f"{name} ended without a training step: it called neither backward() nor an optimizer's step().{printed}"
            f" For a model or a function in it, write {Path(name).stem}.NAME and pass --load {name}"
        )

    def after_backward(self, roots: list[Tensor]) -> None:
        super().after_backward(roots)
        self._backward_passes += 1
        if self._backward_passes == 1:
            self._expects_optimizer = bool(_instances(Optimizer))
        if self.optimizers or (self._expects_optimizer and self._backward_passes <= _MOST_ACCUMULATED):
            return
        self.ends_with_backward = True
        frame = users_frame()
        self._reach(frame and source_line(frame))

    def after_optimizer(self, optimizer: Optimizer) -> None:
        super().after_optimizer(optimizer)
        self.ends_with_backward = False
        self._reach((type(optimizer), *map(id, weights_of(optimizer)[:1])))  # the same if it is made anew each time

    def _reach(self, point: Hashable) -> None:
        """Handle a point of the loop at which a step may end. One that is new, or rarer, becomes the one that does."""
        if os.getpid() != self._pid:
            return
        self._calls[point] += 1
        is_new = self._calls[point] == 1
        if point != self._closer and (is_new or self.steps - self._steps_at_last_call[point] > 1):
            self._closer = point
            if self._driven is not None:
                self._driven.close()
            self._driven = self._driver(self)
            self._steps_at_last_call = dict.fromkeys(self._calls, self._calls[point])
        if point == self._closer:
            self.steps = self._calls[point]
            self._advance(next)
        self._steps_at_last_call[point] = self.steps

    def _advance(self, resume: Callable[[Any], None]) -> None:
        """Run the driver up to its next `yield`. If it ends or fails, so does the script, which sees no exception."""
        try:
            resume(self._driven)
        except StopIteration as finished:
            self._stop(finished.value)
        except (UsageError, ScriptEnded) as error:
            self._fail(str(error))
        except Exception as error:
            self._fail(f"{self._case.short_name} cannot be measured: {describe(error)}")

    def _fail(self, message: str) -> NoReturn:
        self._stop(Failure(Status.ERROR, message, fatal=True, is_usage=True))

    def _stop(self, answer: Any) -> NoReturn:
        """End what the script has started, remove the temporary files, and send the answer."""
        self._stopping.acquire()  # never released, so that a second thread which gets here sends no second answer
        self._processes.end_all()
        self._patches.close()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
        self._reply(answer)


def _last_printed_line() -> str:
    """Return the last line in the worker's log, such as argparse's complaint."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError):  # the script has closed it
            stream.flush()
    with contextlib.suppress(OSError):
        tail = os.pread(2, _LOG_TAIL_BYTES, max(os.fstat(2).st_size - _LOG_TAIL_BYTES, 0))
        return one_line(tail.decode(errors="replace").strip().rpartition("\n")[2])
    return ""
