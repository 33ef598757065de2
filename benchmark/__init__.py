"""What each PyTorch operator costs, forward and backward, and whether a change made it faster or slower."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from benchmark.base.version import VERSION as __version__

if TYPE_CHECKING:
    from benchmark.api import ab, advise, bisect, compare, doctor, history, load, model, parse, run, verify
    from benchmark.calls.tensor_spec import T
    from benchmark.commands.overhead.rungs import rung
    from benchmark.results.public import Results
    from benchmark.rules.rewrites import spelling
    from benchmark.rules.user_rules import register
    from benchmark.worker.do_bench import do_bench

__all__ = [
    "Results",
    "T",
    "__version__",
    "ab",
    "advise",
    "bisect",
    "compare",
    "do_bench",
    "doctor",
    "history",
    "load",
    "model",
    "parse",
    "register",
    "run",
    "rung",
    "spelling",
    "verify",
]

# Imported on first use: workers and `--help` load this package too.
_HOMES = {
    "T": "calls.tensor_spec",
    "do_bench": "worker.do_bench",
    "register": "rules.user_rules",
    "rung": "commands.overhead.rungs",
    "spelling": "rules.rewrites",
    "Results": "results.public",
}


def __getattr__(name: str) -> Any:
    """Import a public name on its first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def load_ipython_extension(shell: Any) -> None:
    """Add the magics `%opperf` and `%%opperf` to IPython, which calls this on `%load_ext benchmark`."""
    importlib.import_module(f"{__name__}.notebook").load(shell)


def __dir__() -> list[str]:
    return __all__
