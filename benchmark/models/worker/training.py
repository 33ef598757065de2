"""Watches running code for the parts of a training step: backward passes, optimizers' steps and loading data.

`StepWatch` reports them while its `watching` block lasts. `stopping_at_a_step` tells a function that does a whole step
from one that only computes:

    try:
        with torch.no_grad(), stopping_at_a_step():
            function(*arguments)
    except IsTrainingStep:
        ...  # it needs gradients on, and no weight has moved yet
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from benchmark.base.worker import torch_private
from benchmark.models.cases import BACKWARD_LABEL, CLOSURE_LABEL, OPTIMIZER_LABEL


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replace a function of a module or class within the block. `wrapper` gets the original, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


class IsTrainingStep(BaseException):
    """A function has turned out to do a training step. It is no `Exception`, so that the function cannot catch it."""

    def __str__(self) -> str:
        return "it does a whole training step, which only run, ab, model and advise take"


@contextlib.contextmanager
def stopping_at_a_step(at_any_backward: bool = True) -> Iterator[None]:
    """Raise `IsTrainingStep` once the code in the block shows that it trains, before it has changed a weight.

    That is when it calls `backward`, or asks for the gradient of what has none. Without `at_any_backward`, code that
    turns gradients on by itself only computes a derivative, unless it runs an optimizer too.
    """
    has_run_backward = False

    def differentiate(always: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_run_backward
        if always or not all(root.requires_grad for root in torch_private.tree_tensors(args[:1] or kwargs)):
            raise IsTrainingStep
        has_run_backward = True
        return original(*args, **kwargs)

    def before_optimizer(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        has_closure = any(map(callable, (*args, *kwargs.values())))
        if has_run_backward or has_closure:
            raise IsTrainingStep

    with (
        wrapped(torch.autograd, "backward", functools.partial(differentiate, at_any_backward)),
        wrapped(torch.autograd, "grad", functools.partial(differentiate, False)),
        register_optimizer_step_pre_hook(before_optimizer),
    ):
        yield


@contextlib.contextmanager
def noting_backward() -> Iterator[list[None]]:
    """Yield a list that gains an item for each call of `backward` in the block."""
    passes: list[None] = []

    def backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        passes.append(original(*args, **kwargs))

    with wrapped(torch.autograd, "backward", backward):
        yield passes


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the tensors that an optimizer updates."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def leaves_of(roots: Sequence[Tensor]) -> list[Tensor]:
    """Return the leaves that a backward pass from these tensors would reach."""
    nodes = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:  # the list grows
        following = dict.fromkeys(after for after, _ in node.next_functions if after is not None and after not in seen)
        seen.update(following)
        nodes += following
    return [leaf for node in nodes if isinstance(leaf := getattr(node, "variable", None), Tensor)]


class StepWatch:
    """Follows the backward passes, optimizers and data loaders of the code that runs in its `watching` block.

    A subclass overrides `after_backward` and `after_optimizer`. They are told only of outermost calls: not of the
    backward pass in a closure, of an optimizer inside another, or of one that runs in a hook of backward.
    """

    def __init__(self) -> None:
        self.loading_ns = 0  # spent in `DataLoader`s so far
        self.optimizer_ns = 0  # spent in optimizers' steps so far, without their closures
        self.loaders_started = 0  # how often a loop over a `DataLoader` has begun
        self.leaves_labels = False  # mark optimizers' steps, their closures and backward passes for the profiler
        self._depth = 0
        self._loading_depth = 0
        self._optimizer_start_ns = 0
        self._label = contextlib.ExitStack()
        self._own_ns = 0  # spent in `after_backward` and `after_optimizer` so far
        self._stopped_at_ns: int | None = None  # while one of them runs

    def now_ns(self) -> int:
        """Read a clock that stands still in `after_backward` and `after_optimizer`, which are no part of a step."""
        return (self._stopped_at_ns or time.perf_counter_ns()) - self._own_ns

    def _between_steps(self, handle: Callable[[], None]) -> None:
        """Run a handler while the clock of `now_ns` stands still."""
        self._stopped_at_ns = start_ns = time.perf_counter_ns()
        try:
            handle()
        finally:
            self._stopped_at_ns = None
            self._own_ns += time.perf_counter_ns() - start_ns

    def after_backward(self, roots: list[Tensor]) -> None:
        """Handle the end of a backward pass from these tensors."""

    def before_optimizer(self, optimizer: Optimizer) -> None:
        """Handle the start of any optimizer's step, even one inside another."""

    def after_optimizer(self, optimizer: Optimizer) -> None:
        """Handle the end of an optimizer's step."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Install the hooks for the length of the block. `torch.compile` is kept from tracing into them."""
        eager = torch.compiler.disable
        with (
            register_optimizer_step_pre_hook(eager(self._enter_optimizer)),
            register_optimizer_step_post_hook(eager(self._leave_optimizer)),
            wrapped(torch.autograd, "backward", eager(self._run_backward)),
            wrapped(torch.autograd, "grad", self._run_grad),
            wrapped(DataLoader, "__iter__", self._start_loader),
            wrapped(torch_private.LoaderIterator, "__next__", self._load),
        ):
            yield

    def _enter_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Start the clock and the label of an optimizer's step. Its closure runs forward and backward: watch it."""
        self.before_optimizer(optimizer)
        self._depth += 1
        if self._depth > 1:
            return None
        if self.leaves_labels:
            self._label.enter_context(profiler.record_function(OPTIMIZER_LABEL))

        def watched(argument: Any) -> Any:
            return functools.partial(self._run_closure, argument) if callable(argument) else argument

        arguments = tuple(map(watched, args)), {name: watched(value) for name, value in kwargs.items()}
        self._optimizer_start_ns = time.perf_counter_ns()
        return arguments

    def _labelled(self, label: str) -> contextlib.AbstractContextManager[Any]:
        return profiler.record_function(label) if self.leaves_labels else contextlib.nullcontext()

    def _run_closure(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call an optimizer's closure under a label of its own, while the optimizer's clock stands still."""
        start_ns = time.perf_counter_ns()
        try:
            with self._labelled(CLOSURE_LABEL):
                return closure(*args, **kwargs)
        finally:
            self._optimizer_start_ns += time.perf_counter_ns() - start_ns

    def _leave_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self.optimizer_ns += time.perf_counter_ns() - self._optimizer_start_ns
            self._label.close()
            self._between_steps(lambda: self.after_optimizer(optimizer))

    def _run_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            with self._labelled(BACKWARD_LABEL):
                result = original(*args, **kwargs)
        finally:
            self._depth -= 1
        if not self._depth:
            self._between_steps(lambda: self.after_backward(torch_private.tree_tensors(args[:1] or kwargs)))
        return result

    def _run_grad(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Count `autograd.grad` as a backward pass, unless it is a part of the loss, as a gradient penalty is."""
        if kwargs.get("create_graph") or torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return self._run_backward(original, *args, **kwargs)

    def _start_loader(self, original: Callable[..., Any], loader: Any) -> Any:
        self.loaders_started += 1
        return self._load(original, loader)

    def _load(self, original: Callable[..., Any], source: Any) -> Any:
        """Make a call of a `DataLoader`, and add its time unless it lies within another."""
        start = time.perf_counter_ns()
        self._loading_depth += 1
        try:
            return original(source)
        finally:
            self._loading_depth -= 1
            if not self._loading_depth:
                self.loading_ns += time.perf_counter_ns() - start
