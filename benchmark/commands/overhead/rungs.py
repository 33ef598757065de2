"""The ladder of `overhead`: the names of its rungs, users' own rungs, and a rung as a subject."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmark.base.errors import UsageError
from benchmark.calls.cases import Case

PLAIN = "plain"  # the rung that all others are measured against
DEVICE = "device"  # the only rung that does not run on the CPU
# Each rung's name and description, in the order in which they are shown.
LADDER = {
    PLAIN: "the call as written",
    "empty": "an empty Python function",
    "numpy": "the same in NumPy",
    "method": "x.op(...)",
    "function": "torch.op(...)",
    "aten": "torch.ops.aten.op(...)",
    "overload": "torch.ops.aten.op.overload(...)",
    "out": "with out=, so no allocation",
    "inference_mode": "under inference_mode",
    "no_grad": "under no_grad",
    "record": "recording for autograd",
    "backward": "recording, then autograd.grad",
    "autocast": "under autocast",
    "subclass": "on a Tensor subclass",
    "function_mode": "under a TorchFunctionMode",
    "dispatch_mode": "under a TorchDispatchMode",
    "module": "in nn.Module.__call__",
    "autograd_function": "in an autograd.Function",
    "custom_op": "in a torch.library.custom_op",
    "compile": "through torch.compile",
    "profiler": "under the profiler",
    DEVICE: "on the device of --ctx",
}
# The rungs that are one of `run`'s settings.
SETTINGS: dict[str, dict[str, Any]] = {
    "numpy": {"backend": "numpy"},
    "compile": {"backend": "inductor"},
    "inference_mode": {"grad_mode": "inference"},
    "record": {"grad_mode": "record"},
    "backward": {"grad_mode": "record"},
}


@dataclass(frozen=True)
class RungCase(Case):
    """A call as one rung runs it."""

    rung: str = PLAIN

    @property
    def text(self) -> str:
        return f"{self.calls[0]} [{self.rung}]"


class UserRung(NamedTuple):
    """The hooks of a rung that a user has added. `rung` says what each does."""

    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] | None
    tensor: Callable[[Any], Any] | None
    context: Callable[[], AbstractContextManager[Any]] | None


USER_RUNGS: dict[str, UserRung] = {}


def rung(
    name: str,
    *,
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None,
    tensor: Callable[[Any], Any] | None = None,
    context: Callable[[], AbstractContextManager[Any]] | None = None,
) -> None:
    """Add a rung to `opperf overhead`. Call it in a file that `--load` names. Only the calls are timed.

    `wrap(operator)` returns what to call in the operator's place, with the same arguments. `tensor(x)` returns what
    to pass in an input's place. `context()` returns a context manager in which the calls run.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise UsageError(f"a rung's name is one word, not {name!r}")
    if name in LADDER or name in USER_RUNGS or name == "all":
        raise UsageError(f"there is a rung named {name} already")
    hooks = UserRung(wrap, tensor, context)
    for keyword, hook in hooks._asdict().items():
        if hook is not None and not callable(hook):
            raise UsageError(f"rung {name}: {keyword} takes a function or a class, not a {type(hook).__name__} object")
    if all(hook is None for hook in hooks):
        raise UsageError(f"rung {name}: give wrap, tensor or context")
    USER_RUNGS[name] = hooks
